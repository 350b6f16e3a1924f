"""Ranking runs: seeds of one setting are one entry, with an interval, and each entry is tested against the best."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

lazy import numpy as np
lazy from scipy import special

from launcher import run_folder
from launcher.settings.base import Goal, flatten
from launcher.settings.parse import read_yaml
from launcher.sweep.spec import Metric
lazy from launcher.statistics import RowScores, paired_test, read_row_scores, standard_error, t_975

# By a word of a metric's name: the values that it can take, and which way is better.
KINDS: frozendict[str, tuple[float, float, Goal]] = frozendict(
    {
        **dict.fromkeys(("accuracy", "auc", "baseline", "share", "f1", "precision", "recall"), (0.0, 1.0, "maximize")),
        **dict.fromkeys(("loss", "error", "bits", "memory"), (0.0, math.inf, "minimize")),
        "calibration": (0.0, 1.0, "minimize"),
        "perplexity": (1.0, math.inf, "minimize"),
        "spearman": (-1.0, 1.0, "maximize"),
        "seconds": (0.0, math.inf, "minimize"),
        "second": (0.0, math.inf, "maximize"),  # a speed
    }
)
type Radius = tuple[float, float]  # of a 95% interval, below and above
type Scores = RowScores | None  # a dataclass would resolve the name at once, and so import numpy


def _kind(name: str) -> tuple[float, float, Goal | None]:
    return next((KINDS[word] for word in re.split("[/_]", name) if word in KINDS), (-math.inf, math.inf, None))


def goal_of(name: str, declared: Mapping[str, Goal]) -> Goal | None:
    """What a recipe declares for validation/x holds for train/x and best/validation/x too."""
    by_ending = {other.rpartition("/")[2]: goal for other, goal in declared.items()}
    return declared.get(name) or by_ending.get(name.rpartition("/")[2]) or _kind(name)[2]


def _reported(folder: Path) -> dict[str, float | None]:
    summary = run_folder.read_summary(folder) or {}
    return summary.get("metrics", {}) | summary.get("best", {})


def reports(folder: Path, name: str) -> bool:
    """Even if as a figure that is not finite."""
    return name.removeprefix("best/") in _reported(folder)


def figures(folder: Path) -> dict[str, float]:
    """A finished run's finite figures."""
    return {name: value for name, value in _reported(folder).items() if value is not None}


@dataclass(frozen=True)
class Result:
    """One run's."""

    folder: Path
    seed: int | None
    value: float
    radius: Radius | None
    scores: Scores  # sorted by row


def _result(folder: Path, seed: int | None, name: str) -> Result:
    found = figures(folder)
    value, final = found[name], name.removeprefix("best/")
    if found.get(final) == value:  # the best figure is that of the final weights, so their rows describe it too
        name = final
    radius = (value - found[f"{name}_low"], found[f"{name}_high"] - value) if f"{name}_low" in found else None
    if scores := read_row_scores(folder, name):
        order = np.argsort(scores.rows, kind="stable")
        scores = RowScores(scores.rows[order], scores.clusters[order], scores.values[order])
    return Result(folder, seed, value, radius, scores if scores and np.isfinite(scores.values).all() else None)


def _on_same_rows(scores: Sequence[Scores]) -> list[RowScores]:
    """All of them, or none."""
    kept = [found for found in scores if found]
    return kept if len(kept) == len(scores) and all(np.array_equal(kept[0].rows, s.rows) for s in kept) else []


@dataclass(frozen=True)
class Entry:
    settings: dict[str, Any]
    folders: list[Path]  # best first
    seeds: int
    value: float
    seed_error: float  # the standard error between seeds; 0 with one
    radius: Radius | None
    scores: Scores  # averaged over the seeds

    def interval(self, name: str) -> tuple[float, float] | None:
        if not self.radius:
            return None
        least, most, _ = _kind(name)
        if not least <= self.value <= most:  # a recipe may mean something else by the word
            least, most = -math.inf, math.inf
        return max(self.value - self.radius[0], least), min(self.value + self.radius[1], most)


def _entry(settings: dict[str, Any], results: list[Result]) -> Entry:
    folders = [result.folder for result in results]
    results = list({result.seed: result for result in reversed(results)}.values())  # a repeat is no new evidence
    values, count = [result.value for result in results], len(results)
    # Validation rows are a sample, and so are seeds. The two errors are taken to be independent.
    radii = [result.radius for result in results if result.radius]
    parts = [(fmean(r[0] for r in radii), fmean(r[1] for r in radii))] if len(radii) == count else []
    seed_error = stdev(values) / math.sqrt(count) if count > 1 else 0.0
    parts += [(t_975(count - 1) * seed_error,) * 2] if count > 1 else []
    radius = (math.hypot(*(r[0] for r in parts)), math.hypot(*(r[1] for r in parts))) if parts else None
    same = _on_same_rows([result.scores for result in results])
    scores = replace(same[0], values=np.mean([found.values for found in same], 0)) if same else None
    return Entry(settings, folders, count, fmean(values), seed_error, radius, scores)


def rank(folders: Sequence[Path], metric: Metric) -> list[Entry]:
    groups: dict[str, tuple[dict[str, Any], list[Result]]] = {}
    for folder in folders:
        settings = flatten(read_yaml(folder / run_folder.SETTINGS))
        shared = {key: value for key, value in settings.items() if key != "seed" and not key.startswith("wandb.")}
        # A file may have gained labels since another run read it under the same name.
        key = json.dumps([shared, (run_folder.read_summary(folder) or {}).get("inputs")], sort_keys=True)
        groups.setdefault(key, (shared, []))[1].append(_result(folder, settings.get("seed"), metric.name))

    def place(value: float, runs: list[Path]) -> tuple[float, float]:
        """Accuracies often tie."""
        return metric.cost(value), fmean(figures(run).get("validation/loss", math.inf) for run in runs)

    for _, results in groups.values():
        results.sort(key=lambda result: place(result.value, [result.folder]))
    entries = (_entry(shared, results) for shared, results in groups.values())
    return sorted(entries, key=lambda entry: place(entry.value, entry.folders))


def _paired_p_value(best: Entry, entry: Entry) -> float | None:
    if not (same := _on_same_rows([best.scores, entry.scores])):
        return None
    first, second = same
    paired = paired_test(first.values, second.values, first.clusters)
    variances = [(one.seed_error**2, one.seeds - 1) for one in (best, entry) if one.seed_error]
    error, freedom = standard_error(second.values - first.values, first.clusters)
    if not freedom:  # one prompt says nothing about others
        return 1.0
    if not variances:
        return paired.p_value
    # Another seed could close the gap too. This is Welch's t, over the rows' error and the seeds'.
    variances.append((error**2, freedom))
    total = sum(variance for variance, _ in variances)
    effective = total**2 / sum(variance**2 / degrees for variance, degrees in variances)
    return max(paired.p_value, float(2 * special.stdtr(effective, -abs(paired.difference) / math.sqrt(total))))


def verdict(best: Entry, entry: Entry) -> tuple[str, float | None]:
    """With the paired test's p, where both have scores for the same rows."""
    if entry is best:
        return "best", None
    if (p_value := _paired_p_value(best, entry)) is not None:
        return "worse" if p_value < 0.05 else "within noise", p_value
    if not (entry.radius and best.radius):
        return "unknown", None
    noise = math.hypot(max(entry.radius), max(best.radius))
    return "within noise" if abs(entry.value - best.value) <= noise else "worse", None
