"""Choosing a layer and fitting a head on frozen features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from launcher import console
from launcher.runtime.cuda import release_memory
from launcher.training.run import Run
from recipes.common.model.backbone import training_backbone
from recipes.common.model.loading import BackboneSpec
from recipes.reward.data.load import Data
from recipes.reward.data.split import folds
from recipes.reward.linear.features import FeatureCache
from recipes.reward.linear.fit import FOLDS, LinearFit, PathPoint, feature_scale
from recipes.reward.losses import Objective, Targets
from recipes.reward.settings import RewardSettings


@dataclass(frozen=True)
class LinearHead:
    layer: int
    scale_H: Tensor
    weight_AH: Tensor | None = None  # these three only if it was fitted
    chosen: PathPoint | None = None
    path: Sequence[tuple[int, PathPoint]] = ()


def cached_features(
    data: Data, spec: BackboneSpec, layers: Sequence[int], settings: RewardSettings, run: Run
) -> dict[str, FeatureCache]:
    """A filled cache for each of the run's files. The backbone is loaded only if one lacks something."""
    world, frozen = run.world, replace(spec, tuning="frozen", layers=max(layers))
    backbone = cache(partial(training_backbone, frozen, settings, world))
    caches = {split: FeatureCache(whole, frozen, settings.cache_dir, world) for split, whole in data.files.items()}
    for features in caches.values():
        features.fill(layers, backbone)
    if backbone.cache_info().currsize:
        backbone.cache_clear()
        release_memory()
    if seconds := sum(features.seconds for features in caches.values()):
        tokens = sum(features.tokens for features in caches.values())
        run.side_metrics |= {"speed/feature_tokens_per_second": tokens / seconds, "speed/feature_seconds": seconds}
    return caches


@torch.no_grad()
def choose_head(
    features: FeatureCache, data: Data, layers: Sequence[int], objective: Objective, settings: RewardSettings, fit: bool
) -> LinearHead:
    """The best layer and regularisation by cross-validation within the training rows."""
    device = objective.weights_A.device
    targets, rows = Targets.of(data.train, device), data.train.read_rows
    if not fit and len(layers) == 1:
        return LinearHead(layers[0], feature_scale(features.read(layers[0])[rows].to(device), targets).cpu())
    fold_of_example = folds(data.train, FOLDS, settings.data.split_seed)
    path, best = [], None
    for layer in reversed(layers):
        problem = LinearFit(features.read(layer)[rows].to(device), targets, objective)
        for point in problem.path(fold_of_example, settings.train.l2):
            path.append((layer, point))
            if best is None or point.loss < best[1].loss:
                best = layer, point, problem
    assert best
    layer, point, problem = best
    console.say(
        f"Cross-validation on the training rows chose layer {layer} and L2 {point.l2:.3g} (loss {point.loss:.4f})."
    )
    return LinearHead(layer, problem.scale_H.cpu(), problem.head(point.l2).cpu() if fit else None, point, path)
