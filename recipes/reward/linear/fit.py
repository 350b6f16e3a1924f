"""The linear head, fitted to convergence, with its regularisation chosen by cross-validation.

Every loss here is convex in the head, and its curvature is bounded by a covariance of the features. With that bound
as its preconditioner, L-BFGS converges in a few passes over the features. All folds are fitted in the same passes, and
each strength of regularisation starts from the one before. The ranks' devices make the passes; the first rank's CPU
takes the steps, in fp64.

Shapes: M heads, A attributes, H width, R reads, E examples. A `shift` is a head minus the one that it is fitted
towards, for standardised features.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recipes.common.rewards.losses import Objective, Targets
from recipes.reward.linear.chunks import Chunks
from recipes.reward.linear.solver import minimize

FOLDS = 5
STRENGTHS = tuple(10 ** (exponent / 2) for exponent in range(3, -9, -1))
UNVALIDATED_STRENGTH = 0.1  # for data with a single prompt
MEAN_PENALTY = 1.0  # comparisons leave the rewards' level free; this holds it near zero, where floats are precise


@dataclass(frozen=True)
class PathPoint:
    l2: float
    loss: float  # on the held-out folds
    shifts_MAH: Tensor | None = field(default=None, repr=False)


def _within_examples(features_RH: Tensor, targets: Targets) -> Tensor:
    """Features as the loss sees them: for comparisons, relative to the example's mean."""
    sums_EH = features_RH.new_zeros(targets.count, features_RH.shape[1]).index_add_(
        0, targets.read_example, features_RH
    )
    ones_R = torch.ones_like(features_RH[:, 0])
    counts_E = ones_R.new_zeros(targets.count).index_add_(0, targets.read_example, ones_R)
    return features_RH - sums_EH.mul_((targets.relative / counts_E)[:, None])[targets.read_example]


class LinearFit:
    def __init__(self, chunks: Chunks, objective: Objective, towards_AH: Tensor | None = None) -> None:
        self.chunks, self.objective, self.device = chunks, objective, chunks.world.device
        self.weights_E = torch.from_numpy(chunks.examples.weights).float()
        self.total_weight = float(self.weights_E.double().sum())
        self.only_relative = bool(chunks.examples.relative.all())
        self.scale_H, self.mean_H = self._standardise()
        self.units_AH = objective.spreads_A.cpu()[:, None] * self.scale_H
        self.towards_AH = torch.zeros_like(self.units_AH) if towards_AH is None else towards_AH.cpu().double()
        self._factor: tuple[float, Tensor] | None = None

    def _standardise(self) -> tuple[Tensor, Tensor]:
        """One over each feature's spread, and its mean. It is not centred: the mean stands in for the head's bias."""
        examples, sums = self.chunks.examples, torch.zeros(4, self.chunks.width, dtype=torch.float64)
        origin_H = self.chunks.features[examples[:1].read_rows[:1]][0].double() * (not examples.relative.any())
        for chunk, x_RH in self.chunks:
            weights_R = chunk.targets.weights[chunk.targets.read_example]
            seen_RH = _within_examples(x_RH, chunk.targets).sub_(origin_H.to(x_RH))  # fp32 would lose a small spread
            parts = weights_R @ x_RH, weights_R @ x_RH.abs(), weights_R @ seen_RH, weights_R @ seen_RH.square_()
            sums += torch.stack(parts).cpu()
        mean, size, seen, square = self.chunks.total(sums) / float(examples.weights @ examples.read_counts)
        spread = square.sqrt() * 2 if self.only_relative else (square - seen.square()).clamp(min=0).sqrt()
        floor = max(0.01 * float(spread.median()), 1e-3 * float(size.mean()), 1e-12)
        return 1 / spread.clamp(min=floor), mean

    @cached_property
    def _level_H(self) -> Tensor:
        return self.mean_H * self.scale_H * self.only_relative

    def _curvature_bound(self) -> Tensor:
        """The features' large mean is kept apart from the sums, which fp32 would otherwise round to nonsense."""
        objective, width = self.objective, self.chunks.width
        gain = float((objective.weights_A * objective.spreads_A).square().sum())
        scale_H, mean_H = self.scale_H.float().to(self.device), self.mean_H.float().to(self.device)
        sums = torch.zeros(width + 1, width + 1, device=self.device)

        def add(rows_NH: Tensor, absolute_N: Tensor, bounds_N: Tensor) -> None:
            rows_NH.addr_(absolute_N, mean_H, alpha=-1).mul_(scale_H)
            rows = torch.cat([rows_NH, absolute_N[:, None]], 1).mul_((bounds_N / self.total_weight).sqrt()[:, None])
            sums.addmm_(rows.T, rows)

        for chunk, x_RH in self.chunks:
            targets, weights_E = chunk.targets, chunk.targets.weights
            relative_R = targets.relative[targets.read_example].float()
            bound_R = 0.5 * gain * relative_R
            bound_R[targets.thumbs.read] = 0.25 * gain * targets.thumbs.weight
            if len(targets.ratings.read):
                bound_R[targets.ratings.read] = 2 / (~targets.ratings.value.isnan()).sum(-1)
            add(_within_examples(x_RH, targets), 1 - relative_R, bound_R * weights_E[targets.read_example])
            if centering := objective.settings.centering:
                bound_E = 8 * centering * gain * targets.relative * weights_E
                add(targets.example_means(x_RH.T).T.contiguous(), torch.ones_like(bound_E), bound_E)
        whole, mean = self.chunks.world.sum_(sums).cpu(), self.mean_H * self.scale_H
        if self.chunks.world.rank:
            return torch.empty(0)
        matrix, cross = whole[:-1, :-1].double(), whole[:-1, -1].double()
        matrix.diagonal().add_(1e-6 * matrix.trace())  # covers the rounding
        matrix.addr_(cross, mean).addr_(mean, cross).addr_(mean, mean, alpha=float(whole[-1, -1]))
        return matrix.addr_(self._level_H, self._level_H, alpha=2 * MEAN_PENALTY)

    @cached_property
    def _bound_HH(self) -> Tensor:
        return self._curvature_bound()

    def _cholesky(self, l2: float) -> Tensor:
        if not self._factor or self._factor[0] != l2:
            self._factor, matrix = None, self._bound_HH.clone()
            matrix.diagonal().add_(l2 + 1e-12 * matrix.trace())
            self._factor = l2, torch.linalg.cholesky(matrix)
        return self._factor[1]

    def heads(self, shifts_MAH: Tensor) -> Tensor:
        """For unscaled features."""
        return (self.towards_AH + shifts_MAH * self.units_AH).float()

    def _outputs(self, heads_MAH: Tensor, x_RH: Tensor) -> Tensor:
        return (heads_MAH.flatten(0, 1) @ x_RH.T).unflatten(0, heads_MAH.shape[:2]).transpose(1, 2)

    def _evaluate(self, shifts_MAH: Tensor, weights_ME: Tensor, l2: float) -> tuple[Tensor, Tensor]:
        heads_MAH = self.heads(shifts_MAH).to(self.device)
        sums = torch.zeros(len(heads_MAH), 1 + heads_MAH[0].numel(), dtype=torch.float64, device=self.device)
        for chunk, x_RH in self.chunks:
            outputs_MRA = self._outputs(heads_MAH, x_RH).requires_grad_()
            with torch.enable_grad():
                losses_ME = self.objective.losses(outputs_MRA, chunk.targets) * weights_ME[:, chunk.members].to(x_RH)
                (slopes_MRA,) = torch.autograd.grad(losses_ME.sum(), outputs_MRA)
            sums[:, 0] += losses_ME.detach().sum(1, dtype=torch.float64)
            sums[:, 1:] += (slopes_MRA.transpose(1, 2).flatten(0, 1) @ x_RH).view(len(sums), -1)
        sums = self.chunks.total(sums) / self.total_weight
        levels_MA1 = (shifts_MAH @ self._level_H)[..., None]
        penalty_M = l2 / 2 * shifts_MAH.square().sum((1, 2)) + MEAN_PENALTY * levels_MA1.square().sum((1, 2))
        gradient_MAH = sums[:, 1:].view_as(shifts_MAH) * self.units_AH + l2 * shifts_MAH
        return (sums[:, 0] + penalty_M)[:, None, None], gradient_MAH + 2 * MEAN_PENALTY * levels_MA1 * self._level_H

    def solve(self, included_ME: Tensor, l2: float, start_MAH: Tensor | None = None, tolerance: float = 1e-7) -> Tensor:
        """Shifts for M heads, each fitted to its own examples. The first rank leads, so that all stop together."""
        world, weights_ME, _ = self.chunks.world, included_ME * self.weights_E, self._bound_HH
        if world.rank:
            while (asked := world.from_main(lambda: None)) is not None:
                self._evaluate(asked, weights_ME, l2)
            return world.from_main(lambda: torch.empty(0))
        factor = self._cholesky(l2)

        def precondition(vectors_MAH: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, vectors_MAH.flatten(0, 1).T, upper=False)
            return torch.linalg.solve_triangular(factor.T, half, upper=True).T.reshape(vectors_MAH.shape)

        def evaluate(shifts_MAH: Tensor) -> tuple[Tensor, Tensor]:
            return self._evaluate(world.from_main(lambda: shifts_MAH), weights_ME, l2)

        if start_MAH is None:
            start_MAH = self.units_AH.new_zeros(len(included_ME), *self.units_AH.shape)
        shifts_MAH = minimize(evaluate, precondition, start_MAH, tolerance)
        world.from_main(lambda: None)
        return world.from_main(lambda: shifts_MAH)

    def held_out(self, shifts_MAH: Tensor, folds_E: np.ndarray) -> Tensor:
        """[reads, attributes], each from the head that did not see its fold. Zeros for fold -1, which all saw."""
        heads_MAH = self.heads(shifts_MAH).to(self.device)
        folds_R = torch.from_numpy(np.repeat(folds_E, self.chunks.examples.read_counts))
        outputs_RA = torch.zeros(len(folds_R), heads_MAH.shape[1])
        for chunk, x_RH in self.chunks:
            own = self._outputs(heads_MAH, x_RH).cpu()
            outputs_RA[chunk.reads] = own[folds_R[chunk.reads], torch.arange(len(chunk.reads))]
        return self.chunks.total(outputs_RA) * (folds_R >= 0)[:, None]

    def path(self, folds_E: np.ndarray, l2: float | None = None) -> list[PathPoint]:
        """Held-out loss from strong regularisation to weak, until it has clearly turned upward."""
        held_ME = torch.from_numpy(np.arange(folds_E.max() + 1)[:, None] == folds_E)
        scored_ME = held_ME * self.weights_E
        if not scored_ME.any() or held_ME.all():
            unchecked = STRENGTHS[0] if self.towards_AH.any() else UNVALIDATED_STRENGTH
            return [PathPoint(l2 or unchecked, float("nan"))]
        shifts_MAH, points = None, []
        for strength in (l2,) if l2 else STRENGTHS:
            shifts_MAH = self.solve(~held_ME, strength, shifts_MAH)
            points.append(PathPoint(strength, self._mean_loss(shifts_MAH, scored_ME), shifts_MAH))
            if len(points) > 2 and points[-1].loss > points[-2].loss > points[-3].loss:
                break
        return points

    def _mean_loss(self, shifts_MAH: Tensor, weights_ME: Tensor) -> float:
        heads_MAH, total = self.heads(shifts_MAH).to(self.device), torch.zeros(1, dtype=torch.float64)
        for chunk, x_RH in self.chunks:
            losses_ME = self.objective.losses(self._outputs(heads_MAH, x_RH), chunk.targets).cpu()
            total += (losses_ME * weights_ME[:, chunk.members]).sum(dtype=torch.float64)
        return float(self.chunks.total(total) / weights_ME.double().sum())

    def head(self, l2: float) -> Tensor:
        """[attributes, width], from all the examples."""
        return self.heads(self.solve(torch.ones(1, len(self.weights_E)), l2, tolerance=1e-11))[0]

    def doubts(self, l2: float, count: int) -> Tensor:
        """[count, width]: ways in which the reward could differ and suit the labels about as well.

        They are drawn from a normal posterior, with the curvature at its bound. The length of `doubts @ x` is the
        standard deviation of the reward of x.
        """

        def draw() -> Tensor:
            noise = torch.randn(self.chunks.width, count, generator=torch.Generator().manual_seed(0)).double()
            drawn = torch.linalg.solve_triangular(self._cholesky(l2).T, noise, upper=True).T
            unit = float((self.objective.weights_A * self.objective.spreads_A).norm())
            return (drawn * self.scale_H * unit / (count * self.total_weight) ** 0.5).float().contiguous()

        return self.chunks.world.from_main(draw)
