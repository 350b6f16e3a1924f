"""A run's blocks, and the account of every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from recipes.causal_lm.data.blocks import Blocks, kept_ranges, last_stretch, make_blocks
from recipes.causal_lm.data.corpus import Corpus, prepare_corpus
from recipes.causal_lm.data.documents import TEXT_SUFFIXES
from recipes.causal_lm.settings import CausalSettings, DocumentSettings
from recipes.common.data.accounts import quoted, show_encodings, show_skipped
from recipes.common.data.arrays import offsets
from recipes.common.data.sources import Source, find_sources
from recipes.common.text.encoder import Encoder

SAMPLE = Path(__file__).parents[1] / "sample.txt"


@dataclass(frozen=True)
class Data:
    train: Blocks
    validation: Blocks
    test: Blocks
    counts: dict[str, Any]
    sources: dict[str, list[Source] | str]


def find_text(names: Sequence[str], split: str) -> list[Source]:
    return find_sources(names, split, TEXT_SUFFIXES)


def read_corpus(
    sources: list[Source] | str, split: str, settings: DocumentSettings, encoder: Encoder, cache_dir: Path
) -> Corpus:
    corpus = prepare_corpus(sources, settings, encoder, cache_dir)
    console.say(
        f"{split.capitalize()}: {len(corpus['length']):,} document(s), {corpus['targets'].sum():,} target tokens."
    )
    if unused := corpus.facts.unused_columns:
        console.say(f"  columns not used: {', '.join(unused)}")
    show_encodings(corpus.facts.encodings)
    show_skipped(corpus.facts.skipped)
    return corpus


def whole_blocks(corpus: Corpus, length: int, overlap: int) -> Blocks:
    """Text that is measured is never truncated."""
    return make_blocks(corpus, *kept_ranges(corpus, length, "none"), length, overlap)


def load_data(settings: CausalSettings, encoder: Encoder, length: int) -> Data:
    data, fraction = settings.data, settings.data.validation_fraction()
    if data.overlap >= length:
        raise UserError(f"--data.overlap {data.overlap} must be less than the block length, {length}.")
    if data.text is None and not data.train:
        console.say("No --data.train or --data.text given: using the shipped sample, a short model-written story.")
    sources = data.text if data.text is not None else find_text(data.train or [str(SAMPLE)], "train")
    corpus = read_corpus(sources, "train", data, encoder, settings.cache_dir)
    first, stop = kept_ranges(corpus, length, data.truncation)
    middle = last_stretch(corpus, first, stop, fraction) if fraction else stop
    train, held = (make_blocks(corpus, *span, length, data.overlap) for span in ((first, middle), (middle, stop)))
    if not len(train):
        raise UserError("No target is left to train on. Raise --data.max_length, or pass --data.truncation none.")
    if fraction and not len(held):
        raise UserError("There is too little text to hold any out. Drop --data.validation, or name a file.")
    others = {"validation": data.validation * (fraction is None), "test": data.test}
    found = {split: find_text(given, split) for split, given in others.items() if given}
    measured = {
        split: whole_blocks(read_corpus(files, split, data, encoder, settings.cache_dir), length, data.overlap)
        for split, files in found.items()
    }
    read = int(corpus["length"].sum() - (~corpus["is_chat"]).sum())
    targets, used, held_out = (int(counts.sum()) for counts in (corpus["targets"], train.targets, held.targets))
    counts = {
        "documents": len(corpus["length"]),
        "rows_skipped": len(corpus.facts.skipped),
        "tokens_read": read,
        "tokens_used": used,
        "tokens_held_out": held_out,
        "tokens_cut": targets - used - held_out,
        "tokens_prompt": read - targets,
        "blocks": len(train),
        "block_length": length,
        "first_cut": _first_cut(corpus, first, stop, encoder),
    }
    return Data(
        train, measured.get("validation", held), measured.get("test", train[:0]), counts, {"train": sources, **found}
    )


def _first_cut(corpus: Corpus, first: np.ndarray, stop: np.ndarray, encoder: Encoder) -> str | None:
    bounds = offsets(corpus["length"])
    cut = np.flatnonzero((first > bounds[:-1] + 1) | (stop < bounds[1:]))
    if not len(cut):
        return None
    document = cut[0]
    low, high = bounds[document] + 1, bounds[document + 1]
    at = stop[document] if stop[document] < high else first[document]
    before, after = (
        encoder.decode(corpus["tokens"][a:b]) for a, b in ((max(low, at - 12), at), (at, min(high, at + 12)))
    )
    where = f"{corpus.facts.names[corpus['source'][document]]}, line {corpus['line'][document]}"
    return f"{where}, after token {at - low:,}: between {quoted(before)} and {quoted(after)}"


def show_account(counts: dict[str, Any]) -> None:
    rows = [
        ("read, with end tokens", counts["tokens_read"]),
        ("trained on, each epoch", counts["tokens_used"]),
        ("held out", counts["tokens_held_out"]),
        ("cut", counts["tokens_cut"]),
        *([("prompts and template, as context only", counts["tokens_prompt"])] if counts["tokens_prompt"] else []),
        ("padded, first epoch", counts["tokens_padded"]),
    ]
    console.show_table(["tokens", "count"], rows)
    console.say(f"{counts['blocks']:,} block(s) of up to {counts['block_length']:,} tokens.")
    console.say(f"First cut: {counts['first_cut']}" if counts["first_cut"] else "Nothing is cut.")
