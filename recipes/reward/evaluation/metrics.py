"""How good rewards are, with the uncertainty and the baselines that put that in proportion."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recipes.common.data.arrays import offsets
from recipes.reward.data.examples import Examples
from recipes.reward.data.records import Kind
from recipes.reward.losses import Objective, Targets, credits

Z95 = 1.959964
MOST_SUBSETS = 100


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    centre = (share + Z95**2 / (2 * count)) / (1 + Z95**2 / count)
    radius = Z95 * math.sqrt(max(share * (1 - share), 0) / count + Z95**2 / (4 * count**2)) / (1 + Z95**2 / count)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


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
        if len(self.losses) > 1:
            radius = Z95 * float(self.losses.std(ddof=1)) / math.sqrt(len(self.losses))
            found |= {"loss_low": max(loss - radius, 0.0), "loss_high": loss + radius}
        for group in (self._accuracies(), self._length_bias(), self._by_kind(), self._ratings()):
            found |= {name: value for name, value in group.items() if value is not None}
        return {prefix + name: value for name, value in found.items()}

    def _accuracies(self) -> dict[str, float | None]:
        right, judged = (values.double().numpy() for values in credits(torch.from_numpy(self.rewards), self.targets))

        def among(chosen: np.ndarray | slice) -> float | None:
            return float(right[chosen].sum() / judged[chosen].sum()) if judged[chosen].sum() else None

        if (accuracy := among(slice(None))) is None:
            return {}
        low, high = wilson_interval(accuracy, float(judged.sum()))
        confidence, observed, weight = np.array(self.calibration()).T
        kinds = self.examples.column("kind")
        return {
            "accuracy": accuracy,
            "accuracy_low": low,
            "accuracy_high": high,
            "calibration_error": float(np.average(np.abs(confidence - observed), weights=weight)),
            "pairwise_accuracy": among(kinds == Kind.RANKING),
            **{f"accuracy/{name}": among(members) for name, members in self.subsets.items()},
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

    def length_verdict(self) -> str | None:
        baseline = longer_wins(self.targets, self.examples.read_lengths)
        accuracy, pairs = _preferred_share(self.rewards, self.targets), self.targets.comparisons
        if baseline is None or accuracy is None:
            return None
        figures = f"always picking the longer answer ({accuracy:.1%} against {baseline:.1%})"
        if accuracy <= baseline:
            return f"The model does not beat {figures}."
        if wilson_interval(accuracy, float(pairs.weight[pairs.probability > 0.5].sum()))[0] <= baseline:
            return f"The model does not clearly beat {figures}: the difference is within the noise."
        return f"The model beats {figures}."
