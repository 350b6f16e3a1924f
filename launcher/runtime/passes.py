"""Dividing examples into forward passes, and running those within a device's memory."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from accelerate.utils import send_to_device

from launcher import console
from launcher.errors import MEMORY_ADVICE, UserError
from launcher.runtime import lanes
from launcher.training.schedule import balance, micro_batches

T = TypeVar("T")
TOKEN_BUDGETS = {"cuda": 8192, "cpu": 1024}  # tokens a pass, until the model's size is known
LEAST_GROUPS_PER_RANK = 8  # so that ranks and lanes can have equal shares
# From a good cost for a group and the token budget, to groups that cost less in one pass than apart, and their costs.
Grouping = Callable[[int, int], tuple[list[np.ndarray], np.ndarray]]


@dataclass(frozen=True)
class Pass:
    indices: np.ndarray
    lane: int = 0  # 1 and 2 run at the same time, after 0
    counts: bool = True  # sharded layers need every rank in every pass, so a rank that is done makes idle ones


class Worker:
    """As it stands, a process that works alone. World makes it one rank of several."""

    rank, size, sharded = 0, 1, False

    def __init__(self, device_type: str) -> None:
        self.token_budget = TOKEN_BUDGETS.get(device_type, TOKEN_BUDGETS["cpu"])
        self.two_lanes = False  # set by a recipe whose passes may run on two threads
        self.ran_short = False

    def gather(self, items: list[T]) -> list[T]:
        """All ranks' items, on every rank, in rank order."""
        return items

    def passes(self, indices: np.ndarray, costs: np.ndarray) -> list[Pass]:
        """This rank's forward passes over its share of the examples."""
        shares, budget = balance(indices, costs, self.size), self.token_budget
        parts = lanes.divide(shares[self.rank], costs, budget) if self.two_lanes else (shares[self.rank],)
        mine = [
            Pass(batch, lane)
            for lane, part in enumerate(parts)
            for batch in micro_batches(part, costs, budget // 2 if lane else budget)
        ]
        if self.sharded:
            most = max(len(micro_batches(share, costs, budget)) for share in shares)
            mine += [Pass(indices[[costs[indices].argmin()]], counts=False) for _ in range(most - len(mine))]
        return mine

    def run_passes(self, work: Callable[[Pass], T], passes: list[Pass]) -> list[T]:
        alone, first, second = ([one for one in passes if one.lane == lane] for lane in range(3))
        return [work(one) for one in alone] + (lanes.side_by_side(work, first, second) if first or second else [])

    def within_memory(self, work: Callable[[], T], costs: np.ndarray) -> T:
        """Run `work` over examples of these costs, with a lower token budget each time that memory runs out."""
        before = self.token_budget, self.ran_short
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the failed attempt's tensors
            if self.sharded:
                raise UserError(f"Out of GPU memory. Lower --train.micro_batch_tokens. {MEMORY_ADVICE}")
            if (self.ran_short and self.token_budget <= costs.min()) or len(costs) == 1:
                self.token_budget, self.ran_short = before  # a server goes on, and the budget was not to blame
                raise UserError(f"Out of GPU memory on one example (up to {costs.max():,} tokens). {MEMORY_ADVICE}")
            self.ran_short = True
            self.token_budget = max(1, min(self.token_budget, int(costs.sum())) // 2)
            print(f"Rank {self.rank} ran out of memory; retrying with {self.token_budget:,} tokens a pass.", flush=True)
            release_memory()

    def _group_passes(self, groups: list[np.ndarray], group_costs: np.ndarray, costs: np.ndarray) -> list[Pass]:
        """Passes of whole groups. A group may exceed the budget, so once memory has run short they are cut to it."""
        passes = []
        for one in self.passes(np.arange(len(groups)), group_costs):
            members = np.concatenate([groups[group] for group in one.indices])
            too_large = self.ran_short and group_costs[one.indices].sum() > self.token_budget
            parts = micro_batches(members, costs, self.token_budget) if too_large else [members]
            passes += [replace(one, indices=part) for part in parts]
        return passes

    @torch.no_grad()
    def map(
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
        groups = None
        if grouping:
            budget = min(self.gather([self.token_budget]))
            divisible = min(budget // 2, int(costs[indices].sum()) // (LEAST_GROUPS_PER_RANK * self.size))
            groups = grouping(divisible if self.size > 1 or self.two_lanes else budget, budget)

        def work(one: Pass) -> T:
            result = compute(one.indices)
            if bar and one.counts:
                bar.advance(int(costs[one.indices].sum()) * self.size)
            return result

        def my_share() -> list[tuple[np.ndarray, T]]:
            passes = self._group_passes(*groups, costs) if groups else self.passes(indices, costs)
            # Copying only at the end lets the host prepare each pass while the GPU computes the one before.
            results = send_to_device(self.run_passes(work, passes), "cpu")
            return [(one.indices, result) for one, result in zip(passes, results, strict=True) if one.counts]

        return self.gather(self.within_memory(my_share, costs[indices]))


def release_memory() -> None:
    """Models hold reference cycles, so dropping one frees nothing until a collection."""
    gc.collect()
    torch.cuda.empty_cache()
