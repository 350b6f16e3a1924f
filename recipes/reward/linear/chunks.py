"""Training features in chunks, so that their number is limited by the disk alone. Each rank takes a share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from launcher.runtime.batching import micro_batches
from recipes.common.data.arrays import offsets, ranges
from recipes.reward.data.examples import Examples
from recipes.reward.linear import features as cached
from recipes.reward.losses import Targets

# What stays in memory between passes, in the features' own dtype. The rest is read again.
DEVICE_BYTES, HOST_BYTES = 2**30, 2**31


class Ranks(Protocol):
    """What a fit needs of a World."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> torch.device: ...
    def from_main[T](self, compute: Callable[[], T]) -> T: ...
    def sum_(self, tensor: Tensor) -> Tensor: ...


class FeatureSource(Protocol):
    def __getitem__(self, reads: np.ndarray) -> Tensor: ...
    def places(self, reads: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Chunk:
    members: Tensor  # positions among the examples, on the CPU
    reads: Tensor  # positions among their reads, on the CPU
    rows: np.ndarray  # of the features
    targets: Targets


class Chunks:
    def __init__(self, features: FeatureSource, examples: Examples, ranks: Ranks) -> None:
        self.features, self.examples, self.ranks = features, examples, ranks
        rows, counts = examples.read_rows, examples.read_counts
        starts = offsets(counts)
        self.width = features[rows[:1]].shape[1]
        order = ranks.from_main(lambda: np.argsort(features.places(rows[starts[:-1]]), kind="stable"))
        mine = np.array_split(order, ranks.size)[ranks.rank]
        self.chunks = []
        for members in micro_batches(mine, counts, max(cached.CHUNK_VALUES // self.width, 1)):
            reads = ranges(starts[members], starts[members + 1])
            targets = Targets.of(examples[members], ranks.device)
            self.chunks.append(Chunk(torch.from_numpy(members), torch.from_numpy(reads), rows[reads], targets))
        self.kept: dict[int, Tensor] = {}

    def __iter__(self) -> Iterator[tuple[Chunk, Tensor]]:
        """With each chunk its features, in fp32 on the device."""
        total, device = 0, self.ranks.device
        for number, chunk in enumerate(self.chunks):
            features = self.kept[number] if number in self.kept else self.features[chunk.rows]
            total += features.nbytes
            if total <= DEVICE_BYTES + HOST_BYTES:
                features = self.kept[number] = features.to(device) if total <= DEVICE_BYTES else features
            yield chunk, features.to(device).float()

    def total(self, own: Tensor) -> Tensor:
        """The sum over the ranks, on the CPU."""
        return self.ranks.sum_(own.to(self.ranks.device)).cpu() if self.ranks.size > 1 else own.cpu()
