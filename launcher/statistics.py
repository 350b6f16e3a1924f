"""Intervals and paired tests for a mean over rows. Rows of one cluster, such as a prompt's, are not independent."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy from scipy import special

from launcher.storage import atomic, read_versioned

FORMAT_VERSION = 1
ROW_SCORES = "row_scores.json"
Z_975 = 1.959964


@dataclass(frozen=True)
class RowScores:
    """A metric row by row; the metric is the mean of `values`."""

    rows: np.ndarray  # uint64 hashes, equal for the same row in any run
    clusters: np.ndarray  # uint64
    values: np.ndarray


@dataclass(frozen=True)
class Paired:
    difference: float  # the second's mean minus the first's
    low: float
    high: float
    p_value: float


def cluster_sums(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(clusters, return_inverse=True)[1], values)


def standard_error(values: np.ndarray, clusters: np.ndarray) -> tuple[float, int]:
    """Of the mean, with its degrees of freedom."""
    residuals = cluster_sums(values - values.mean(), clusters)
    freedom = len(residuals) - 1
    return math.sqrt((residuals**2).sum() * len(residuals) / freedom) / len(values) if freedom else math.inf, freedom


def t_975(freedom: float) -> float:
    return float(special.stdtrit(max(freedom, 1), 0.975))


def wilson_interval(share: float, count: float, quantile: float = Z_975) -> tuple[float, float]:
    centre = share + quantile**2 / (2 * count)
    radius = quantile * math.sqrt(max(share * (1 - share), 0) / count + quantile**2 / (4 * count**2))
    shrink = 1 + quantile**2 / count
    return max((centre - radius) / shrink, 0.0), min((centre + radius) / shrink, 1.0)


def share_interval(values: np.ndarray, clusters: np.ndarray) -> tuple[float, float]:
    """Wilson's, for values from 0 to 1, with as many independent rows as would give the same standard error."""
    share, (error, freedom) = float(values.mean()), standard_error(values, clusters)
    if freedom + 1 == len(values) or not 1e-9 < error < math.inf:
        return wilson_interval(share, freedom + 1)
    return wilson_interval(share, min(share * (1 - share) / error**2, len(values)), t_975(freedom))


def paired_test(first: np.ndarray, second: np.ndarray, clusters: np.ndarray) -> Paired:
    """On the same rows. Where every cluster that differs does so equally, this is McNemar's exact test."""
    differences = second.astype(float) - first
    mean, (error, freedom) = float(differences.mean()), standard_error(differences, clusters)
    sums = cluster_sums(differences, clusters)
    sums = sums[np.abs(sums) > 1e-12]
    if not len(sums) or np.ptp(np.abs(sums)) < 1e-12:
        p_value = 2 * special.bdtr(min((sums > 0).sum(), (sums < 0).sum()), len(sums), 0.5)
    else:
        p_value = 2 * special.stdtr(max(freedom, 1), -abs(mean) / error) if error else 0.0
    low, high = mean - t_975(freedom) * error, mean + t_975(freedom) * error
    if not differences.any():  # a kind of row that is this rare could have been missed
        low, high = -(rare := 1 - 0.05 ** (1 / (freedom + 1))), rare
    if p_value >= 0.05:  # with few changes, the exact test is stricter than the interval
        low, high = min(low, 0.0), max(high, 0.0)
    return Paired(mean, low, high, min(float(p_value), 1.0))


def write_row_scores(run: Path, scores: Mapping[str, RowScores]) -> None:
    """By metric name, such as validation/loss."""
    metrics = {name: {key: array.tolist() for key, array in vars(found).items()} for name, found in scores.items()}
    with atomic(run / ROW_SCORES) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "metrics": metrics}))


def read_row_scores(run: Path, metric: str) -> RowScores | None:
    """None if the run kept none for this metric."""
    found = (
        read_versioned(run / ROW_SCORES, FORMAT_VERSION)["metrics"].get(metric)
        if (run / ROW_SCORES).is_file()
        else None
    )
    if not found:
        return None
    rows, clusters = (np.array(found[key], np.uint64) for key in ("rows", "clusters"))
    return RowScores(rows, clusters, np.array(found["values"], float))
