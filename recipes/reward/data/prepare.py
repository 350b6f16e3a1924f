"""From the user's files to cached examples, with every row used or counted."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from launcher import console
from launcher.errors import UserError
from launcher.storage import digest
from recipes.common.data.arrays import ArrayWriter, cached_arrays
from recipes.common.data.columns import with_columns
from recipes.common.data.rows import BrokenRow, Row, Skipped, plain_name
from recipes.common.data.sources import Source
from recipes.common.packing.trees import tree_size
from recipes.common.text.messages import Chat
from recipes.reward.data.encoding import Encoded, RowEncoder
from recipes.reward.data.examples import COLUMNS, Examples
from recipes.reward.data.layouts import Layout, column_names
from recipes.reward.data.records import Kind, NoSignal, Record, Steps
from recipes.reward.settings import FeedbackSettings

CACHE_VERSION = 1  # raise it when the same files would give other arrays
MAX_ROW_CHARACTERS = 2_000_000
ROWS_PER_CHUNK = 256


def prepare(
    sources: Sequence[Source],
    settings: FeedbackSettings,
    rows: RowEncoder,
    cache_dir: Path,
    attributes: Sequence[str] | None = None,
) -> Examples:
    """`attributes` are those of the model, when it is not this data that defines them."""
    reading = {name: getattr(settings, name) for name in FeedbackSettings.model_fields}
    encoding = (rows.encoder.fingerprint, rows.max_length, rows.truncation, rows.vocabulary)
    key = digest("reward", CACHE_VERSION, [source.fingerprint() for source in sources], reading, encoding, attributes)
    builder = _Builder(sources, settings, rows, attributes)
    description = ", ".join(source.name for source in sources[:3])
    return Examples.all_of(cached_arrays(cache_dir, key, description, COLUMNS, builder.build), sources)


def _opening_turn(record: Record) -> int:
    """A hash of the first question, or 0 where the text has no turns."""
    text = record.texts[0]
    chat = text.prompt if isinstance(text, Steps) else text
    if not isinstance(chat, Chat):
        return 0
    turn = next((turn for turn in chat.messages if turn["role"] != "system"), chat.messages[0])
    return xxhash.xxh3_64_intdigest(" ".join(turn["content"].casefold().split()).encode())


class _Builder:
    def __init__(
        self, sources: Sequence[Source], settings: FeedbackSettings, rows: RowEncoder, attributes: Sequence[str] | None
    ) -> None:
        self.sources, self.settings, self.rows, self.known_attributes = sources, settings, rows, attributes
        self.attributes = list(attributes or ())
        self.skipped = Skipped(settings.skip_broken)
        self.layouts: dict[int, dict[str, Any]] = {}
        self.subsets: dict[str, int] = {"": 0}
        self.columns: dict[str, None] = {}
        self.rows_read = 0

    def build(self, writer: ArrayWriter) -> dict[str, Any]:
        records = self._records()
        with console.Bar("Preparing", None, "rows") as bar:
            while chunk := list(itertools.islice(records, ROWS_PER_CHUNK)):
                encoded = self.rows.encode([record.texts for _, _, record, _ in chunk], together=True)
                for (source, row, record, subset), texts in zip(chunk, encoded, strict=True):
                    if isinstance(texts, BrokenRow):
                        self.skipped.broken(row, texts)
                    elif len(texts) > 1 and all(np.array_equal(texts[0].ids, text.ids) for text in texts[1:]):
                        only_by_cut = texts[0].truncated and repr(record.texts[0]) != repr(record.texts[1])
                        self.skipped.add(row, "equal sides after cutting" if only_by_cut else "equal sides")
                    else:
                        self._write(writer, source, row, record, subset, texts)
                bar.advance(len(chunk))
        self._check(writer)
        return {
            "rows_read": self.rows_read,
            "skipped": sorted(self.skipped.rows, key=lambda row: (row["file"], row["line"])),
            "layouts": [layout | {"source": source} for source, layout in self.layouts.items()],
            "attributes": self.attributes,
            "subsets": list(self.subsets),
            "names": [source.name for source in self.sources],
        }

    def _records(self) -> Iterator[tuple[int, Row, Record, str]]:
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
        self.layouts[source] = {"name": layout.name, "used": list(layout.roles.values()), "unused": layout.unused}
        self.columns |= dict.fromkeys(columns)
        return layout

    def _write(
        self, writer: ArrayWriter, source: int, row: Row, record: Record, subset: str, texts: list[Encoded]
    ) -> None:
        labels = record.labels[: len(texts[0].reads)] if record.kind == Kind.STEPS else record.labels
        for text in texts:
            writer.append(tokens=text.ids, reads=text.reads)
            writer.append(length=len(text.ids), full_length=text.full_length, read_count=len(text.reads))
        writer.append(
            labels=labels,
            kind=record.kind,
            text_count=len(texts),
            label_count=len(labels),
            cost=tree_size([text.ids for text in texts]),
            opening=_opening_turn(record),
            subset=self.subsets.setdefault(subset, len(self.subsets)),
            source=source,
            line=row.line,
        )

    def _check(self, writer: ArrayWriter) -> None:
        if not writer.lengths["kind"]:
            reasons = Counter(row["reason"] for row in self.skipped.rows)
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
