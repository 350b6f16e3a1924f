"""A decoder that takes texts and gives hidden states at known positions, packed or padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from launcher.errors import UserError
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from launcher.training.sharding import shard
from recipes.common.fused.install import install
from recipes.common.fused.reading import KEYWORD, Reading
from recipes.common.model import memory
from recipes.common.model.loading import BackboneSpec, copy_weights, load_model
from recipes.common.packing import attention
from recipes.common.packing.cpu_attention import cpu_kernel
from recipes.common.packing.tree_layout import TreeLayout, to_device
from recipes.common.packing.trees import pack, pad
from recipes.common.settings import TextRunSettings

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm")
LEAST_LANE_WIDTH = 256


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # for the model's forward
    reads: Tensor  # indices into the flattened tokens
    rows: Tensor | None  # the distinct ones, when they are few


class Backbone(nn.Module):
    """Dropout is always off, so a result depends neither on the number of ranks nor on how texts are batched."""

    def __init__(self, spec: BackboneSpec, device: torch.device, model: Any = None) -> None:
        super().__init__()
        self.spec, self.device, self.packed = spec, device, spec.packed
        self.model: Any = model or load_model(spec, device)
        options = {"plain": spec.plain, "known": spec.base.packs, "packed": spec.packed}
        self.projections = install(self.model, list(self.layers), spec.dtype, **options)
        self.kernel = attention.gpu_kernel(spec.attention) if device.type == "cuda" else cpu_kernel

    @property
    def decoder(self) -> Any:
        return self.model.base_model

    @property
    def layers(self) -> nn.ModuleList:
        stacks = [module for module in self.decoder.modules() if isinstance(module, nn.ModuleList)]
        return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))

    def pass_runner(self, world: World | None, budget: int | None = None, *, chosen: bool = False) -> PassRunner:
        """A budget that the user has `chosen` means one pass at a time. So does a process that is the user's own."""
        # In a narrow model Python is the limit, and full tuning would keep its large gradients twice.
        suits_lanes = self.packed and self.spec.base.width >= LEAST_LANE_WIDTH and self.spec.tuning != "full"
        return PassRunner(self.device, world, budget, two_lanes=bool(world) and suits_lanes and not chosen)

    def train(self, mode: bool = True) -> Self:
        return self

    def collate(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Batch:
        """`reads` holds, for each text, the positions whose hidden states are wanted."""
        inputs: dict[str, Any]
        if self.packed:
            tree = pack(texts)
            arrays, paths = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}, tree.paths
            inputs = {"token_tree": TreeLayout(tree, self.device), "tree_kernel": self.kernel}
        else:
            tokens, mask, paths = pad(texts, self.spec.pad_to or max(map(len, texts)))
            arrays, inputs = {"input_ids": tokens, "attention_mask": mask}, {}
        inputs |= {name: to_device(array.astype(np.int64), self.device) for name, array in arrays.items()}
        index = np.concatenate([path[positions] for path, positions in zip(paths, reads, strict=True)])
        few = len(index) < arrays["input_ids"].size * 0.8
        return Batch(inputs, to_device(index, self.device), to_device(np.unique(index), self.device) if few else None)

    def forward(self, batch: Batch, layers: Sequence[int] = (), *, logits: bool = False) -> Tensor:
        """[reads, width]; or, given layer numbers, [reads, layers, width] as models cut at those layers would give."""
        earlier = [layer for layer in layers if layer < len(self.layers)] if self.spec.base.can_be_cut else []
        reading = Reading(batch.reads, batch.rows, earlier)
        inputs = batch.inputs | ({KEYWORD: reading} if self.spec.base.packs else {})
        mixed = self.spec.weight_dtype != self.spec.dtype
        with torch.autocast(self.device.type, self.spec.dtype if mixed else None, enabled=mixed):
            output = (self.model if logits else self.decoder)(**inputs, use_cache=False)[0]
        final, states = output.flatten(0, -2)[batch.reads], reading.states
        if not layers:
            return final
        return torch.stack([self._final_norm(states[layer]) if layer in states else final for layer in layers], 1)

    def _final_norm(self, states: Tensor) -> Tensor:
        owner = getattr(self.decoder, "decoder", self.decoder)
        return next(getattr(owner, name) for name in FINAL_NORMS if hasattr(owner, name))(states)

    @torch.no_grad()
    def merge_adapter(self) -> None:
        for projection in self.projections.values():
            projection.merge()

    def for_generation(self) -> Any:
        """A padded model, for `generate`. Token by token, expanding weights and adding adapters would dominate."""
        if self.device.type == "cpu" or self.spec.quantization == "none":  # on a GPU, memory was the reason to quantise
            self.merge_adapter()
        return self.model

    def merged_state(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """A stock model's state dict, on the CPU: dequantised, with the adapter merged."""
        state = {}
        for name, module in self.model.named_modules():
            if projection := self.projections.get(module):  # type: ignore[call-overload]
                weight = projection.merged_weight()
                stock_is_transposed = projection.transposed or self.model.config.model_type == "gpt2"
                state[f"{name}.weight"] = (weight.T if stock_is_transposed else weight).to("cpu", dtype).contiguous()
                if projection.base.bias is not None:
                    state[f"{name}.bias"] = projection.base.bias.detach().to("cpu", dtype)
        owners = tuple(name.removesuffix("weight") for name in state if name.endswith(".weight"))
        for name, value in self.model.state_dict().items():
            if not name.startswith(owners):
                state[name] = value.to("cpu", dtype if value.is_floating_point() else None)
        return state


def training_backbone(
    spec: BackboneSpec,
    settings: TextRunSettings,
    world: World,
    start: dict[str, Tensor] | None = None,
    most: int | None = None,
) -> tuple[Backbone, PassRunner]:
    """A backbone on this rank, checkpointed and sharded as the settings say.

    `start` overrides weights, and `most` limits the tokens of a pass.
    """
    if spec.attention == "varlen" and (world.device.type != "cuda" or spec.precision == "fp32"):
        raise UserError("--model.attention varlen needs a GPU and bf16 or fp16. Use --model.attention sdpa.")
    budget = min(world.gather([memory.token_budget(spec, world.plan, settings.train, most)]))
    torch.manual_seed(settings.seed)
    # Under sharding only the first rank reads the weights, into main memory.
    source = (torch.device("cpu") if world.is_main else None) if world.plan.shard else world.device
    model = load_model(spec, source)
    if start and source:
        copy_weights(model, start)
    backbone = Backbone(spec, world.device, model)
    for layer in backbone.layers:
        layer.recomputes = settings.train.gradient_checkpointing  # type: ignore[assignment]
    if world.plan.shard:
        shard(backbone, list(backbone.layers), world)
    return backbone, backbone.pass_runner(world, budget, chosen=bool(settings.train.micro_batch_tokens))
