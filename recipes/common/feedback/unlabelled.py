"""The texts of rows that need no label, as `score` reads them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recipes.common.data.columns import ColumnNames, cells_by_role, columns_of, peek
from recipes.common.data.rows import BrokenRow, NoSignal, Row
from recipes.common.data.sources import Source, is_table
from recipes.common.feedback import texts
from recipes.common.feedback.exports.conversion import Conversion, find_export
from recipes.common.feedback.reading import MAX_ROW_CHARACTERS
from recipes.common.feedback.records import Text
from recipes.common.settings import FileSettings
from recipes.common.text.spelling import Spelling


@dataclass(frozen=True)
class Request:
    row: Row
    texts: list[Text]
    name_scores: Callable[[list[Any]], dict[str, Any]]  # from one value per text to the columns that hold them
    problem: BrokenRow | None = None


def _as_single(values: list[Any]) -> dict[str, Any]:
    return {"score": values[0]}


def _as_pair(values: list[Any]) -> dict[str, Any]:
    return {"chosen_score": values[0], "rejected_score": values[1]}


def _as_several(values: list[Any]) -> dict[str, Any]:
    return {"scores": values}


def _texts_of(cells: dict[str, Any], steps: bool) -> tuple[list[Text], Callable[[list[Any]], dict[str, Any]]]:
    if texts.side_roles(cells):
        found, _ = texts.sides(cells)
        if len(found) > 2:
            return found, _as_several
        return found, _as_pair
    if "answers" in cells:
        return (texts.steps(cells), _as_single) if steps else (texts.list_of_answers(cells), _as_several)
    if len(texts.answer_roles(cells)) > 1:
        return texts.columns_of_answers(cells), _as_several
    if texts.single_text_role(cells):
        return texts.single_text(cells), _as_single
    raise BrokenRow("it has no text, messages, completion, answers, or chosen and rejected; see --data.columns")


def _layout(roles: Iterable[str]) -> frozenset[str]:
    return frozenset(roles) - {"system", "tools", "functions", "history"}


class _Reader:
    """One source's texts. It may mix layouts: rows with the same roles are of one."""

    def __init__(self, source: Source, early: list[Row], names: ColumnNames, export: Conversion | None) -> None:
        self.names, self.export, self.is_table = names, export, is_table(source)
        self.early: defaultdict[frozenset[str], list[Row]] = defaultdict(list)
        self.spellings: dict[frozenset[str], Spelling] = {}
        for row in early:
            with suppress(BrokenRow, NoSignal):
                usual = export.texts(row) if export else row
                self.early[_layout(self._roles(usual))].append(usual)

    def _roles(self, row: Row) -> dict[str, str]:
        return self.names.match([name for name, value in row.values.items() if value is not None])

    def cells(self, row: Row) -> dict[str, Any]:
        row = self.export.texts(row) if self.export and not row.problem else row
        cells = cells_by_role(row, self._roles(row))
        if (key := _layout(cells)) not in self.spellings:
            early = [cells_by_role(other, self._roles(other)) for other in self.early[key]]
            self.spellings[key] = texts.spelling_of(early or [cells], self.is_table)
        return self.spellings[key].typed(cells)


def read_requests(sources: Sequence[Source], settings: FileSettings, steps: bool) -> Iterator[Request]:
    names = ColumnNames(texts.TEXT_ROLES, settings.columns, texts.ANSWER)
    for source in sources:
        early, rows = peek(source.rows(names.known, settings.encoding, MAX_ROW_CHARACTERS))
        names.check_paths(early)
        reader = _Reader(source, early, names, find_export(early, names))
        if len(sources) == 1 and early:
            names.check_renames_used(columns_of(itertools.chain(early, *reader.early.values())))
        for row in rows:
            try:
                yield Request(row, *_texts_of(reader.cells(row), steps))
            except (BrokenRow, NoSignal) as error:
                yield Request(row, [], _as_single, BrokenRow(str(error)))
