"""A decoder that takes texts and gives hidden states at known positions, packed or padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.errors import UserError
from launcher.runtime.world import World
from launcher.training.sharding import shard
from recipes.common.fused.fast_layers import speed_up
from recipes.common.fused.projection import Projection
from recipes.common.fused.reading import KEYWORD, Reading, enable_reading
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
        self.spec, self.device = spec, device
        self.model: Any = model or load_model(spec, device)
        self.projections = speed_up(self.decoder, list(self.layers) if spec.base.packs else [], spec.dtype)
        if spec.base.packs:
            enable_reading(self.layers)
        self.stock_attention = self.model.config._attn_implementation
        self.pad_to: int | None = None
        self.set_layout(packed=True)

    @property
    def decoder(self) -> Any:
        return self.model.base_model

    @property
    def layers(self) -> nn.ModuleList:
        stacks = [module for module in self.decoder.modules() if isinstance(module, nn.ModuleList)]
        return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))

    @property
    def width(self) -> int:
        config = self.spec.base.text_config
        return int(getattr(config, "word_embed_proj_dim", config.hidden_size))

    def suits_two_lanes(self, world: World) -> bool:
        """In a narrow model Python is the limit, and full tuning would keep its large gradients twice."""
        has_cores = self.device.type == "cpu" and not world.plan.shard and torch.get_num_threads() % 2 == 0
        return has_cores and self.packed and self.width >= LEAST_LANE_WIDTH and self.spec.tuning != "full"

    def train(self, mode: bool = True) -> Self:
        return self

    def set_layout(self, *, packed: bool, kernel: str = "sdpa") -> None:
        self.packed = packed and self.spec.base.packs
        if kernel == "varlen" and (self.device.type != "cuda" or self.spec.precision == "fp32"):
            raise UserError("--model.attention varlen needs a GPU and bf16 or fp16. Use --model.attention sdpa.")
        self.kernel = attention.gpu_kernel(kernel) if self.device.type == "cuda" else cpu_kernel
        if self.spec.base.packs:
            from transformers import AttentionInterface

            AttentionInterface.register(attention.NAME, attention.tree_attention)
            self.model.set_attn_implementation(attention.NAME if self.packed else self.stock_attention)

    def collate(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Batch:
        """`reads` holds, for each text, the positions whose hidden states are wanted."""
        inputs: dict[str, Any]
        if self.packed:
            tree = pack(texts)
            arrays, paths = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}, tree.paths
            inputs = {"token_tree": TreeLayout(tree, self.device), "tree_kernel": self.kernel}
        else:
            tokens, mask, paths = pad(texts, self.pad_to or max(map(len, texts)))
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
        """The model, ready for `generate`. Token by token, expanding weights and adding adapters would dominate."""
        self.set_layout(packed=False)
        # On a GPU, memory was the reason for quantising.
        if self.device.type == "cpu" or self.spec.quantization == "none":
            self.merge_adapter()
        head = self.model.get_output_embeddings()
        if Projection.covers(head) and head.weight.dtype == self.spec.dtype:
            head.forward = Projection(head, self.spec.dtype)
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
    spec: BackboneSpec, settings: TextRunSettings, world: World, max_length: int, start: dict[str, Tensor] | None = None
) -> Backbone:
    """A backbone on this rank, laid out, checkpointed and sharded as the settings say. `start` overrides weights."""
    memory.set_token_budget(spec, world, settings.train)
    torch.manual_seed(settings.seed)
    # Under sharding only the first rank reads the weights, into main memory.
    source = (torch.device("cpu") if world.is_main else None) if world.plan.shard else world.device
    model = load_model(spec, source)
    if start and source:
        copy_weights(model, start)
    backbone = Backbone(spec, world.device, model)
    backbone.set_layout(packed=settings.data.padding == "none", kernel=settings.model.attention)
    backbone.pad_to = max_length if settings.data.padding == "max_length" else None
    world.two_lanes = backbone.suits_two_lanes(world) and not settings.train.micro_batch_tokens
    if settings.train.gradient_checkpointing and spec.tuning != "frozen":
        for layer in backbone.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    if world.plan.shard:
        shard(backbone, list(backbone.layers), world)
    return backbone
