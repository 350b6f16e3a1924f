"""Two forward passes at once on a CPU, each on half of the cores.

Cores that share every operation wait for each other at its end, and idle while Python runs. Two lanes do neither.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

MOST_IMBALANCE = 1.15  # beyond it, one lane idles for longer than lanes save
ATTENTION_TOKENS = 4096  # at about this length, attention doubles what a token costs


def have_cores() -> bool:
    return torch.get_num_threads() % 2 == 0


def effort(costs: np.ndarray) -> np.ndarray:
    return costs * (1 + costs / ATTENTION_TOKENS)


def divide(indices: np.ndarray, costs: np.ndarray, budget: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The examples that run first with all cores, and those of the two lanes."""
    ordered = indices[np.argsort(-costs[indices], kind="stable")]
    # Two very long examples at once would double the peak of memory.
    for alone in range(int((costs[ordered] > 2 * budget).sum()), len(ordered)):
        # Each thread's heap keeps its own peak, so the first lane takes all the dear examples that it can.
        rest, loads = ordered[alone:], [0.0, 0.0]
        efforts = effort(costs[rest])
        half, in_second = efforts.sum() / 2, np.zeros(len(rest), bool)
        for position, cost in enumerate(efforts.tolist()):
            lane = int(loads[0] + cost > half and loads[1] < loads[0] + cost / 2)
            in_second[position] = lane
            loads[lane] += cost
        if max(loads) <= min(loads) * MOST_IMBALANCE:
            return ordered[:alone], rest[~in_second], rest[in_second]
    return ordered, ordered[:0], ordered[:0]


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "lane")


def side_by_side[T, R](work: Callable[[T], R], first: Sequence[T], second: Sequence[T]) -> list[R]:
    """The results for `first`, then for `second`. An error in either lane ends both."""
    threads, failed = torch.get_num_threads(), threading.Event()
    # These modes belong to a thread, so the helper must enter them too.
    grad_enabled, dtype, casts = (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cpu"),
    )

    def lane(items: Sequence[T]) -> list[R]:
        torch.set_num_threads(max(threads // 2, 1))
        try:
            with torch.set_grad_enabled(grad_enabled), torch.autocast("cpu", dtype, enabled=casts):
                return [work(item) for item in items if not failed.is_set()]
        except BaseException:
            failed.set()
            raise

    other = _helper().submit(lane, second)
    try:
        results = lane(first)
    finally:
        other.exception()  # waits
        torch.set_num_threads(threads)
    return results + other.result()


class SecondLaneGradients:
    """In the first lane's buffer, the order of the sums, and so their rounding, would be left to chance."""

    def __init__(self, gradients: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.gradients = gradients
        self.sums: list[Tensor] = []

    def backward(self, loss: Tensor) -> None:
        new = torch.autograd.grad(loss, [parameter for parameter, _ in self.gradients], materialize_grads=True)
        self.sums = [*map(Tensor.add_, self.sums, new, strict=True)] if self.sums else [part.clone() for part in new]

    def hand_over(self) -> None:
        for (_, total), part in zip(self.gradients, self.sums, strict=False):
            total.add_(part)
