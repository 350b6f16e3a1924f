"""From the user's files to cached examples, with every row used or counted."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from launcher import console
from launcher.storage import digest
from recipes.common.data.arrays import ArrayWriter, cached_arrays
from recipes.common.data.rows import BrokenRow
from recipes.common.data.sources import Source, content_digest
from recipes.common.feedback.encoding import Encoded, RowEncoder
from recipes.common.feedback.examples import COLUMNS, Examples
from recipes.common.feedback.overlap.hashes import content_hash, prompt_hashes, token_hash
from recipes.common.feedback.reading import FeedbackFacts, RecordReader
from recipes.common.feedback.records import Kind, Record
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.packing.trees import tree_size
from recipes.common.rewards.benchmark_rows import benchmark_place
from recipes.common.rewards.readout import Header, answer_header, answer_lengths

CACHE_VERSION = 6  # raise it when the same files would give other arrays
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


class _Builder:
    def __init__(self, reader: RecordReader, rows: RowEncoder) -> None:
        self.reader, self.rows = reader, rows

    def build(self, writer: ArrayWriter) -> FeedbackFacts:
        records, header = enumerate(self.reader.records()), answer_header(self.rows)
        with console.Bar("Preparing", None, "rows") as bar:
            while chunk := list(itertools.islice(records, ROWS_PER_CHUNK)):
                encoded = self.rows.encode([record.texts for _, (_, _, record, _) in chunk], together=True)
                for (number, (source, row, record, subset)), texts in zip(chunk, encoded, strict=True):
                    if isinstance(texts, BrokenRow):
                        self.reader.skipped.broken(row, texts)
                    elif len(texts) > 1 and all(np.array_equal(texts[0].ids, text.ids) for text in texts[1:]):
                        only_by_cut = texts[0].truncated and repr(record.texts[0]) != repr(record.texts[1])
                        self.reader.skipped.add(row, "equal sides after cutting" if only_by_cut else "equal sides")
                    else:
                        subset, partner = benchmark_place(row.values, subset)
                        subset_id = self.reader.subsets.setdefault(subset, len(self.reader.subsets))
                        writer.append(source=source, line=row.line, record=number, subset=subset_id, partner=partner)
                        _write(writer, record, texts, header)
                bar.advance(len(chunk))
        return self.reader.finish(writer.lengths["kind"])


def _write(writer: ArrayWriter, record: Record, texts: list[Encoded], header: Header) -> None:
    labels = record.labels[: len(texts[0].reads)] if record.kind == Kind.STEPS else record.labels
    contents, prompt = [content_hash(text) for text in record.texts], prompt_hashes(record.texts[0])
    for text in texts:
        writer.append(tokens=text.ids, reads=text.reads, answer_length=answer_lengths(text.ids, text.reads, header))
        writer.append(length=len(text.ids), full_length=text.full_length, read_count=len(text.reads))
        writer.append(token_hash=token_hash(text.ids, text.reads))
    writer.append(
        content_hash=contents,
        labels=labels,
        kind=record.kind,
        weight=record.weight,
        text_count=len(texts),
        label_count=len(labels),
        cost=tree_size([text.ids for text in texts]),
        row_hash=xxhash.xxh3_64_intdigest(repr((contents, record.labels)).encode()),
        openings=prompt.openings,
        signature=prompt.signature,
    )
