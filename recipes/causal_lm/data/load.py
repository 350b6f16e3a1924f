"""A run's blocks, and the account of every token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from recipes.causal_lm.data.blocks import Blocks, kept_ranges, last_stretch, make_blocks, too_long
from recipes.causal_lm.data.corpus import Corpus, prepare_corpus
from recipes.causal_lm.data.documents import TEXT_SUFFIXES
from recipes.causal_lm.settings import CausalSettings, DocumentSettings
from recipes.common.data.accounts import quoted, show_encodings, show_skipped, show_unused_fields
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
    console.say(f"{split.capitalize()}: {_documents(corpus):,} document(s), {corpus['targets'].sum():,} target tokens.")
    if unused := corpus.facts.unused_columns:
        console.say(f"  columns not used: {', '.join(unused)}")
    if spelled := corpus.facts.spelled_tokens:
        console.say(f"  {spelled:,} special token(s) that the text spells out are read as text")
    show_unused_fields(corpus.facts.unused_fields)
    show_encodings(corpus.facts.encodings)
    show_skipped(corpus.facts.skipped)
    return corpus


def _documents(corpus: Corpus, chosen: np.ndarray | slice = slice(None)) -> int:
    """A conversation counts once, however many of its branches are chosen."""
    return len(np.unique(np.cumsum(~corpus["continues"])[chosen]))


def whole_blocks(corpus: Corpus, length: int, overlap: int, *, trees: bool = False) -> Blocks:
    """Text that is measured is never truncated, but a conversation must fit."""
    blocks = make_blocks(corpus, *kept_ranges(corpus, length, "none"), length, overlap, trees=trees)
    if count := _documents(corpus, too_long(corpus, length)):
        lost = corpus["targets"].sum() - blocks.targets.sum()
        console.say(f"  {count:,} conversation(s) shortened to {length:,} tokens; {lost:,} target tokens are cut.")
    return blocks


def load_data(settings: CausalSettings, encoder: Encoder, text_length: int, chat_length: int, trees: bool) -> Data:
    """With any conversation among the training data, blocks are of up to `chat_length` tokens."""
    data, fraction = settings.data, settings.data.validation_fraction()
    if data.overlap >= text_length:
        raise UserError(f"--data.overlap {data.overlap} must be less than the block length, {text_length}.")
    if data.text is None and not data.train:
        console.say("No --data.train or --data.text given: using the shipped sample, a short model-written story.")
    sources = data.text if data.text is not None else find_text(data.train or [str(SAMPLE)], "train")
    corpus = read_corpus(sources, "train", data, encoder, settings.cache_dir)
    length = chat_length if corpus["is_chat"].any() else text_length
    first, stop = kept_ranges(corpus, length, data.truncation)
    middle = last_stretch(corpus, first, stop, fraction) if fraction else stop
    spans = ((first, middle), (middle, stop))
    train, held = (make_blocks(corpus, *span, length, data.overlap, trees=trees) for span in spans)
    if not len(train):
        raise UserError("No target is left to train on. Raise --data.max_length, or pass --data.truncation none.")
    if fraction and not len(held):
        raise UserError("There is too little text to hold any out. Drop --data.validation, or name a file.")
    others = {"validation": data.validation * (fraction is None), "test": data.test}
    found = {split: find_text(given, split) for split, given in others.items() if given}
    measured = {
        split: whole_blocks(
            read_corpus(files, split, data, encoder, settings.cache_dir), length, data.overlap, trees=trees
        )
        for split, files in found.items()
    }
    read = int(corpus["length"].sum() - corpus["shared"].sum() - (~corpus["is_chat"]).sum())
    targets, used, held_out = (int(counts.sum()) for counts in (corpus["targets"], train.targets, held.targets))
    counts = {
        "documents": _documents(corpus),
        "rows_skipped": len(corpus.facts.skipped),
        "tokens_read": read,
        "tokens_used": used,
        "tokens_held_out": held_out,
        "tokens_cut": targets - used - held_out,
        "tokens_prompt": read - targets,
        "chats_shortened": _documents(corpus, too_long(corpus, length)),
        "tokens_context_cut": _unseen_context(corpus, length, train, held),
        "blocks": len(train),
        "block_length": length,
        "first_cut": _first_cut(corpus, first, stop, length, encoder),
    }
    return Data(
        train, measured.get("validation", held), measured.get("test", train[:0]), counts, {"train": sources, **found}
    )


def _unseen_context(corpus: Corpus, length: int, *parts: Blocks) -> int:
    """Tokens of long conversations' prompts that are in no block. A branch counts from where it parts."""
    bounds, long = offsets(corpus["length"]), too_long(corpus, length)
    unseen = {chat: ~corpus["is_target"][bounds[chat] : bounds[chat + 1]] for chat in np.flatnonzero(long)}
    for blocks in (part[long[part.document]] for part in parts):
        for chat, head, start, stop in zip(blocks.document, blocks.head, blocks.start, blocks.stop, strict=True):
            unseen[chat][:head] = unseen[chat][start - bounds[chat] : stop - bounds[chat]] = False
    return sum(int(flags[corpus["shared"][chat] :].sum()) for chat, flags in unseen.items())


def _first_cut(corpus: Corpus, first: np.ndarray, stop: np.ndarray, length: int, encoder: Encoder) -> str | None:
    bounds = offsets(corpus["length"])
    cut = np.flatnonzero((first > bounds[:-1] + 1) | (stop < bounds[1:]) | too_long(corpus, length))
    if not len(cut):
        return None
    document = cut[0]
    where = f"{corpus.facts.names[corpus['source'][document]]}, line {corpus['line'][document]}"
    if corpus["is_chat"][document]:
        return f"{where}, a conversation of {corpus['length'][document]:,} tokens"
    low, high = bounds[document] + 1, bounds[document + 1]
    at = stop[document] if stop[document] < high else first[document]
    before, after = (
        encoder.decode(corpus["tokens"][a:b]) for a, b in ((max(low, at - 12), at), (at, min(high, at + 12)))
    )
    return f"{where}, after token {at - low:,}: between {quoted(before)} and {quoted(after)}"


def show_account(counts: dict[str, Any]) -> None:
    rows = [
        ("read, with end tokens", counts["tokens_read"]),
        ("trained on, each epoch", counts["tokens_used"]),
        ("held out", counts["tokens_held_out"]),
        ("cut", counts["tokens_cut"]),
        *([("prompts and template, as context only", counts["tokens_prompt"])] if counts["tokens_prompt"] else []),
        *([("  of these, cut", counts["tokens_context_cut"])] if counts["chats_shortened"] else []),
        ("padded, first epoch", counts["tokens_padded"]),
    ]
    console.show_table(["tokens", "count"], rows)
    console.say(f"{counts['blocks']:,} block(s) of up to {counts['block_length']:,} tokens.")
    if counts["chats_shortened"]:
        console.say(f"{counts['chats_shortened']:,} conversation(s) are longer, and lose their oldest context.")
    console.say(f"First cut: {counts['first_cut']}" if counts["first_cut"] else "Nothing is cut.")


def marked(blocks: Blocks, encoder: Encoder) -> Iterator[str]:
    """The first block's branches for a terminal, with the trained tokens between ⟦ and ⟧."""
    inputs, reads, targets = blocks[:1].unpack()
    for ids, read, last in zip(inputs, reads, targets[np.cumsum([*map(len, reads)]) - 1], strict=True):
        ids, is_target = np.append(ids[: read[-1] + 1], last), np.isin(np.arange(read[-1] + 2), read + 1)
        parts = np.split(ids, np.flatnonzero(np.diff(is_target)) + 1)
        texts = [quoted(encoder.decode(part))[1:-1] for part in parts]
        yield "".join(f"⟦{text}⟧" if number % 2 else text for number, text in enumerate(texts))
