"""Dividing examples between ranks, and into micro-batches, by their costs."""

import heapq

import numpy as np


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
