"""Models that no single card holds: sharded for training, or with layers parked elsewhere for use.

Both begin with the weights mapped from their files, which takes no main memory, and move one layer at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
lazy from bitsandbytes import functional as bnb

from launcher import console
from launcher.runtime.world import World
from launcher.training.sharding import shard
from recipes.common.fused.projection import Projection
from recipes.common.model import memory
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec

CPU = torch.device("cpu")
TOKENS_TO_KEEP_ROOM_FOR = 8192


def _quantize(spec: BackboneSpec, device: torch.device, layer: nn.Module) -> None:
    """As transformers does it while loading, but with the scales on the module, where moving the weight leaves them."""
    modules: list[Any] = [
        module for module in layer.modules() if Projection.covers(module) and not hasattr(module, "base_layer")
    ]
    for module in modules if spec.quantization != "none" else ():
        weight = Projection(module, spec.dtype).weight().to(device, spec.dtype).contiguous()
        if spec.quantization == "8bit":
            packed, module.SCB, _ = bnb.int8_vectorwise_quant(weight.half())
        else:
            packed, module.quant_state = bnb.quantize_4bit(weight, quant_type="nf4")
        module.weight = nn.Parameter(packed, requires_grad=False)


def maps_its_files(spec: BackboneSpec) -> bool:
    """transformers joins experts' matrices in main memory, so for them only the first rank reads."""
    return not spec.base.experts_per_token or spec.quantization != "none"


def shard_layers(root: Any, spec: BackboneSpec, world: World) -> None:
    """`root` is a Backbone."""
    full, units = spec.tuning == "full", list(root.layers)
    if spec.quantization != "none":  # experts are not quantised, and a group of sharded weights has one dtype
        units = [module for name, module in root.named_modules() if name.endswith(".experts")] + units
    table, head = root.model.get_input_embeddings(), root.model.get_output_embeddings()
    if full and (head is None or head.weight is not table.weight):
        units.append(table)  # so that the two tables' gradients are not reduced in one huge buffer
    prepare = partial(_quantize, spec, world.device)
    shard(
        root,
        units,
        world,
        on_every_rank=maps_its_files(spec),
        frozen_dtype=spec.dtype,
        prepare=prepare,
        whole_model=full,
    )


def needs_parking(footprint: Footprint) -> bool:
    return not memory.fits(footprint, memory.LEAST_TOKENS)


def park_layers(model: nn.Module, layers: Sequence[nn.Module], footprint: Footprint, device: torch.device) -> None:
    """Layers fill this card, then the command's other cards, then main memory. All are computed on this card."""
    spec, plan, size = footprint.spec, footprint.plan, footprint.layer_weights
    lacking = footprint.activations(TOKENS_TO_KEEP_ROOM_FOR, TOKENS_TO_KEEP_ROOM_FOR) + size - memory.room(footprint)
    homes = [device] * max(len(layers) - int(memory.SLACK * lacking // size) - 1, 0)
    for number, gpu in list(enumerate(plan.gpus))[plan.processes :]:
        homes += [torch.device("cuda", number)] * int(max(gpu.free - memory.CONTEXT_BYTES, 0) / size / memory.SLACK)
    homes = (homes + [CPU] * len(layers))[: len(layers)]
    console.say(
        f"Only {homes.count(device)} of {len(layers)} layers fit the card. The others are fetched for each pass."
    )

    def move(weights: Any, home: torch.device) -> None:
        for weight in weights:
            is_frozen_float = weight.is_floating_point() and not weight.requires_grad
            weight.data = weight.data.to(home, spec.dtype if is_frozen_float else None)

    for layer, home in zip(layers, homes, strict=True):
        _quantize(spec, device, layer)
        move(layer.parameters(), home)
        vars(layer)["parked"] = home != device
    move(set(model.parameters()) - {weight for layer in layers for weight in layer.parameters()}, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
