"""The reward recipe's tasks for the loop: a head on cached features, or on a live backbone."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from launcher.runtime.passes import PassRunner
from launcher.training.task import Sums, Task
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.load import Data
from recipes.common.model.backbone import Backbone, Batch, DividedBatch
from recipes.common.rewards.features import Features
from recipes.common.rewards.losses import Objective, Targets, credits
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.passes import outputs_in_order, workload
from recipes.reward.linear.chunks import HOST_BYTES


class Head(nn.Module):
    """Linear, in fp32, with no bias. It trains in units of `scale`, so one learning rate suits any model."""

    scale: Tensor

    def __init__(self, weight_AH: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.weight = nn.Parameter(weight_AH / scale)

    def matrix(self) -> Tensor:
        return self.weight * self.scale

    def forward(self, features_RH: Tensor) -> Tensor:
        return features_RH.float() @ self.matrix().T


class RewardTask[Inputs](Task):
    """A head on hidden states, wherever those come from."""

    metrics = ("loss", "accuracy")
    autocast, pretrained = False, True

    def __init__(self, data: Data, head: Head, objective: Objective) -> None:
        self.data, self.head, self.objective, self.device = data, head, objective, head.weight.device
        self.model: nn.ModuleDict = nn.ModuleDict({"head": head})
        self.counts = data.train.weights
        self.latest: Judgement | None = None

    @abstractmethod
    def inputs(self, examples: Examples) -> Inputs: ...

    @abstractmethod
    def outputs(self, inputs: Inputs) -> Tensor: ...

    @abstractmethod
    def judge(self, examples: Examples, title: str) -> Judgement: ...

    def collate(self, indices: np.ndarray) -> tuple[Inputs, Targets]:
        examples = self.data.train[indices]
        return self.inputs(examples), Targets.of(examples, self.device)

    def loss(self, batch: tuple[Inputs, Targets]) -> Sums:
        outputs, targets = self.outputs(batch[0]), batch[1]
        right, judged = credits(self.objective.rewards(outputs.detach()), targets)
        losses, weights = self.objective.losses(outputs, targets), targets.weights
        return {
            "loss": ((losses * weights).sum(), weights.sum()),
            "accuracy": ((right * weights).sum(), (judged * weights).sum()),
        }

    def evaluate(self) -> dict[str, float]:
        if not len(self.data.validation):
            return {}
        self.latest = self.judge(self.data.validation, "Validating")
        return self.latest.metrics("validation/")


class FeatureTask(RewardTask[Tensor]):
    unit = "rows"

    def __init__(self, data: Data, head: Head, objective: Objective, features: dict[str, Features]) -> None:
        """`features` holds each set of arrays' cached hidden states, by its key."""
        super().__init__(data, head, objective)
        self.features, self.costs = features, np.ones(len(data.train), np.int64)

    @cached_property
    def _training_features(self) -> Features | Tensor:
        """In memory, unless they are many."""
        arrays = self.data.train.arrays
        features, reads = self.features[arrays.key], np.arange(len(arrays["reads"]))
        return features[reads] if features[reads[:1]].nbytes * len(reads) <= HOST_BYTES // 4 else features

    def inputs(self, examples: Examples) -> Tensor:
        return self._training_features[examples.read_rows].to(self.device)

    def outputs(self, inputs: Tensor) -> Tensor:
        return self.head(inputs)

    @torch.no_grad()
    def judge(self, examples: Examples, title: str) -> Judgement:
        outputs = self.features[examples.arrays.key].times(examples.read_rows, self.head.matrix())
        return Judgement(examples, outputs, self.objective)


class BackboneTask(RewardTask[Batch | DividedBatch]):
    passes: PassRunner

    def __init__(self, data: Data, head: Head, objective: Objective, backbone: Backbone, passes: PassRunner) -> None:
        super().__init__(data, head, objective)
        self.model["backbone"] = self.backbone = backbone
        pad_to, self.passes = backbone.spec.pad_to, passes
        examples = workload(data.train, pad_to)
        self.costs, self.loads = examples.tokens, examples.loads(backbone.fitter.footprint)
        self.related = examples.related(backbone.fitter.footprint)

    def inputs(self, examples: Examples) -> Batch | DividedBatch:
        return self.backbone.collate(examples.texts(), examples.reads())

    def outputs(self, inputs: Batch | DividedBatch) -> Tensor:
        return self.head(self.backbone(inputs))

    def judge(self, examples: Examples, title: str) -> Judgement:
        outputs = outputs_in_order(
            examples, lambda part: self.outputs(self.inputs(part)), self.backbone.packed, self.passes, title
        )
        return Judgement(examples, outputs, self.objective)
