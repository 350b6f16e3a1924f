"""The one place that changes a stock model.

A module gets a subclass of its own class, as torch's FSDP and parametrizations do it. So its parameters, their names
and its stock `forward` all stay. Attention goes through transformers' AttentionInterface.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
lazy from transformers import AttentionInterface

from recipes.common.fused.layers import FrozenLinear, GatedMlp, PackedSelfAttention, RmsNorm
from recipes.common.fused.projection import Projection
from recipes.common.fused.reading import Layer, OnReadRows
from recipes.common.fused.token_rows import ROWS, WithTrainedRows
from recipes.common.packing import attention

# Architectures whose norms, dense MLPs and attention layers compute as LLaMA's do.
LLAMA_FAMILY = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Granite", "SmolLM3")


@cache
def _subclass(mixin: type, stock: type) -> type[nn.Module]:
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})


def _mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    stock: type = type(module)
    module.__class__ = _subclass(mixin, stock)
    vars(module).update(attributes)


def _is(module: nn.Module, kind: str) -> bool:
    return type(module).__name__.removesuffix(kind) in LLAMA_FAMILY


def install(
    model: Any, layers: Sequence[nn.Module], dtype: torch.dtype, *, plain: bool, known: bool, packed: bool
) -> dict[nn.Module, Projection]:
    """Returns a Projection for each frozen linear layer. `known` is for architectures that the tests cover.

    With `plain`, every module computes as it always did; a layer can only be read from and recomputed, and an end
    token's rows trained.
    """
    projections = {
        module: Projection(module, dtype)
        for name, module in model.base_model.named_modules()
        if Projection.covers(module) and not name.endswith("base_layer")
    }
    for number, layer in enumerate(layers, 1):
        _mix_in(layer, Layer, number=number)
    tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if hasattr(table, ROWS)]
    for table in tables:
        _mix_in(table, WithTrainedRows)
    if plain:
        return projections

    def frozen_group(module: nn.Module, *names: str) -> list[Projection]:
        parts = [module.get_submodule(f"{name}_proj") for name in names]
        return [projections[part] for part in parts] if all(part in projections for part in parts) else []

    for module in model.base_model.modules():
        if module in projections:
            _mix_in(module, FrozenLinear, projections=[projections[module]])
        elif _is(module, "RMSNorm") and not module.weight.requires_grad:
            _mix_in(module, RmsNorm)
        elif _is(module, "MLP") and "silu" in type(module.act_fn).__name__.lower():
            group = frozen_group(module, "gate", "up", "down")
            if group:
                _mix_in(module, GatedMlp, projections=group)
    if Projection.covers(head := model.get_output_embeddings()) and head.weight.dtype == dtype and not tables:
        _mix_in(head, FrozenLinear, projections=[Projection(head, dtype)])
    for name, module in layers[-1].named_modules() if known else ():
        if name in ("mlp", "self_attn.q_proj", "self_attn.o_proj"):
            _mix_in(module, OnReadRows)
    if packed:
        AttentionInterface.register(attention.NAME, attention.tree_attention)
        model.set_attn_implementation(attention.NAME)
        for layer in layers[:-1]:  # the last layer needs only a few of its queries
            if _is(layer, "DecoderLayer") and (group := frozen_group(layer.get_submodule("self_attn"), "q", "k", "v")):
                _mix_in(layer.get_submodule("self_attn"), PackedSelfAttention, projections=group)
    return projections
