"""Choosing a layer and fitting a head on frozen features, all by cross-validation within the training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from launcher import console
from launcher.runtime.world import World
from launcher.storage import digest
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.feedback.split import folds, shuffled_places
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.readout import Channel, Readout
from recipes.reward.linear.chunks import Chunks, FeatureSource
from recipes.reward.linear.fit import FOLDS, LinearFit, PathPoint

DOUBTS = 256
CURVE_SHARES = (0.125, 0.25, 0.5)
LEAST_ROWS_FOR_CURVE = 80


@dataclass(frozen=True)
class LinearHead:
    readout: Readout
    scale_H: Tensor
    weight_AH: Tensor | None = None  # this and the rest only if it was fitted
    l2: float | None = None
    doubts_KH: Tensor | None = None
    # Outputs for the training reads from heads that did not see them, by the mean number of rows that those heads saw.
    held_out: dict[int, Tensor] = field(default_factory=dict)
    path: Sequence[tuple[int, PathPoint]] = ()


@dataclass(frozen=True)
class HeadChoice:
    features: Callable[[Sequence[Channel]], FeatureSource]
    examples: Examples
    objective: Objective
    world: World
    seed: int = 0
    l2: float | None = None
    towards_AH: Tensor | None = None  # an earlier head, for the whole readout
    seen_E: np.ndarray | None = None  # the examples that it was trained on, which cannot judge it
    fold_count: int = FOLDS

    @torch.no_grad()
    def choose(self, readout: Readout, *, fit: bool = True, curve: bool = False) -> LinearHead:
        """The best of the readout's layers; with a mean over the answer, all of their heads averaged."""
        pooled = readout.mean_after is not None
        if not fit and (pooled or len(readout.layers) == 1):
            scales = [self._problem(readout, layer).scale_H.float() for layer in readout.layers]
            return LinearHead(readout, torch.cat(scales))
        folds_E, path, best = self.folds(), [], None
        heads: list[LinearHead] = []
        for layer in reversed(readout.layers):
            problem = self._problem(readout, layer)
            points = problem.path(folds_E, self.l2)
            path += [(layer, PathPoint(point.l2, point.loss)) for point in points]
            point = min(points, key=lambda point: point.loss)
            if pooled:
                heads.insert(0, self._finish(problem, point, replace(readout, layers=(layer,)), folds_E, curve))
            elif best is None or point.loss < best[1].loss:
                best = problem, point, Readout((layer,))
            problem.chunks.kept.clear()
        if pooled:
            console.say(f"Averaged the heads of layers {', '.join(map(str, readout.layers))}.")
            return replace(_averaged(heads, readout), path=path)
        assert best
        problem, point, readout = best
        if len(path) > 1:
            chosen = f"layer {readout.layers[0]} and L2 {point.l2:.3g} (loss {point.loss:.4f})"
            console.say(f"Cross-validation on the training rows chose {chosen}.")
        head = self._finish(*best, folds_E, curve) if fit else LinearHead(readout, problem.scale_H.float())
        return replace(head, path=path)

    def fingerprint(self) -> str:
        """Of all that the choice depends on, but for the features."""
        examples, towards_AH = self.examples, None if self.towards_AH is None else self.towards_AH.cpu().numpy()
        arrays = examples.members, examples.weights, towards_AH, self.seen_E
        hashes = [array is None or xxh3_128_hexdigest(array.tobytes()) for array in arrays]
        loss = self.objective.settings.model_dump(mode="json")
        return digest(examples.arrays.key, hashes, loss, self.seed, self.l2, self.fold_count)

    def folds(self) -> np.ndarray:
        """-1 for the examples that are never held out."""
        found = np.full(len(self.examples), -1)
        unseen = np.arange(len(found)) if self.seen_E is None else np.flatnonzero(~self.seen_E)
        if len(unseen):
            found[unseen] = folds(self.examples[unseen], self.fold_count, self.seed)
        return found

    def _problem(self, readout: Readout, layer: int) -> LinearFit:
        chunks = Chunks(self.features(replace(readout, layers=(layer,)).channels), self.examples, self.world)
        if self.towards_AH is None:
            return LinearFit(chunks, self.objective)
        count = len(readout.layers)
        return LinearFit(chunks, self.objective, self.towards_AH.chunk(count, 1)[readout.layers.index(layer)] * count)

    def _finish(
        self, problem: LinearFit, point: PathPoint, readout: Readout, folds_E: np.ndarray, curve: bool
    ) -> LinearHead:
        weight_AH, held_out = problem.head(point.l2), {}
        if point.shifts_MAH is not None:
            seen_ME = np.arange(len(point.shifts_MAH))[:, None] != folds_E
            curve = curve and int((folds_E >= 0).sum()) >= LEAST_ROWS_FOR_CURVE
            places_E = shuffled_places(self.examples, self.seed + 2) * (folds_E >= 0) if curve else np.zeros(0)
            for share in CURVE_SHARES if curve else ():
                included_ME = seen_ME & (places_E < share)
                shifts_MAH = problem.solve(torch.from_numpy(included_ME), point.l2, tolerance=1e-6)
                held_out[round(included_ME.sum(1).mean())] = problem.held_out(shifts_MAH, folds_E)
            held_out[round(seen_ME.sum(1).mean())] = problem.held_out(point.shifts_MAH, folds_E)
        doubts_KH = problem.doubts(point.l2, DOUBTS)
        if point.loss > 0 and (self.examples.column("kind") == Kind.RATING).all():
            doubts_KH *= (2 * point.loss) ** 0.5  # the squared error takes ratings to be noisier than they may be
        return LinearHead(readout, problem.scale_H.float(), weight_AH, point.l2, doubts_KH, held_out)


def _averaged(heads: list[LinearHead], readout: Readout) -> LinearHead:
    def joined(name: str) -> Tensor:
        return torch.cat([getattr(head, name) for head in heads], -1)

    held_out = {rows: torch.stack([head.held_out[rows] for head in heads]).mean(0) for rows in heads[0].held_out}
    l2 = float(np.median([head.l2 or 0 for head in heads]))
    count = len(heads)
    return LinearHead(
        readout, joined("scale_H"), joined("weight_AH") / count, l2, joined("doubts_KH") / count, held_out
    )
