"""The one owner of how forward passes are run: the token budget, the CPU's lanes, and out-of-memory retries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from launcher import console
from launcher.errors import NeedsRestart, UserError
from launcher.launch.plan import Plan
from launcher.runtime import lanes
from launcher.runtime.batching import Related, balance, micro_batches, related_batches
from launcher.runtime.cuda import release_memory

GPU_TOKENS, CPU_TOKENS = 8192, 1024  # a pass, for a model of unknown size
LANE_STRETCH = 2  # a lane's budget is small for speed's sake, and a shared opening may fill it alone
LEAST_GROUPS_PER_RANK = 8  # so that ranks and lanes can have equal shares
# From a good cost for a group and the token budget, to groups that cost less in one pass than apart, and their costs.
type Grouping = Callable[[int, int], tuple[list[np.ndarray], np.ndarray]]
type Backward = Callable[[Tensor], None]


class Ranks(Protocol):
    """What passes need to know of a World."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def memory_advice(self) -> str: ...
    @property
    def micro_batch_tokens(self) -> int | None: ...
    def gather[T](self, items: list[T]) -> list[T]: ...


@dataclass(frozen=True)
class Alone:
    """A user's own process, which has no ranks and leaves accelerate's state untouched."""

    memory_advice: str = "Use a lower max_length, or a larger card."
    rank, size, plan, micro_batch_tokens = 0, 1, Plan(), None

    def gather[T](self, items: list[T]) -> list[T]:
        return items


@dataclass(frozen=True)
class MicroBatch:
    indices: np.ndarray
    lane: int = 0  # 1 and 2 run at the same time, after 0
    counts: bool = True  # sharded layers need every rank in every pass, so a rank that is done makes idle ones


class PassRunner:
    def __init__(
        self,
        device: torch.device,
        ranks: Ranks | None = None,
        budget: int | None = None,
        *,
        two_lanes: bool = False,
        make_room: Callable[[], str | None] = str,
    ) -> None:
        """`make_room` lets a single example take less memory. If it cannot, it returns advice, which may be empty."""
        self.ranks = ranks or Alone()
        usual = int((GPU_TOKENS if device.type == "cuda" else CPU_TOKENS) * self.ranks.plan.memory_share)
        self.budget = budget or self.ranks.micro_batch_tokens or usual
        self.two_lanes = two_lanes and device.type == "cpu" and not self.ranks.plan.shard and lanes.have_cores()
        self.make_room, self.ran_short = make_room, False
        self.latest: list[int] = []  # the examples at work

    def divide(self, indices: np.ndarray, costs: np.ndarray, related: Related | None = None) -> list[MicroBatch]:
        """This rank's share of the examples."""
        shares, budget = balance(indices, costs, self.ranks.size), self.budget
        share, stretch = shares[self.ranks.rank], LANE_STRETCH * self.two_lanes
        mine = [
            MicroBatch(batch, lane)
            for lane, part in enumerate(lanes.divide(share, costs, budget) if self.two_lanes else [share])
            for batch in related_batches(part, costs, budget // 2 if lane else budget, related, stretch)
        ]
        if self.ranks.plan.shard:
            most = max(len(related_batches(share, costs, budget, related)) for share in shares)
            mine += [MicroBatch(indices[[costs[indices].argmin()]], counts=False) for _ in range(most - len(mine))]
        self.latest = mine[0].indices.tolist() if mine else self.latest
        return mine

    def run[T](self, work: Callable[[MicroBatch], T], batches: list[MicroBatch]) -> list[T]:
        alone, first, second = ([batch for batch in batches if batch.lane == lane] for lane in range(3))

        def noted(batch: MicroBatch) -> T:
            self.latest = batch.indices.tolist()
            return work(batch)

        return [noted(batch) for batch in alone] + (lanes.side_by_side(work, first, second) if first or second else [])

    def accumulate[T](
        self,
        work: Callable[[MicroBatch, Backward], T],
        batches: list[MicroBatch],
        backward: Backward,
        gradients: Sequence[tuple[Tensor, Tensor]],
    ) -> list[T]:
        """Run work that backpropagates. `gradients` pairs each trained parameter with where its gradient adds up."""
        aside = lanes.SecondLaneGradients(gradients)
        results = self.run(lambda batch: work(batch, aside.backward if batch.lane == 2 else backward), batches)
        aside.hand_over()
        return results

    def within_memory[T](self, work: Callable[[], T], costs: np.ndarray) -> T:
        """Run `work` again each time that memory runs out: with fewer examples a pass, and then with a leaner pass."""
        before = self.budget, self.ran_short, self.latest
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the failed attempt's tensors
            release_memory()
            cost = int(costs[self.latest].sum())
            if len(self.latest) > 1:
                self.budget, self.ran_short = max(1, min(self.budget, cost) // 2), True
            elif (advice := self.make_room()) is not None:
                self.budget, self.ran_short, self.latest = before  # a server goes on; the budget was not to blame
                raise UserError(
                    f"Out of GPU memory on one example ({cost:,} tokens). {advice or self.ranks.memory_advice}"
                )
            if self.ranks.plan.shard:
                raise NeedsRestart(f"Out of GPU memory. Lower --train.micro_batch_tokens. {self.ranks.memory_advice}")
            console.warn(f"Rank {self.ranks.rank} ran out of memory, and tries again with less at once.")

    def _divide_groups(self, groups: list[np.ndarray], group_costs: np.ndarray, costs: np.ndarray) -> list[MicroBatch]:
        """Whole groups. A group may exceed the budget, so once memory has run short they are cut to it."""
        batches = []
        for batch in self.divide(np.arange(len(groups)), group_costs):
            members = np.concatenate([groups[group] for group in batch.indices])
            too_large = self.ran_short and group_costs[batch.indices].sum() > self.budget
            parts = micro_batches(members, costs, self.budget) if too_large else [members]
            batches += [replace(batch, indices=part) for part in parts]
        return batches

    @torch.no_grad()
    def map[T](
        self,
        compute: Callable[[np.ndarray], T],
        indices: np.ndarray,
        costs: np.ndarray,
        bar: console.Bar | None = None,
        grouping: Grouping | None = None,
    ) -> list[tuple[np.ndarray, T]]:
        """Compute each example once over all ranks; every rank gets every (examples, result) pair, on the CPU."""
        if not len(indices):
            return []
        groups, size = None, self.ranks.size
        if grouping:
            budget = min(self.ranks.gather([self.budget]))
            divisible = min(budget // 2, int(costs[indices].sum()) // (LEAST_GROUPS_PER_RANK * size))
            groups = grouping(divisible if size > 1 or self.two_lanes else budget, budget)

        def work(batch: MicroBatch) -> T:
            result = compute(batch.indices)
            if bar and batch.counts:
                bar.advance(int(costs[batch.indices].sum()) * size)
            return result

        def my_share() -> list[tuple[np.ndarray, T]]:
            batches = self._divide_groups(*groups, costs) if groups else self.divide(indices, costs)
            # Copying only at the end lets the host prepare each pass while the GPU computes the one before.
            results = send_to_device(self.run(work, batches), "cpu")
            return [(batch.indices, result) for batch, result in zip(batches, results, strict=True) if batch.counts]

        return self.ranks.gather(self.within_memory(my_share, costs))
