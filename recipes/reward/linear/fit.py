"""The linear head, fitted to convergence, with its regularisation chosen by cross-validation.

Every loss here is convex in the head, and its curvature is bounded by a covariance of the features. Steps that are
scaled by that bound need no learning rate or line search, and with momentum converge in a few dozen. All folds are
fitted at once, and each strength of regularisation starts from the one before.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.reward.losses import Objective, Targets

FOLDS = 5
STRENGTHS = tuple(10 ** (exponent / 2) for exponent in range(3, -9, -1))
UNVALIDATED_STRENGTH = 0.1  # for data with a single prompt
MEAN_PENALTY = 1.0  # comparisons leave the rewards' level free; this holds it near zero, where floats are precise


@dataclass(frozen=True)
class PathPoint:
    l2: float
    loss: float  # on the held-out folds


def _within_examples(features_RH: Tensor, targets: Targets) -> Tensor:
    """Features as the loss sees them: for comparisons, relative to the example's mean."""
    means_EH = targets.example_means(features_RH.T).T * targets.relative[:, None]
    return features_RH - means_EH[targets.read_example]


def feature_scale(features_RH: Tensor, targets: Targets) -> Tensor:
    """One over each feature's spread. Features are not centred: their mean stands in for the head's missing bias."""
    seen = _within_examples(features_RH.float(), targets)
    spread = seen.square().mean(0).sqrt() * 2 if targets.relative.all() else seen.std(0, correction=0)
    floor = max(0.01 * float(spread.median()), 1e-3 * float(features_RH.float().abs().mean()), 1e-12)
    return 1 / spread.clamp(min=floor)


class LinearFit:
    def __init__(self, features_RH: Tensor, targets: Targets, objective: Objective) -> None:
        self.targets, self.objective = targets, objective
        self.scale_H = feature_scale(features_RH, targets)
        self.x_RH = features_RH.float() * self.scale_H
        self.mean_H = self.x_RH.mean(0) * bool(targets.relative.all())
        self.curvature_H, self.basis_HH = self._curvature_bound()

    def _curvature_bound(self) -> tuple[Tensor, Tensor]:
        targets, objective = self.targets, self.objective
        gain = float((objective.weights_A * objective.spreads_A).square().sum())
        bound_R = (0.5 * gain * targets.relative[targets.read_example]).double()
        bound_R[targets.thumbs.read] = 0.25 * gain * targets.thumbs.weight.double()
        if len(targets.ratings.read):
            bound_R[targets.ratings.read] = 2 / (~targets.ratings.value.isnan()).sum(-1).double()
        rows = [(_within_examples(self.x_RH, targets), bound_R)]
        if centering := objective.settings.centering:
            rows.append((targets.example_means(self.x_RH.T).T, 8 * centering * gain * targets.relative.double()))
        matrix = 2 * MEAN_PENALTY * torch.outer(self.mean_H, self.mean_H).double()
        for features, bounds in rows:
            for part, bound in zip(features.split(8192), bounds.split(8192), strict=True):
                matrix += (part.double().T * bound) @ part.double() / targets.count
        values, vectors = torch.linalg.eigh(matrix)
        return values.clamp(min=0).float(), vectors.float()

    def _outputs(self, heads_MAH: Tensor) -> Tensor:
        return (heads_MAH @ self.x_RH.T).transpose(1, 2) * self.objective.spreads_A

    def _solve(self, start_MAH: Tensor, included_ME: Tensor, l2: float, tolerance: float) -> Tensor:
        current = ahead = start_MAH
        momentum_steps = 0
        for _ in range(2000):
            with torch.enable_grad():
                heads = ahead.detach().requires_grad_()
                loss = (self.objective.losses(self._outputs(heads), self.targets) * included_ME).sum()
                loss = loss / self.targets.count + MEAN_PENALTY * (heads @ self.mean_H).square().sum()
                gradient = torch.autograd.grad(loss, heads)[0] + l2 * ahead
            step = (gradient @ self.basis_HH / (self.curvature_H + l2)) @ self.basis_HH.T
            previous, current = current, ahead - step
            if (gradient * step).sum() < tolerance * len(heads):
                break
            momentum_steps = 0 if (gradient * (current - previous)).sum() > 0 else momentum_steps + 1
            ahead = current + momentum_steps / (momentum_steps + 3) * (current - previous)
        return current

    def _zeros(self, heads: int) -> Tensor:
        return self.x_RH.new_zeros(heads, len(self.objective.weights_A), self.x_RH.shape[1])

    def path(self, fold_of_example: np.ndarray, l2: float | None = None) -> list[PathPoint]:
        """Held-out loss from strong regularisation to weak, until it has clearly turned upward."""
        folds = torch.from_numpy(fold_of_example).to(self.x_RH.device)
        held_ME = folds.unique()[:, None] == folds
        if len(held_ME) == 1:
            return [PathPoint(l2 or UNVALIDATED_STRENGTH, float("nan"))]
        heads, points = self._zeros(len(held_ME)), []
        for strength in (l2,) if l2 else STRENGTHS:
            heads = self._solve(heads, ~held_ME, strength, 1e-7)
            losses = self.objective.losses(self._outputs(heads), self.targets)
            points.append(PathPoint(strength, float(losses[held_ME].mean())))
            if len(points) > 2 and points[-1].loss > points[-2].loss > points[-3].loss:
                break
        return points

    def head(self, l2: float) -> Tensor:
        """[attributes, width], for unscaled features."""
        fitted = self._solve(self._zeros(1), self.x_RH.new_ones(1, self.targets.count), l2, 1e-10)[0]
        return fitted * self.scale_H * self.objective.spreads_A[:, None]
