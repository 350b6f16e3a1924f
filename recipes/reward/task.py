"""The reward recipe's task for the loop: a head on cached features, or on a live backbone."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from launcher import console
from launcher.runtime.world import World
from launcher.training.task import Sums, Task
from recipes.common.model.backbone import Backbone, Batch
from recipes.reward.data.examples import Examples
from recipes.reward.data.load import Data
from recipes.reward.evaluation.metrics import Judgement
from recipes.reward.losses import Objective, Targets, credits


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


def outputs_in_order(
    examples: Examples, compute: Callable[[Examples], Tensor], packed: bool, world: World, title: str
) -> Tensor:
    """[reads, attributes] on the CPU, for examples in their stored order, with the work divided between ranks."""
    everything, costs = np.arange(len(examples)), examples.column("cost")
    grouping = partial(examples.related, everything) if packed else None
    with console.Bar(title, int(costs.sum())) as bar:
        parts = world.map(lambda indices: compute(examples[indices]), everything, costs, bar, grouping)
    rows = examples[np.concatenate([indices for indices, _ in parts])].read_rows
    return torch.cat([outputs for _, outputs in parts])[np.argsort(rows)]


class RewardTask(Task):
    metrics = ("loss", "accuracy")
    autocast = False

    def __init__(
        self, data: Data, head: Head, objective: Objective, world: World, source: Backbone | dict[str, Tensor]
    ) -> None:
        """`source` is a backbone that trains, or each set of arrays' cached features by its key."""
        self.data, self.head, self.objective, self.world, self.source = data, head, objective, world, source
        self.model = nn.ModuleDict({"head": head})
        if isinstance(source, Backbone):
            self.model["backbone"] = source
            # Padded to a fixed length, a text costs that length.
            self.costs = data.train.column("text_count") * source.pad_to if source.pad_to else data.train.column("cost")
        else:
            self.costs, self.unit = np.ones(len(data.train), np.int64), "rows"
        self.latest: Judgement | None = None

    def _inputs(self, examples: Examples) -> Batch | Tensor:
        if isinstance(self.source, Backbone):
            return self.source.collate(examples.texts(), examples.reads())
        return self.source[examples.arrays.key][examples.read_rows].to(self.world.device)

    def _forward(self, inputs: Batch | Tensor) -> Tensor:
        return self.head(self.source(inputs) if isinstance(self.source, Backbone) else inputs)

    def _outputs(self, examples: Examples) -> Tensor:
        return self._forward(self._inputs(examples))

    def collate(self, indices: np.ndarray) -> tuple[Batch | Tensor, Targets, int]:
        examples = self.data.train[indices]
        return self._inputs(examples), Targets.of(examples, self.world.device), len(examples)

    def loss(self, batch: tuple[Batch | Tensor, Targets, int]) -> Sums:
        inputs, targets, count = batch
        outputs = self._forward(inputs)
        right, judged = credits(self.objective.rewards(outputs.detach()), targets)
        return {
            "loss": (self.objective.losses(outputs, targets).sum(), count),
            "accuracy": (right.sum(), judged.sum()),
        }

    @torch.no_grad()
    def judge(self, examples: Examples, title: str) -> Judgement:
        if isinstance(self.source, Backbone):
            outputs = outputs_in_order(examples, self._outputs, self.source.packed, self.world, title)
            return Judgement(examples, outputs, self.objective)
        return Judgement(examples, self._outputs(examples).cpu(), self.objective)

    def evaluate(self) -> dict[str, float]:
        if not len(self.data.validation):
            return {}
        self.latest = self.judge(self.data.validation, "Validating")
        return self.latest.metrics("validation/")
