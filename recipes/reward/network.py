"""What turns texts into a reward model's outputs, and what is stored beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from launcher.run_folder import SUMMARY
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.model.backbone import Backbone
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import RecipeRecord, SavedModel, model_folder
from recipes.common.rewards.readout import Readout, answer_header
from recipes.common.settings import Truncation
from recipes.reward.evaluation.length import LengthTrend

HEAD = "head.safetensors"
DOUBTS = "uncertainty/doubts.safetensors"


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
    pooled_layers: list[int] | None = None  # whose last state and mean over the answer the head reads
    length_trend: LengthTrend | None = None

    def readout(self, last_layer: int, rows: RowEncoder) -> Readout:
        return Readout(tuple(self.pooled_layers), answer_header(rows)) if self.pooled_layers else Readout((last_layer,))


def is_stock_model(name: str | Path) -> bool:
    """As opposed to a run, finished or not."""
    return model_folder(name) is None and not (Path(name) / SUMMARY).exists()


def saved_rows(saved: SavedModel[RewardRecord], spec: BackboneSpec, max_length: int | None = None) -> RowEncoder:
    max_length = spec.base.max_length(max_length, saved.details.max_length)
    return RowEncoder(saved.encoder(), max_length, spec.table_rows, saved.details.truncation)


@dataclass
class HeadOnBackbone:
    load: Callable[[], Backbone]  # called at first need, which a full cache spares
    spec: BackboneSpec
    weight_AH: Tensor
    readout: Readout

    @cached_property
    def backbone(self) -> Backbone:
        return self.load()

    def features(self, readout: Readout, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        with torch.autocast(self.backbone.device.type, enabled=False):
            return readout.features(self.backbone, texts, reads)

    def __call__(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        with torch.autocast(self.backbone.device.type, enabled=False):  # a caller's autocast must not round the head
            return self.features(self.readout, texts, reads).flatten(1).float() @ self.weight_AH.T
