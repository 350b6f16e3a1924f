"""What turns texts into a reward model's outputs, and what is stored beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.common.model.backbone import Backbone
from recipes.common.model.saved import RecipeRecord
from recipes.common.settings import Truncation

HEAD = "head.safetensors"
# From texts and their read positions to [reads, attributes].
type Network = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], Tensor]


@dataclass(frozen=True)
class RewardRecord(RecipeRecord):
    RECIPE = "reward"
    truncation: Truncation
    attributes: list[str]
    attribute_weights: list[float]
    attribute_spreads: list[float]
    steps: bool
    reward_mean: float
    reward_std: float


@dataclass(frozen=True)
class HeadOnBackbone:
    backbone: Backbone
    weight_AH: Tensor

    def __call__(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        with torch.autocast(self.backbone.device.type, enabled=False):  # a caller's autocast must not round the head
            return self.backbone(self.backbone.collate(texts, reads)).float() @ self.weight_AH.T
