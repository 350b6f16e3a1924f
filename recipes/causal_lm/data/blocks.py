"""Cutting a corpus into blocks, so that each token is a target in exactly one.

A block predicts tokens[first:stop] from tokens[start:stop - 1]. Its first input is the last target of the block
before, which is why no target falls between two blocks.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recipes.causal_lm.data.corpus import Corpus
from recipes.common.data.arrays import offsets, ranges
from recipes.common.settings import Truncation
from recipes.common.text.encoder import Encoder

COUNTING_WINDOW = 2**22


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

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        names = ("document", "start", "first", "stop", "targets")
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    @property
    def lengths(self) -> np.ndarray:
        return self.stop - 1 - self.start

    def unpack(self) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """Each block's inputs, the positions in them that predict a target, and all those targets."""
        tokens, is_target = self.corpus["tokens"], self.corpus["is_target"]
        inputs = [tokens[start : stop - 1] for start, stop in zip(self.start, self.stop, strict=True)]
        wanted = [
            first + np.flatnonzero(is_target[first:stop]) for first, stop in zip(self.first, self.stop, strict=True)
        ]
        reads = [positions - 1 - start for positions, start in zip(wanted, self.start, strict=True)]
        return inputs, reads, tokens[np.concatenate(wanted)].astype(np.int64)

    def target_bytes(self, encoder: Encoder) -> int:
        """UTF-8 bytes of the targets: as counted in the file for a whole document, and decoded for part of one."""
        totals = np.bincount(self.document, self.targets, len(self.corpus["targets"]))
        whole = totals == self.corpus["targets"]
        partial = self[~whole[self.document]]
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


def make_blocks(corpus: Corpus, first: np.ndarray, stop: np.ndarray, length: int, overlap: int = 0) -> Blocks:
    """Blocks of at most `length` inputs over each document's first:stop, which may be empty."""
    stride, sizes = length - overlap, np.maximum(stop - first, 0)
    counts = np.where(sizes > 0, 1 + -(-np.maximum(sizes - length, 0) // stride), 0)
    document, number = np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)
    start = first[document] - 1 + number * stride
    firsts, stops = start + 1 + overlap * (number > 0), np.minimum(start + 1 + length, stop[document])
    blocks = Blocks(corpus, document, start, firsts, stops, count_flags(corpus["is_target"], firsts, stops))
    return blocks[blocks.targets > 0]


def last_stretch(corpus: Corpus, first: np.ndarray, stop: np.ndarray, fraction: float) -> np.ndarray:
    """Per document, where the held-out end of the corpus begins. A conversation is never divided."""
    before = offsets(stop - first)
    boundary = min(max(round(before[-1] * (1 - fraction)), 1), before[-1] - 1)
    middle = np.clip(first + boundary - before[:-1], first, stop)
    divided = corpus["is_chat"] & (middle > first) & (middle < stop)
    return np.where(divided, np.where(before[:-1] > 0, first, stop), middle)
