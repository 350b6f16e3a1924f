"""The causal-LM recipe's task for the loop."""

import math

import numpy as np
from torch import Tensor

from launcher import console
from launcher.runtime.passes import PassRunner
from launcher.training.task import Sums, Task
from recipes.causal_lm.data.blocks import Blocks
from recipes.common.model.backbone import Backbone, Batch, DividedBatch
from recipes.common.model.likelihood import token_losses
from recipes.common.model.memory import Workload
from recipes.common.packing.tree_layout import to_device
from recipes.common.text.encoder import Encoder


def collate(backbone: Backbone, blocks: Blocks) -> tuple[Batch | DividedBatch, Tensor]:
    inputs, reads, targets = blocks.unpack()
    return backbone.collate(inputs, reads), to_device(targets, backbone.device)


def summed_loss(backbone: Backbone, batch: Batch | DividedBatch, targets_T: Tensor) -> Tensor:
    return token_losses(backbone, batch, targets_T, summed=True)


def block_costs(blocks: Blocks, pad_to: int | None) -> np.ndarray:
    return np.full(len(blocks), pad_to) if pad_to else blocks.lengths


def workload(blocks: Blocks, pad_to: int | None) -> Workload:
    """A chat's branches share their opening, which attention gathers for each."""
    keys = np.where(blocks.branches > 1, blocks.stop - blocks.start, blocks.lengths)
    return Workload(
        block_costs(blocks, pad_to),
        keys,
        lambda chosen: blocks[chosen].inputs(),
        lambda chosen: blocks[chosen].first_inputs(),
    )


def measure(backbone: Backbone, blocks: Blocks, encoder: Encoder, passes: PassRunner, prefix: str) -> dict[str, float]:
    if not len(blocks):
        return {}
    costs = block_costs(blocks, backbone.spec.pad_to)
    with console.Bar("Measuring", int(costs.sum())) as bar:
        parts = passes.map(
            lambda chosen: summed_loss(backbone, *collate(backbone, blocks[chosen])), np.arange(len(blocks)), costs, bar
        )
    nats, tokens = sum(float(loss) for _, loss in parts), int(blocks.targets.sum())
    return {
        f"{prefix}loss": nats / tokens,
        f"{prefix}perplexity": math.exp(min(nats / tokens, 700)),
        f"{prefix}bits_per_byte": nats / math.log(2) / max(blocks.target_bytes(encoder), 1),
    }


class CausalTask(Task):
    autocast, pretrained = False, True
    passes: PassRunner

    def __init__(
        self, backbone: Backbone, train: Blocks, validation: Blocks, encoder: Encoder, passes: PassRunner
    ) -> None:
        self.model = self.backbone = backbone
        self.blocks, self.validation, self.encoder, self.passes = train, validation, encoder, passes
        sizes = workload(train, backbone.spec.pad_to)
        self.costs, self.loads, self.counts = sizes.tokens, sizes.loads(backbone.fitter.footprint), train.targets
        self.related = sizes.related(backbone.fitter.footprint)

    def collate(self, indices: np.ndarray) -> tuple[Batch | DividedBatch, Tensor]:
        return collate(self.backbone, self.blocks[indices])

    def loss(self, batch: tuple[Batch | DividedBatch, Tensor]) -> Sums:
        return {"loss": (summed_loss(self.backbone, *batch), len(batch[1]))}

    def evaluate(self) -> dict[str, float]:
        return measure(self.backbone, self.validation, self.encoder, self.passes, "validation/")
