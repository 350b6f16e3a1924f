"""How good rewards are, with the uncertainty and the baselines that put that in proportion."""

import math
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from launcher.statistics import RowScores, paired_test, share_interval, standard_error, t_975
from recipes.common.data.arrays import offsets
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.feedback.split import prompt_groups
from recipes.common.rewards.losses import Objective, Targets, credits

MOST_SUBSETS = 100


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    ups, downs = int(positive.sum()), int((~positive).sum())
    return float((_ranks(scores)[positive].sum() - ups * (ups + 1) / 2) / (ups * downs)) if ups and downs else None


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def _preferred_share(values_R: np.ndarray, targets: Targets, among: np.ndarray | bool = True) -> float | None:
    """How often the preferred text has the higher value, a tie counting half."""
    pairs = targets.comparisons
    weights = pairs.weight.numpy() * (pairs.probability.numpy() > 0.5) * among
    signs = np.sign(values_R[pairs.first.numpy()] - values_R[pairs.second.numpy()])
    return float(np.average((signs + 1) / 2, weights=weights)) if weights.sum() else None


def longer_wins(targets: Targets, lengths_R: np.ndarray) -> float | None:
    return _preferred_share(lengths_R, targets)


def top_credit(rewards: np.ndarray, marks: np.ndarray) -> float:
    """The chance that the highest reward, ties broken at random, picks a best answer."""
    return float((marks[rewards == rewards.max()] == marks.max()).mean()) if np.isfinite(rewards).all() else math.nan


@dataclass
class Judgement:
    """A model's outputs on some examples."""

    examples: Examples
    outputs_RA: Tensor  # on the CPU
    objective: Objective

    def among(self, chosen: np.ndarray) -> Judgement:
        """`chosen` is a mask over the examples."""
        reads = torch.from_numpy(np.repeat(chosen, self.examples.read_counts))
        return Judgement(self.examples[chosen], self.outputs_RA[reads], self.objective)

    @cached_property
    def targets(self) -> Targets:
        return Targets.of(self.examples)

    @cached_property
    def rewards(self) -> np.ndarray:
        return self.objective.rewards(self.outputs_RA).numpy()

    @cached_property
    def rewards_by_example(self) -> list[np.ndarray]:
        return np.split(self.rewards, offsets(self.examples.read_counts)[1:-1])

    @cached_property
    def losses(self) -> np.ndarray:
        return self.objective.plain().losses(self.outputs_RA, self.targets, margins=False).numpy()

    @cached_property
    def subsets(self) -> dict[str, np.ndarray]:
        ids, names = self.examples.column("subset"), self.examples.arrays.facts.subsets
        present = np.unique(ids[ids > 0])
        return {names[id_]: ids == id_ for id_ in present} if len(present) <= MOST_SUBSETS else {}

    @cached_property
    def files(self) -> dict[str, np.ndarray]:
        ids, names = self.examples.column("source"), self.examples.source_names
        if not 1 < len(names) <= MOST_SUBSETS:
            return {}
        short = [os.path.basename(name) for name in names]
        if len(set(short)) < len(short):
            folder = os.path.commonpath([os.path.abspath(name) for name in names])
            short = [os.path.relpath(name, folder) for name in names]
        return {short[id_]: ids == id_ for id_ in np.unique(ids)}

    @cached_property
    def clusters(self) -> np.ndarray:
        """Rows of one prompt tend to be right or wrong together."""
        return prompt_groups(self.examples)

    def _credits(self, rewards_R: np.ndarray) -> np.ndarray:
        right, judged = credits(torch.from_numpy(rewards_R).float(), self.targets)
        return np.where(judged.numpy() > 0, right.double().numpy().round(6), np.nan)

    @cached_property
    def right(self) -> np.ndarray:
        """Per example, the share that the model gets right; NaN where there is no right answer."""
        return self._credits(self.rewards)

    @cached_property
    def judged(self) -> np.ndarray:
        return ~np.isnan(self._credits(np.zeros(len(self.rewards))))

    def accuracy(self, among: np.ndarray | bool = True) -> float | None:
        return float(self.right[self.judged & among].mean()) if (self.judged & among).any() else None

    @cached_property
    def baseline(self) -> tuple[str, np.ndarray]:
        """The best trivial rule, and what it gets right: a length for comparisons, and one label for the others."""
        relative, lengths = self.examples.relative, self.examples.read_lengths
        rules = (
            (relative, lengths, "picking the longer answer", "picking the shorter answer"),
            (~relative, np.ones(len(lengths)), "giving the commonest label", "giving the commonest label"),
        )
        names, right = [], np.full(len(relative), np.nan)
        for kind, rewards, name, opposite in rules:
            if (members := kind & self.judged).any():
                found = self._credits(rewards)[members]
                right[members] = found if found.mean() >= 0.5 else 1 - found
                names.append(name if found.mean() >= 0.5 else opposite)
        return "always " + " and ".join(names), right

    def row_scores(self, prefix: str) -> dict[str, RowScores]:
        copies: dict[int, int] = {}
        hashes = []
        for row in self.examples.column("row_hash").tolist():  # each copy of a row gets a hash of its own
            copies[row] = copies.get(row, 0) + 1
            hashes.append(xxh3_64_intdigest(row.to_bytes(8), copies[row]))
        rows, judged = np.array(hashes, np.uint64), self.judged
        found = {f"{prefix}loss": RowScores(rows, self.clusters, self.losses)}
        if judged.any():
            found[f"{prefix}accuracy"] = RowScores(rows[judged], self.clusters[judged], self.right[judged])
        return found

    def calibration(self, bins: int = 10) -> list[tuple[float, float, float]]:
        """(confidence, share right, weight) for each bin that has any."""
        pairs, thumbs, rewards = self.targets.comparisons, self.targets.thumbs, torch.from_numpy(self.rewards)
        logits = torch.cat([rewards[pairs.first] - rewards[pairs.second], rewards[thumbs.read]]).nan_to_num()
        truth, weights = torch.cat([pairs.probability, thumbs.value]), torch.cat([pairs.weight, thumbs.weight]).numpy()
        confidence, right = logits.abs().sigmoid().numpy(), (0.5 + logits.sign() * (truth - 0.5)).numpy()
        index = np.minimum(((confidence - 0.5) * 2 * bins).astype(int), bins - 1)
        totals = [np.bincount(index, weights * values, bins) for values in (confidence, right, 1)]
        return [(float(c / w), float(r / w), float(w)) for c, r, w in zip(*totals, strict=True) if w]

    def metrics(self, prefix: str = "") -> dict[str, float]:
        loss = float(self.losses.mean(dtype=np.float64))
        found = {"loss": loss}
        error, freedom = standard_error(self.losses.astype(float), self.clusters)
        if freedom:
            radius = t_975(freedom) * error
            found |= {"loss_low": max(loss - radius, 0.0), "loss_high": loss + radius}
        for group in (self._accuracies(), self._length_bias(), self._by_kind(), self._ratings()):
            found |= {name: value for name, value in group.items() if value is not None}
        return {prefix + name: value for name, value in found.items()}

    def _accuracies(self) -> dict[str, float | None]:
        if not self.judged.any():
            return {}
        low, high = share_interval(self.right[self.judged], self.clusters[self.judged])
        confidence, observed, weight = np.array(self.calibration()).T
        return {
            "accuracy": self.accuracy(),
            "accuracy_low": low,
            "accuracy_high": high,
            "baseline_accuracy": float(self.baseline[1][self.judged].mean()),
            "calibration_error": float(np.average(np.abs(confidence - observed), weights=weight)),
            "pairwise_accuracy": self.accuracy(self.examples.column("kind") == Kind.RANKING),
            **{f"accuracy/{name}": self.accuracy(members) for name, members in self.subsets.items()},
            **{f"file_accuracy/{name}": self.accuracy(members) for name, members in self.files.items()},
        }

    def _length_bias(self) -> dict[str, float | None]:
        lengths, pairs = self.examples.read_lengths, self.targets.comparisons
        shorter = lengths[pairs.first.numpy()] < lengths[pairs.second.numpy()]
        return {
            "length_baseline": longer_wins(self.targets, lengths),
            "accuracy_when_shorter": _preferred_share(self.rewards, self.targets, shorter),
        }

    def _by_kind(self) -> dict[str, float | None]:
        kinds, thumbs = self.examples.column("kind"), self.targets.thumbs
        ranked = np.flatnonzero(kinds == Kind.RANKING)
        marks = self.examples[ranked].labels()
        tops = [top_credit(self.rewards_by_example[index], mark) for index, mark in zip(ranked, marks, strict=True)]
        scores, up = self.rewards[thumbs.read.numpy()], thumbs.value.numpy() > 0.5
        steps = kinds[thumbs.example.numpy()] == Kind.STEPS
        return {
            "top1_accuracy": float(np.mean(tops)) if tops else None,
            "auc": auc(scores, up),
            "step_accuracy": float(((scores > 0) == up)[steps].mean()) if steps.any() else None,
        }

    def _ratings(self) -> dict[str, float | None]:
        ratings, found = self.targets.ratings, {}
        for index, name in enumerate(self.examples.attributes if len(ratings.read) else []):
            truth, predicted = ratings.value[:, index].numpy(), self.outputs_RA[ratings.read, index].numpy()
            found[f"spearman/{name}"] = spearman(predicted[~np.isnan(truth)], truth[~np.isnan(truth)])
        known = [value for value in found.values() if value is not None]
        return {"spearman": float(np.mean(known)) if known else None} | (found if len(found) > 1 else {})

    def verdict(self) -> str | None:
        if not self.judged.any():
            return None
        rule, ours, theirs = self.baseline[0], self.right[self.judged], self.baseline[1][self.judged]
        figures = f"{rule} ({ours.mean():.1%} against {theirs.mean():.1%})"
        if not ours.mean() > theirs.mean():
            return f"The model does not beat {figures}."
        if paired_test(theirs, ours, self.clusters[self.judged]).p_value >= 0.05:
            return f"The model does not clearly beat {figures}: the difference is within the noise."
        return f"The model beats {figures}."
