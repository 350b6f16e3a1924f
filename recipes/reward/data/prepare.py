"""From the user's files to cached examples, with every row used or counted."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from launcher import console
from launcher.storage import digest
from recipes.common.data.arrays import ArrayWriter, cached_arrays
from recipes.common.data.rows import BrokenRow, Row
from recipes.common.data.sources import Source, content_digest
from recipes.common.packing.trees import tree_size
from recipes.common.text.messages import Chat
from recipes.reward.data.encoding import Encoded, RowEncoder
from recipes.reward.data.examples import COLUMNS, Examples
from recipes.reward.data.reading import FeedbackFacts, RecordReader
from recipes.reward.data.records import Kind, Record, Steps
from recipes.reward.data.settings import FeedbackSettings

CACHE_VERSION = 2  # raise it when the same files would give other arrays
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
    key = digest("reward", CACHE_VERSION, content_digest(sources), reading, encoding, attributes)
    builder = _Builder(RecordReader(sources, settings, attributes), rows)
    description = ", ".join(source.name for source in sources[:3])
    return Examples.all_of(cached_arrays(cache_dir, key, description, COLUMNS, FeedbackFacts, builder.build), sources)


def _opening_turn(record: Record) -> int:
    """A hash of the first question, or 0 where the text has no turns."""
    text = record.texts[0]
    chat = text.prompt if isinstance(text, Steps) else text
    if not isinstance(chat, Chat):
        return 0
    turn = next((turn for turn in chat.messages if turn["role"] != "system"), chat.messages[0])
    return xxhash.xxh3_64_intdigest(" ".join(turn["content"].casefold().split()).encode())


class _Builder:
    def __init__(self, reader: RecordReader, rows: RowEncoder) -> None:
        self.reader, self.rows = reader, rows

    def build(self, writer: ArrayWriter) -> FeedbackFacts:
        records = self.reader.records()
        with console.Bar("Preparing", None, "rows") as bar:
            while chunk := list(itertools.islice(records, ROWS_PER_CHUNK)):
                encoded = self.rows.encode([record.texts for _, _, record, _ in chunk], together=True)
                for (source, row, record, subset), texts in zip(chunk, encoded, strict=True):
                    if isinstance(texts, BrokenRow):
                        self.reader.skipped.broken(row, texts)
                    elif len(texts) > 1 and all(np.array_equal(texts[0].ids, text.ids) for text in texts[1:]):
                        only_by_cut = texts[0].truncated and repr(record.texts[0]) != repr(record.texts[1])
                        self.reader.skipped.add(row, "equal sides after cutting" if only_by_cut else "equal sides")
                    else:
                        self._write(writer, source, row, record, subset, texts)
                bar.advance(len(chunk))
        return self.reader.finish(writer.lengths["kind"])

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
            subset=self.reader.subsets.setdefault(subset, len(self.reader.subsets)),
            source=source,
            line=row.line,
        )
