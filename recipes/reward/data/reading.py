"""From sources to labelled records, with every row used or counted."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.errors import UserError
from recipes.common.data.columns import with_columns
from recipes.common.data.rows import BrokenRow, Row, Skipped, SkippedRow, plain_name
from recipes.common.data.sources import Source, unusual_encodings
from recipes.reward.data.layouts import Layout, column_names
from recipes.reward.data.records import NoSignal, Record
from recipes.reward.data.settings import FeedbackSettings

MAX_ROW_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class SourceLayout:
    source: int
    name: str
    used: list[str]
    unused: list[str]


@dataclass(frozen=True)
class FeedbackFacts:
    rows_read: int
    skipped: list[SkippedRow]
    layouts: list[SourceLayout]
    attributes: list[str]
    subsets: list[str]
    names: list[str]  # of the sources, when they were read
    encodings: dict[str, str]


class RecordReader:
    def __init__(self, sources: Sequence[Source], settings: FeedbackSettings, attributes: Sequence[str] | None) -> None:
        """`attributes` are those of the model, when it is not this data that defines them."""
        self.sources, self.settings, self.known_attributes = sources, settings, attributes
        self.attributes = list(attributes or ())
        self.skipped = Skipped(settings.skip_broken)
        self.layouts: dict[int, SourceLayout] = {}
        self.subsets: dict[str, int] = {"": 0}
        self.columns: dict[str, None] = {}
        self.rows_read = 0

    def records(self) -> Iterator[tuple[int, Row, Record, str]]:
        """Each record with its source's number, its row and its subset."""
        settings, known = self.settings, column_names(self.settings).known
        for number, source in enumerate(self.sources):
            left = settings.max_rows - self.rows_read if settings.max_rows else None
            if left == 0:
                return
            rows = with_columns(source.rows(known, settings.encoding, MAX_ROW_CHARACTERS))
            layout, matched = None, None
            for row, columns in itertools.islice(rows, left):
                self.rows_read += 1
                try:
                    if row.problem:
                        raise BrokenRow(row.problem)
                    if layout is None or columns is not matched:
                        layout, matched = self._next_layout(layout, number, columns, row), columns
                    yield number, row, *layout.read(row)
                except BrokenRow as error:
                    self.skipped.broken(row, error)
                except NoSignal as reason:
                    self.skipped.add(row, str(reason))
            if layout is None:
                raise UserError(f"{source.name} holds no row that can be read. Check the file, or leave it out.")
            layout.finish()

    def _next_layout(self, before: Layout | None, source: int, columns: Sequence[str], row: Row) -> Layout:
        layout = Layout(self.sources[source].name, columns, row, self.settings, self.attributes)
        if before and before.name != layout.name:
            raise UserError(
                f"{row.where} changes the layout from {before.name} to {layout.name}. Split the file there."
            )
        if before and before.verdicts and layout.verdicts:
            layout.verdicts.numbers_seen = before.verdicts.numbers_seen
        self.layouts[source] = SourceLayout(source, layout.name, list(layout.roles.values()), layout.unused)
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
        return FeedbackFacts(self.rows_read, skipped, layouts, self.attributes, list(self.subsets), names, encodings)
