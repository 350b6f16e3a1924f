"""Making one pass fit: by recomputing as few layers as will do, and else by dividing its texts into parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipes.common.model.footprint import Footprint
from recipes.common.packing.trees import sorted_branches

LEAST_GAIN = 1.25  # a part may hold this many times the longest text, since dividing further would save little
SHRINK = 0.75


@dataclass(frozen=True)
class Part:
    texts: np.ndarray
    recomputed: int
    need: float  # bytes


@dataclass
class Fitter:
    footprint: Footprint
    room: float = math.inf  # bytes for a pass
    most_tokens: float = math.inf  # if the user chose
    checkpointing: bool | None = None  # if the user chose
    latest: Sequence[np.ndarray] = ()

    def _part(self, texts: np.ndarray, tokens: int, keys: int, room: float) -> Part:
        layers = self.footprint.layers
        for recomputed in range(layers + 1) if self.checkpointing is None else [layers * self.checkpointing]:
            if (need := self.footprint.activations(tokens, keys, recomputed)) <= room:
                break
        return Part(texts, recomputed, need)

    def _parts(self, texts: Sequence[np.ndarray], room: float) -> list[Part]:
        spec = self.footprint.spec
        order, lengths, added = sorted_branches(texts)
        if not spec.packed:
            lengths = added = np.full(len(texts), spec.pad_to or lengths.max())
        tokens_before, keys_before = (np.r_[0, np.cumsum(sizes)].tolist() for sizes in (added, lengths * (added > 0)))

        def between(start: int, stop: int) -> tuple[Part, bool]:
            again = int(lengths[start] - added[start])  # the opening that it shared with the part before
            tokens, keys = (
                again + tokens_before[stop] - tokens_before[start],
                again + keys_before[stop] - keys_before[start],
            )
            part, least = self._part(order[start:stop], tokens, keys, room), tokens <= LEAST_GAIN * lengths.max()
            return part, part.need <= room and (least or tokens <= self.most_tokens)

        whole, fits = between(0, len(texts))
        if fits or self.footprint.plan.shard:  # sharded layers need the same number of passes on every rank
            return [whole]
        parts, start = [], 0
        for stop in range(1, len(texts) + 1):
            if stop == len(texts) or not between(start, stop + 1)[1]:
                parts.append(between(start, stop)[0])
                start = stop
        return parts

    def fit(self, texts: Sequence[np.ndarray]) -> list[Part]:
        self.latest = texts
        if self.room == self.most_tokens == math.inf:
            return [Part(np.arange(len(texts)), self.footprint.layers * bool(self.checkpointing), math.nan)]
        return self._parts(texts, self.room)

    def make_room(self) -> bool:
        """After the latest pass ran out of memory. Returns whether it can take less."""
        need, least = (max(part.need for part in self._parts(self.latest, room)) for room in (self.room, 0))
        if need > least:
            self.room = max(min(need, self.room) * SHRINK, least)
        return need > least
