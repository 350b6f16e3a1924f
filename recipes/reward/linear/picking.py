"""Which comparisons would teach a linear head the most.

A label is worth much if the head expects either answer, and if the labels so far leave that comparison open. Each pick
makes similar ones worth less, as if it were labelled already: a greedy D-optimal design.
"""

import math

import numpy as np
import torch
from torch import Tensor

ROUNDS, CANDIDATES_PER_PICK, LEAST_CANDIDATES = 50, 5, 2000
NEAR_COPY = 0.9  # the cosine of two comparisons' doubts


def _openness(gaps: Tensor) -> Tensor:
    return gaps.sigmoid() * (-gaps).sigmoid()


def worth(gaps: Tensor, variances: Tensor) -> Tensor:
    return _openness(gaps) * variances


def pick(gaps_N: Tensor, doubts_NK: Tensor, prompts_N: np.ndarray, count: int) -> list[int]:
    """The most useful first. A near-copy of a pick, or a row with its prompt, comes only after all the others."""
    order = worth(gaps_N, doubts_NK.square().sum(1)).argsort(descending=True, stable=True).numpy()
    first = np.isin(np.arange(len(order)), np.unique(prompts_N[order], return_index=True)[1])
    order = np.concatenate([order[first], order[~first]])
    candidates = order[: min(max(CANDIDATES_PER_PICK * count, LEAST_CANDIDATES), first.sum())]
    units_CK = torch.nn.functional.normalize(doubts_NK[candidates], dim=1)
    evidence_CK = doubts_NK[candidates] * _openness(gaps_N[candidates]).sqrt()[:, None]
    precision_KK, picked_PK = torch.eye(doubts_NK.shape[1]), torch.zeros_like(units_CK[:count])
    picks: list[int] = []
    left = np.ones(len(candidates), bool)
    while len(picks) < count and left.any():
        factor, before = torch.linalg.cholesky(precision_KK), len(picks)
        gains = torch.linalg.solve_triangular(factor, evidence_CK.T, upper=False).square().sum(0).numpy()
        for candidate in np.flatnonzero(left)[np.argsort(-gains[left], kind="stable")].tolist():
            left[candidate] = False
            if not ((picked_PK[: len(picks)] @ units_CK[candidate]).abs() > NEAR_COPY).any():
                picked_PK[len(picks)] = units_CK[candidate]
                picks.append(candidate)
                if len(picks) == min(before + math.ceil(count / ROUNDS), count):
                    break
        precision_KK += evidence_CK[picks[before:]].T @ evidence_CK[picks[before:]]
    chosen = candidates[picks]
    return np.concatenate([chosen, order[~np.isin(order, chosen)]])[:count].tolist()
