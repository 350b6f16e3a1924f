"""Training features in chunks, so that their number is limited by the disk alone. Each rank takes a share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from launcher.runtime.batching import micro_batches
from launcher.runtime.world import World
from recipes.common.data.arrays import offsets, ranges
from recipes.common.feedback.examples import Examples
from recipes.common.rewards import features as cached
from recipes.common.rewards.losses import Targets

# What stays in memory between passes, in the features' own dtype. The rest is read again.
DEVICE_BYTES, HOST_BYTES = 2**30, 2**31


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
    def __init__(self, features: FeatureSource, examples: Examples, world: World) -> None:
        self.features, self.examples, self.world = features, examples, world
        rows, counts = examples.read_rows, examples.read_counts
        starts = offsets(counts)
        self.width = features[rows[:1]].shape[1]
        order = world.from_main(lambda: np.argsort(features.places(rows[starts[:-1]]), kind="stable"))
        mine = np.array_split(order, world.size)[world.rank]
        self.chunks = []
        for members in micro_batches(mine, counts, max(cached.CHUNK_VALUES // self.width, 1)):
            reads = ranges(starts[members], starts[members + 1])
            targets = Targets.of(examples[members], world.device)
            self.chunks.append(Chunk(torch.from_numpy(members), torch.from_numpy(reads), rows[reads], targets))
        self.kept: dict[int, Tensor] = {}

    def __iter__(self) -> Iterator[tuple[Chunk, Tensor]]:
        """With each chunk its features, in fp32 on the device."""
        total, device = 0, self.world.device
        for number, chunk in enumerate(self.chunks):
            features = self.kept[number] if number in self.kept else self.features[chunk.rows]
            total += features.nbytes
            if total <= DEVICE_BYTES + HOST_BYTES:
                features = self.kept[number] = features.to(device) if total <= DEVICE_BYTES else features
            yield chunk, features.to(device).float()

    def total(self, own: Tensor) -> Tensor:
        """The sum over the ranks, on the CPU."""
        return self.world.sum_(own.to(self.world.device)).cpu() if self.world.size > 1 else own.cpu()
