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
from launcher.launch.plan import Plan
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from recipes.common.fused.install import install
from recipes.common.fused.reading import Reading
from recipes.common.fused.token_rows import ROWS, WithTrainedRows
from recipes.common.model import memory, placing
from recipes.common.model.fitting import Fitter, Part
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec, copy_weights, load_model
from recipes.common.packing.cpu_attention import cpu_kernel
from recipes.common.packing.kernel_choice import gpu_kernel
from recipes.common.packing.tree_layout import TreeLayout, to_device
from recipes.common.packing.trees import pack, pad, rounded_up
from recipes.common.settings import TextRunSettings

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm")
LEAST_LANE_WIDTH = 256
GPU_ROW_MULTIPLE = 128  # cuBLAS plans its products anew for each length of row


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # for the model's forward
    reads: Tensor  # indices into the flattened tokens
    rows: Tensor | None  # the distinct ones, when they are few
    part: Part


@dataclass(frozen=True)
class DividedBatch:
    """Too many texts for one pass. The loss sees all their outputs, and each part is redone for its gradient."""

    parts: list[Batch]
    order: Tensor  # from the parts' reads, end to end, to the texts' order


class Backbone(nn.Module):
    """Dropout is always off, so a result depends neither on the number of ranks nor on how texts are batched."""

    def __init__(
        self, spec: BackboneSpec, device: torch.device, model: Any = None, fitter: Fitter | None = None
    ) -> None:
        super().__init__()
        self.spec, self.device, self.packed = spec, device, spec.packed
        self.model: Any = model or load_model(spec, device)
        self.fitter = fitter or Fitter(Footprint(spec, Plan()))
        self.greatest_need = 0.0
        options = {"plain": spec.plain, "known": spec.base.packs, "packed": spec.packed}
        self.projections = install(self.model, list(self.layers), spec.dtype, **options)
        on_gpu = device.type == "cuda" and spec.packed
        self.kernel = gpu_kernel(spec.attention, device, spec.dtype, spec.base.heads) if on_gpu else cpu_kernel
        self.row_multiple = GPU_ROW_MULTIPLE if on_gpu else 1

    @property
    def decoder(self) -> Any:
        return self.model.base_model

    @property
    def layers(self) -> nn.ModuleList:
        stacks = [module for module in self.decoder.modules() if isinstance(module, nn.ModuleList)]
        return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))

    def pass_runner(self, world: World | None, budget: int | None = None, *, chosen: bool = False) -> PassRunner:
        """A budget that the user has `chosen` means one pass at a time. So does a process that is the user's own."""
        spec = self.spec
        # In a narrow model Python is the limit, full tuning would keep its large gradients twice, and peft's adapters
        # on experts change their module during a pass.
        suits_lanes = self.packed and spec.base.width >= LEAST_LANE_WIDTH and spec.tuning != "full"
        suits_lanes &= not (spec.tuning == "lora" and spec.base.experts_per_token)
        two_lanes = bool(world) and suits_lanes and not chosen
        return PassRunner(self.device, world, budget, two_lanes=two_lanes, make_room=self._make_room)

    def _make_room(self) -> str | None:
        """None if the latest pass can take less memory, and else what the user can do."""
        footprint, longest = self.fitter.footprint, max(map(len, self.fitter.latest), default=0)
        if longest and self.fitter.make_room():
            return None
        if not footprint.optimizer or not footprint.plan.gpus:
            return ""
        unforced = "Drop --train.gradient_checkpointing false. " * (self.fitter.checkpointing is False)
        return unforced + memory.what_would_fit(footprint, longest)

    def train(self, mode: bool = True) -> Self:
        return self

    def collate(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Batch | DividedBatch:
        """`reads` holds, for each text, the positions whose hidden states are wanted."""
        parts = self.fitter.fit(texts)
        if len(parts) == 1:
            return self._collate(texts, reads, parts[0])
        batches = [self._collate([texts[n] for n in p.texts], [reads[n] for n in p.texts], p) for p in parts]
        owners = np.concatenate([np.repeat(part.texts, [len(reads[n]) for n in part.texts]) for part in parts])
        return DividedBatch(batches, to_device(np.argsort(owners, kind="stable"), self.device))

    def _collate(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray], part: Part) -> Batch:
        inputs: dict[str, Any]
        if self.packed:
            tree = rounded_up(pack(texts), self.row_multiple)
            arrays, paths = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}, tree.paths
            inputs = {"token_tree": TreeLayout(tree, self.device), "tree_kernel": self.kernel}
        else:
            tokens, mask, paths = pad(texts, self.spec.pad_to or max(map(len, texts)))
            arrays, inputs = {"input_ids": tokens, "attention_mask": mask}, {}
        inputs |= {name: to_device(array.astype(np.int64), self.device) for name, array in arrays.items()}
        index = np.concatenate([path[positions] for path, positions in zip(paths, reads, strict=True)])
        few = len(index) < arrays["input_ids"].size * 0.8
        return Batch(
            inputs, to_device(index, self.device), to_device(np.unique(index), self.device) if few else None, part
        )

    def forward(self, batch: Batch | DividedBatch, layers: Sequence[int] = (), *, logits: bool = False) -> Tensor:
        """[reads, width]; or, given layer numbers, [reads, layers, width] as models cut at those layers would give."""
        if isinstance(batch, DividedBatch):
            run = partial(self.forward, layers=layers, logits=logits)
            if torch.is_grad_enabled():
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            return torch.cat([run(part) for part in batch.parts])[batch.order]
        if self.device.type == "cuda" and batch.part.need > self.greatest_need:
            self.greatest_need = batch.part.need
            torch.cuda.empty_cache()  # the smaller passes' blocks would lie unused beside this one's
        earlier = [layer for layer in layers if layer < len(self.layers)] if self.spec.base.can_be_cut else []
        reading = Reading(batch.reads, batch.rows, earlier, batch.part.recomputed)
        mixed = self.spec.weight_dtype != self.spec.dtype
        with (
            torch.autocast(self.device.type, self.spec.dtype if mixed else None, enabled=mixed, cache_enabled=False),
            reading.active(),
        ):
            output = (self.model if logits else self.decoder)(**batch.inputs, use_cache=False)[0]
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

    def merged_state(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """A stock model's state dict, on the CPU: dequantised, with the adapter merged."""
        state = {}
        for name, module in self.model.named_modules():
            if isinstance(module, WithTrainedRows):
                module.refreshed_rows()
            if projection := self.projections.get(module):  # type: ignore[call-overload]
                weight = projection.merged_weight()
                stock_is_transposed = projection.transposed or self.model.config.model_type == "gpt2"
                state[f"{name}.weight"] = (weight.T if stock_is_transposed else weight).to("cpu", dtype).contiguous()
                if projection.base.bias is not None:
                    state[f"{name}.bias"] = projection.base.bias.detach().to("cpu", dtype)
        owners = tuple(name.removesuffix("weight") for name in state if name.endswith(".weight"))
        # peft's adapters on bare parameters, such as experts'.
        added = {
            f"{name}.{module.parameter_name}".replace(".base_layer", ""): module
            for name, module in self.model.named_modules()
            if hasattr(module, "parameter_name")
        }
        for name, value in self.model.state_dict().items():
            if not name.startswith(owners) and ".lora_" not in name and not name.endswith(ROWS):
                name = name.replace(".base_layer", "")
                value = value.float() + added[name].get_delta_weight("default") if name in added else value
                state[name] = value.to("cpu", dtype if value.is_floating_point() else None)
        return state


def training_backbone(
    spec: BackboneSpec,
    settings: TextRunSettings,
    world: World,
    start: dict[str, Tensor] | None = None,
    most: int | None = None,
) -> tuple[Backbone, PassRunner]:
    """This rank's backbone, sharded if the plan says so. `start` overrides weights; `most` limits a pass's tokens."""
    footprint, train, sharded = Footprint(spec, world.plan, settings.train.optimizer), settings.train, world.plan.shard
    memory.check_fits(footprint)
    if sharded and spec.plain and spec.quantization != "none":
        raise UserError("bitsandbytes' own layers cannot be sharded. Drop --model.plain.")
    budget = min(world.gather([memory.pass_tokens(footprint, train, most)]))
    torch.manual_seed(settings.seed)
    source = (placing.CPU if world.is_main or placing.maps_its_files(spec) else None) if sharded else world.device
    model = load_model(spec, source, mapped=sharded)
    if start and source:
        copy_weights(model, start)
    backbone = Backbone(spec, world.device, model, memory.fitter(footprint, train))
    if sharded:
        placing.shard_layers(backbone, spec, world)
    return backbone, backbone.pass_runner(world, budget, chosen=bool(train.micro_batch_tokens))
