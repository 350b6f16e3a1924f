"""Reading a source that is an export: each of its rows becomes one usual row for every judgement in it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recipes.common.data.columns import ColumnNames, column_of, columns_of, dig, unused_columns
from recipes.common.data.rows import FALSE, TRUE, BrokenRow, NoSignal, Row, plain_name
from recipes.common.feedback.exports.declared import EXPORTS
from recipes.common.feedback.exports.export import Export, Values
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.feedback.texts import answer_roles

ANY_LAYOUT = ("system", "tools", "functions", "subset", "weight", "margin")
LABEL_ROLES = ("label", "verdict", "first_wins", "second_wins", "scores", "ranks", "order", "score")
SIDES = ("chosen", "rejected")
LONGEST_CHOICE = 30  # characters; a longer response is a comment


def find_export(early: Sequence[Row], names: ColumnNames) -> Conversion | None:
    """None for a file of usual columns, and for one whose labels the user has pointed out."""
    for role, path in names.renames.items():
        if role in (*LABEL_ROLES, *SIDES) and any(dig(row.values, path) is not None for row in early):
            return None
    export = next((export for export in EXPORTS if export.recognises(early)), None)
    return Conversion(export, names, early) if export else None


class Conversion:
    def __init__(self, export: Export, names: ColumnNames, early: Sequence[Row]) -> None:
        self.export, self.names = export, names
        self.columns = columns_of(early)
        self.kept = [column for column in self.columns if plain_name(column) in ANY_LAYOUT]
        self.kept += [
            path for path in names.renames.values() if any(dig(row.values, path) is not None for row in early)
        ]
        self.questions: dict[str, None] = {}
        self.early = [part for row in early for part in self.rows(row) if isinstance(part, Row)]

    def texts(self, row: Row) -> Row:
        own = {name: value for name, value in self.export.text_columns(row.values).items() if value is not None}
        return replace(row, values={path: dig(row.values, path) for path in self.kept} | own)

    def rows(self, row: Row) -> Iterator[Row | BrokenRow | NoSignal]:
        try:
            judgements = self.export.judgements(row.values)
            texts = self.texts(row).values
        except (BrokenRow, NoSignal) as reason:
            yield reason
            return
        for judgement in judgements:
            if isinstance(judgement, NoSignal):
                yield judgement
            else:
                self.questions |= dict.fromkeys(judgement)
                yield replace(row, values=_replaced(texts, judgement))

    def settings(self, given: FeedbackSettings, early: list[Row]) -> FeedbackSettings:
        """A declaration gives its verdicts in words, so --data.verdicts is for the run's other files."""
        verdicts = given.verdicts if self.export.own_names else {}
        return given.model_copy(update={"columns": self._label_column(early) | given.columns, "verdicts": verdicts})

    def lacks_label(self, row: Row, roles: dict[str, str]) -> bool:
        """Whether someone answered only questions that play no part."""
        return self.export.own_names and not self.questions.keys() & row.values.keys() & set(roles.values())

    def _label_column(self, early: list[Row]) -> dict[str, str]:
        """Role to question, where no question has a usual name and only one can be the label."""
        roles = self.names.match(columns_of(early))
        questions = [column for column in columns_of(early) if column in self.questions]
        if not self.export.own_names or any(question in roles.values() for question in questions):
            return {}
        answered = {q: [row.values[q] for row in early if q in row.values] for q in questions}
        choices = [q for q, values in answered.items() if all(len(str(value)) <= LONGEST_CHOICE for value in values)]
        if len(choices) != 1:
            return {}
        values = answered[choices[0]]
        if len(answer_roles(roles)) == 2:
            return {"verdict": choices[0]}
        is_rating = all(type(value) is not bool and isinstance(value, int | float) for value in values)
        is_thumbs = all(plain_name(str(value)) in TRUE | FALSE for value in values)
        return {"score": choices[0]} if is_rating else {"label": choices[0]} if is_thumbs else {}

    def account(self, used: Sequence[str], unused: Sequence[str]) -> tuple[list[str], list[str]]:
        """The columns that were used and those that were not, by the names that the user knows."""
        if self.export.own_names:
            return list(used), list(unused)
        cells = self.export.texts.values() if not callable(self.export.texts) else ()
        paths = [*self.export.keys, *self.export.also, *(cell for cell in cells if isinstance(cell, str))]
        paths += [path for path in self.kept if path not in unused]
        read = dict.fromkeys(column for path in paths if (column := column_of(path, self.columns)))
        return list(read), unused_columns(self.columns, read)


def _replaced(texts: Values, judgement: Values) -> Values:
    """A judgement that brings its own answers takes the place of the row's."""
    if judgement.keys() & {"first", "answers"}:
        answers = answer_roles([plain_name(name) for name in texts])
        texts = {name: value for name, value in texts.items() if plain_name(name) not in answers}
    return texts | judgement
