"""From sources to labelled records, with every row used or counted."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from launcher.errors import UserError
from recipes.common.data.columns import columns_of, peek
from recipes.common.data.rows import BrokenRow, NoSignal, Row, Skipped, SkippedRow, plain_name
from recipes.common.data.sources import Source, unusual_encodings
from recipes.common.feedback.exports.conversion import Conversion, find_export
from recipes.common.feedback.layouts import Layout, column_names
from recipes.common.feedback.records import Record, Steps
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.text.messages import Chat

MAX_ROW_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class SourceLayout:
    source: int
    name: str
    used: list[str]
    unused: list[str]


@dataclass(frozen=True)
class FeedbackFacts:
    rows_read: int  # a row of an export counts once for each judgement in it
    skipped: list[SkippedRow]
    layouts: list[SourceLayout]
    attributes: list[str]
    subsets: list[str]
    names: list[str]  # of the sources, when they were read
    encodings: dict[str, str]
    message_fields: list[str] = field(default_factory=list)  # that only a template could use


def _chats(record: Record) -> list[Chat]:
    texts = (text.prompt if isinstance(text, Steps) else text for text in record.texts)
    return [text for text in texts if isinstance(text, Chat)]


class RecordReader:
    def __init__(self, sources: Sequence[Source], settings: FeedbackSettings, attributes: Sequence[str] | None) -> None:
        """`attributes` are those of the model, when it is not this data that defines them."""
        self.sources, self.settings, self.known_attributes = sources, settings, attributes
        self.attributes = list(attributes or ())
        self.skipped = Skipped(settings.skip_broken)
        self.layouts: dict[int, SourceLayout] = {}
        self.subsets: dict[str, int] = {"": 0}
        self.columns: dict[str, None] = {}
        self.message_fields: set[str] = set()
        self.rows_read = self.judgements = 0  # a row of an export may hold several

    def records(self) -> Iterator[tuple[int, Row, Record, str]]:
        """Each record with its source's number, its row and its subset."""
        names = column_names(self.settings)
        for number, source in enumerate(self.sources):
            if self.rows_read == self.settings.max_rows:
                return
            early, rows = peek(source.rows(names.known, self.settings.encoding, MAX_ROW_CHARACTERS))
            names.check_paths(early)
            yield from self._of_source(number, early, rows, find_export(early, names))

    def _of_source(
        self, source: int, early: list[Row], rows: Iterator[Row], export: Conversion | None
    ) -> Iterator[tuple[int, Row, Record, str]]:
        early = export.early if export else early
        columns = dict.fromkeys(columns_of(early))
        layout, unlabelled = None, False
        for row, part in self._parts(rows, export):
            try:
                if not isinstance(part, Row):
                    raise part
                if part.problem:
                    raise BrokenRow(part.problem)
                if layout is None or not part.values.keys() <= columns.keys():  # a late row may bring a new column
                    columns |= dict.fromkeys(part.values)
                    layout = self._next_layout(layout, source, list(columns), early or [part], row, export)
                if export and export.lacks_label(part, layout.roles):
                    raise NoSignal("not labelled")
                record, subset = layout.read(part)
                self.message_fields.update(name for chat in _chats(record) for name in chat.own_fields())
                yield source, row, record, subset
            except BrokenRow as error:
                self.skipped.broken(row, error)
            except NoSignal as reason:
                unlabelled = True
                self.skipped.add(row, str(reason))
        if layout:
            layout.finish()
        elif not unlabelled:
            name = self.sources[source].name
            raise UserError(f"{name} holds no row that can be read. Check the file, or leave it out.")

    def _parts(self, rows: Iterator[Row], export: Conversion | None) -> Iterator[tuple[Row, Row | Exception]]:
        """Each row with each of its judgements, as a row of usual columns, or as the reason why it is none."""
        for row in itertools.islice(rows, self.settings.max_rows - self.rows_read if self.settings.max_rows else None):
            self.rows_read += 1
            for part in export.rows(row) if export and not row.problem else [row]:
                self.judgements += 1
                yield row, part

    def _next_layout(
        self,
        before: Layout | None,
        source: int,
        columns: Sequence[str],
        early: list[Row],
        row: Row,
        export: Conversion | None,
    ) -> Layout:
        settings = export.settings(self.settings, early) if export else self.settings
        layout = Layout(self.sources[source], columns, early, settings, self.attributes)
        if before and before.name != layout.name:
            raise UserError(
                f"{row.where} changes the layout from {before.name} to {layout.name}. Split the file there."
            )
        if before and before.verdicts and layout.verdicts:
            layout.verdicts.numbers_seen = before.verdicts.numbers_seen
        name, used, unused = layout.name, list(layout.roles.values()), layout.unused
        if export:
            name, (used, unused) = f"{name}, from {export.export.name}", export.account(used, unused)
        self.layouts[source] = SourceLayout(source, name, used, unused)
        self.columns |= dict.fromkeys(columns)
        return layout

    def finish(self, used: int) -> FeedbackFacts:
        if not used:
            reasons = Counter(row.reason for row in self.skipped.rows)
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            raise UserError(f"No row of {self.sources[0].name} is left to use ({counts}). Check the data.")
        if self.known_attributes is None:
            column_names(self.settings).check_renames_used(list(self.columns))
            if missing := [name for name in self.settings.attributes if plain_name(name) not in self.attributes]:
                raise UserError(f"--data.attributes names `{missing[0]}`; the columns are {', '.join(self.columns)}.")
        elif len(self.attributes) > max(len(self.known_attributes), 1):
            raise UserError(
                f"{self.sources[0].name} rates {', '.join(self.attributes[len(self.known_attributes) :])}, which the "
                "model has no output for. Choose the columns with --data.attributes."
            )
        names, encodings = [s.name for s in self.sources], unusual_encodings(self.sources, self.settings.encoding)
        skipped, layouts = sorted(self.skipped.rows), list(self.layouts.values())
        subsets, fields = list(self.subsets), sorted(self.message_fields)
        return FeedbackFacts(self.judgements, skipped, layouts, self.attributes, subsets, names, encodings, fields)
