"""From the user's files to cached examples, with every row used or counted."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from launcher import console
from launcher.runtime.workers import in_workers
from launcher.storage import digest
from recipes.common.data.arrays import ArrayWriter, cached_arrays
from recipes.common.data.rows import BrokenRow, NoSignal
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

type Fault = BrokenRow | NoSignal | None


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
    build = partial(_build, RecordReader(sources, settings, attributes), rows)
    description = ", ".join(source.name for source in sources[:3])
    return Examples.all_of(cached_arrays(cache_dir, key, description, COLUMNS, FeedbackFacts, build), sources)


def _build(reader: RecordReader, rows: RowEncoder, writer: ArrayWriter) -> FeedbackFacts:
    chunks = itertools.batched(enumerate(reader.records()), ROWS_PER_CHUNK, strict=False)
    tasks = ((chunk, [record for _, (_, _, record, _) in chunk]) for chunk in chunks)
    with console.Bar("Preparing", None, "rows") as bar:
        for chunk, (faults, columns) in in_workers(partial(_encode, rows, answer_header(rows)), tasks):
            for (number, (source, row, _, subset)), fault in zip(chunk, faults, strict=True):
                if isinstance(fault, BrokenRow):
                    reader.skipped.broken(row, fault)
                elif fault:
                    reader.skipped.add(row, str(fault))
                else:
                    subset, partner = benchmark_place(row.values, subset)
                    subset_id = reader.subsets.setdefault(subset, len(reader.subsets))
                    writer.append(source=source, line=row.line, record=number, subset=subset_id, partner=partner)
            writer.append(**columns)
            bar.advance(len(chunk))
    return reader.finish(writer.lengths["kind"])


def _encode(rows: RowEncoder, header: Header, records: list[Record]) -> tuple[list[Fault], dict[str, ArrayLike]]:
    """Each record's fault, and the columns of those that have none."""
    encoded = rows.encode([record.texts for record in records], together=True)
    faults = [_fault(record, texts) for record, texts in zip(records, encoded, strict=True)]
    sound = [(r, t) for r, t, fault in zip(records, encoded, faults, strict=True) if isinstance(t, list) and not fault]
    return faults, _columns(sound, header) if sound else {}


def _fault(record: Record, texts: list[Encoded] | BrokenRow) -> Fault:
    if isinstance(texts, BrokenRow):
        return texts
    if len(texts) > 1 and all(np.array_equal(texts[0].ids, text.ids) for text in texts[1:]):
        only_by_cut = texts[0].truncated and repr(record.texts[0]) != repr(record.texts[1])
        return NoSignal("equal sides after cutting" if only_by_cut else "equal sides")
    return None


def _columns(sound: list[tuple[Record, list[Encoded]]], header: Header) -> dict[str, ArrayLike]:
    records, texts = [record for record, _ in sound], [text for _, own in sound for text in own]
    labels = [r.labels[: len(own[0].reads)] if r.kind == Kind.STEPS else r.labels for r, own in sound]
    contents = [[content_hash(text) for text in record.texts] for record in records]
    described = (repr((hashes, record.labels)) for hashes, record in zip(contents, records, strict=True))
    prompts = [prompt_hashes(record.texts[0]) for record in records]
    return {
        "tokens": np.concatenate([text.ids for text in texts]),
        "reads": np.concatenate([text.reads for text in texts]),
        "answer_length": np.concatenate([answer_lengths(text.ids, text.reads, header) for text in texts]),
        "length": [len(text.ids) for text in texts],
        "full_length": [text.full_length for text in texts],
        "read_count": [len(text.reads) for text in texts],
        "token_hash": [token_hash(text.ids, text.reads) for text in texts],
        "content_hash": [*itertools.chain.from_iterable(contents)],
        "labels": [*itertools.chain.from_iterable(labels)],
        "kind": [record.kind for record in records],
        "weight": [record.weight for record in records],
        "text_count": [len(own) for _, own in sound],
        "label_count": [*map(len, labels)],
        "cost": [tree_size([text.ids for text in own]) for _, own in sound],
        "row_hash": [xxhash.xxh3_64_intdigest(description.encode()) for description in described],
        "openings": [prompt.openings for prompt in prompts],
        "signature": np.array([prompt.signature for prompt in prompts]),
    }
