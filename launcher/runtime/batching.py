"""Dividing examples between ranks, and into micro-batches, by their costs."""

import heapq
from collections.abc import Callable

import numpy as np

# From examples, a good cost for a group and the most, to groups that cost less in one pass than apart, and their costs.
type Related = Callable[[np.ndarray, int, int], tuple[list[np.ndarray], np.ndarray]]


def balance(indices: np.ndarray, costs: np.ndarray, shares: int) -> list[np.ndarray]:
    """Divide the examples into shares of nearly equal cost, dearest first. A share may be empty."""
    ordered = indices[np.argsort(-costs[indices], kind="stable")]
    loads = [(0, share) for share in range(shares)]
    members: list[list[int]] = [[] for _ in range(shares)]
    for index, cost in zip(ordered.tolist(), costs[ordered].tolist(), strict=True):
        load, share = loads[0]
        members[share].append(index)
        heapq.heapreplace(loads, (load + cost, share))
    return [np.array(share, dtype=np.int64) for share in members]


def micro_batches(indices: np.ndarray, costs: np.ndarray, budget: int) -> list[np.ndarray]:
    """Fill forward passes with neighbours, up to the budget. An example above the budget goes alone."""
    cuts, load = [], 0
    for position, cost in enumerate(costs[indices].tolist()):
        if load and load + cost > budget:
            cuts.append(position)
            load = 0
        load += cost
    return np.split(indices, cuts) if len(indices) else []


def related_batches(
    indices: np.ndarray, costs: np.ndarray, budget: int, related: Related | None, stretch: int = 0
) -> list[np.ndarray]:
    """Passes that hold related examples together. A group of them may cost `stretch` times the dearest example."""
    if not related or len(indices) < 2:
        return micro_batches(indices, costs, budget)
    groups, together = related(indices, budget, max(budget, stretch * int(costs[indices].max())))
    batches = micro_batches(np.argsort(-together, kind="stable"), together, budget)
    return [np.concatenate([groups[group] for group in batch]) for batch in batches]
