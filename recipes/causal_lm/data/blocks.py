"""Cutting a corpus into blocks, so that each token is a target in exactly one.

A block predicts tokens[first:stop] from tokens[start:stop - 1]. Its first input is the last target of the block
before, which is why no target falls between two blocks. A conversation is never cut that way: it is one block,
together with its other branches if they fit, or else windows.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recipes.causal_lm.data.corpus import Corpus
from recipes.causal_lm.data.windows import windows
from recipes.common.data.arrays import offsets, ranges
from recipes.common.packing.trees import KEYS_PER_TOKEN
from recipes.common.settings import Truncation
from recipes.common.text.encoder import Encoder

COUNTING_WINDOW = 2**22
PER_BLOCK = ("document", "start", "first", "stop", "targets", "lengths", "head", "branches")


def count_flags(flags: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Flags set in each range, for ranges in rising order, a window at a time."""

    def before(positions: np.ndarray) -> np.ndarray:
        counts, total = np.zeros(len(positions), np.int64), 0
        for base in range(0, len(flags) + 1, COUNTING_WINDOW):
            running = offsets(flags[base : base + COUNTING_WINDOW])
            low, high = np.searchsorted(positions, [base, base + COUNTING_WINDOW])
            counts[low:high] = total + running[positions[low:high] - base]
            total += running[-1]
        return counts

    return before(stops) - before(starts)


@dataclass(frozen=True)
class Blocks:
    corpus: Corpus
    document: np.ndarray
    start: np.ndarray
    first: np.ndarray
    stop: np.ndarray
    targets: np.ndarray  # how many of first:stop are targets
    lengths: np.ndarray  # how many tokens are computed
    head: np.ndarray  # how many of the document's first tokens stand before start:stop
    branches: np.ndarray  # how many documents start:stop spans
    bounds: np.ndarray  # of all the corpus's documents

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[chosen] for name in PER_BLOCK})

    def _apart(self) -> Self:
        """A block for each branch."""
        blocks = self[np.repeat(np.arange(len(self)), self.branches)]
        document, joined = ranges(self.document, self.document + self.branches), blocks.branches > 1
        whole = {"start": self.bounds[document], "first": self.bounds[document] + 1, "stop": self.bounds[document + 1]}
        whole |= {"targets": self.corpus["targets"][document], "lengths": whole["stop"] - whole["first"]}
        changed = {name: np.where(joined, values, getattr(blocks, name)) for name, values in whole.items()}
        return replace(blocks, document=document, branches=np.ones_like(document), **changed)

    def inputs(self) -> list[np.ndarray]:
        """Of each block's branches."""
        tokens, own = self.corpus["tokens"], self._apart()
        parts = zip(self.bounds[own.document], own.head, own.start, own.stop, strict=True)
        return [np.concatenate([tokens[at : at + head], tokens[start : stop - 1]]) for at, head, start, stop in parts]

    def first_inputs(self) -> list[np.ndarray]:
        inputs = self.inputs()
        return [inputs[branch] for branch in offsets(self.branches)[:-1]]

    def unpack(self) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """The inputs of each block's branches, the positions in them that predict a target, and all those targets."""
        tokens, is_target, own = self.corpus["tokens"], self.corpus["is_target"], self._apart()
        reads, wanted = [], []
        for head, start, first, stop in zip(own.head, own.start, own.first, own.stop, strict=True):
            wanted.append(first + np.flatnonzero(is_target[first:stop]))
            reads.append(wanted[-1] - 1 - start + head)
        return self.inputs(), reads, tokens[np.concatenate(wanted)].astype(np.int64)

    def target_bytes(self, encoder: Encoder) -> int:
        """UTF-8 bytes of the targets: as counted in the file for a whole document, and decoded for part of one."""
        own = self._apart()
        totals = np.bincount(own.document, own.targets, len(self.corpus["targets"]))
        whole = totals == self.corpus["targets"]
        partial = own[~whole[own.document]]
        ids = [partial[partial.document == document].unpack()[2] for document in np.unique(partial.document)]
        decoded = sum(len(encoder.backend.decode(part.tolist()).encode()) for part in ids)
        return int(self.corpus["bytes"][whole].sum()) + decoded


def kept_ranges(corpus: Corpus, length: int, truncation: Truncation) -> tuple[np.ndarray, np.ndarray]:
    """For each document, the tokens that may be targets once it is truncated."""
    bounds = offsets(corpus["length"])
    first, stop = bounds[:-1] + 1, bounds[1:]
    if truncation == "right":
        stop = np.minimum(stop, first + length)
    elif truncation == "left":
        first = np.maximum(first, stop - length)
    return first, stop


def too_long(corpus: Corpus, length: int) -> np.ndarray:
    """Per document, whether it is a conversation beyond the limit."""
    return corpus["is_chat"] & (corpus["length"] - 1 > length)


def make_blocks(
    corpus: Corpus, first: np.ndarray, stop: np.ndarray, length: int, overlap: int = 0, *, trees: bool = False
) -> Blocks:
    """Blocks of at most `length` inputs over each document's first:stop, which may be empty.

    With `trees`, a conversation's branches are put in one block, where they share their common tokens.
    """
    bounds, is_target = offsets(corpus["length"]), corpus["is_target"]
    in_windows = corpus["is_chat"] & (stop > first) & (stop - 1 - bounds[:-1] > length)
    stride, sizes = length - overlap, np.maximum(stop - first, 0) * ~in_windows
    counts = np.where(sizes > 0, 1 + -(-np.maximum(sizes - length, 0) // stride), 0)
    document, number = np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)
    start = first[document] - 1 + number * stride
    firsts, stops = start + 1 + overlap * (number > 0), np.minimum(start + 1 + length, stop[document])
    table = [np.stack([document, np.zeros_like(start), start, firsts, stops], 1)]
    for chat in np.flatnonzero(in_windows):
        origin, opening = bounds[chat], int(corpus["opening"][chat])
        found = windows(is_target[origin : stop[chat]], opening, first[chat] - origin, length)
        table.append(np.array([(chat, head, *(origin + place for place in places)) for head, *places in found]))
    rows = np.concatenate(table)
    document, head, start, firsts, stops = rows[rows[:, 3].argsort(kind="stable")].T
    targets, lengths = count_flags(is_target, firsts, stops), head + stops - 1 - start
    blocks = Blocks(corpus, document, start, firsts, stops, targets, lengths, head, np.ones_like(head), bounds)
    return _as_trees(blocks[targets > 0], length) if trees else blocks[targets > 0]


def _as_trees(blocks: Blocks, length: int) -> Blocks:
    corpus, document = blocks.corpus, blocks.document
    is_whole = ~too_long(corpus, length)[document]
    may_join = corpus["continues"][document] & is_whole & np.roll(is_whole, 1) & (np.roll(document, 1) == document - 1)
    stop, targets, lengths, branches = (getattr(blocks, n).copy() for n in ("stop", "targets", "lengths", "branches"))
    tree = keys = 0
    for index in np.flatnonzero(may_join).tolist():
        if branches[index - 1]:  # the one before has joined none, so it is a tree's first
            tree, keys = index - 1, lengths[index - 1]
        added = lengths[index] - min(corpus["shared"][document[index]], blocks.lengths[index - 1])
        keys += lengths[index]
        if lengths[tree] + added <= length and keys <= KEYS_PER_TOKEN * length:
            stop[tree], targets[tree], lengths[tree] = (
                stop[index],
                targets[tree] + targets[index],
                lengths[tree] + added,
            )
            branches[tree], branches[index] = branches[tree] + 1, 0
    return replace(blocks, stop=stop, targets=targets, lengths=lengths, branches=branches)[branches > 0]


def last_stretch(corpus: Corpus, first: np.ndarray, stop: np.ndarray, fraction: float) -> np.ndarray:
    """Per document, where the held-out end of the corpus begins. A conversation is never divided."""
    before = offsets(stop - first)
    boundary = min(max(round(before[-1] * (1 - fraction)), 1), before[-1] - 1)
    edges = before[np.append(np.flatnonzero(~corpus["continues"]), len(first))]
    is_held = ((edges[1:] > boundary) & (edges[:-1] > 0))[np.cumsum(~corpus["continues"]) - 1]
    middle = np.clip(first + boundary - before[:-1], first, stop)
    return np.where(corpus["is_chat"], np.where(is_held, first, stop), middle)
