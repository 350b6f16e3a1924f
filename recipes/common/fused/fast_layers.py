"""Leaner forward functions for the frozen modules of a stock model. Parameters and their names stay as they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.common.fused import projection
from recipes.common.fused.projection import Projection, adapter_weights, project
from recipes.common.packing.attention import Kernel
from recipes.common.packing.tree_layout import TreeLayout

LLAMA_FAMILY = ("Llama", "Mistral", "Qwen2", "Qwen3")


class _GatedMlp(torch.autograd.Function):
    """down(silu(gate(x)) * up(x)). Keeps two of the four wide activations, and redoes the cheap ones."""

    @staticmethod
    def forward(ctx: Any, group: Sequence[Projection], keep: bool, x: Tensor, *weights: Tensor) -> Tensor:
        cut = len(weights) - 2 * (group[2].adapter is not None)
        (gate, up), kept = projection.forward(group[:2], x, weights[:cut])
        (y,), down_kept = projection.forward(group[2:], F.silu(gate, inplace=not keep).mul_(up), weights[cut:])
        ctx.group, ctx.cut = group, len(kept)
        ctx.save_for_backward(x if kept else None, gate, up, *kept, *down_kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gate, up, *kept = ctx.saved_tensors
        activated = F.silu(gate)
        grad_hidden, down_grads = projection.backward(ctx.group[2:], [grad], activated * up, kept[ctx.cut :], True)
        assert grad_hidden is not None
        grad_up = activated.mul_(grad_hidden)
        grad_gate = grad_hidden.to(gate.dtype).mul_(up)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        needs_input = ctx.needs_input_grad[2]
        grad_x, grads = projection.backward(ctx.group[:2], [grad_gate, grad_up], x, kept[: ctx.cut], needs_input)
        return None, None, grad_x, *grads, *down_grads


def _gated_mlp(group: Sequence[Projection], x: Tensor) -> Tensor:
    x_TH = x.reshape(-1, x.shape[-1])
    return _GatedMlp.apply(group, torch.is_grad_enabled(), x_TH, *adapter_weights(group)).view(x.shape)


def _rotated(x_THD: Tensor, cos_T1D: Tensor, sin_T1d: Tensor, sign: int) -> Tensor:
    y_THD = x_THD * cos_T1D
    (x_first, x_second), (y_first, y_second) = x_THD.chunk(2, -1), y_THD.chunk(2, -1)
    y_first.addcmul_(x_second, sin_T1d, value=-sign)
    y_second.addcmul_(x_first, sin_T1d, value=sign)
    return y_THD


class _Rotate(torch.autograd.Function):
    """The rotary embedding. Its gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x_THD: Tensor, cos_T1D: Tensor, sin_T1d: Tensor) -> Tensor:
        ctx.angles = cos_T1D, sin_T1d
        return _rotated(x_THD, cos_T1D, sin_T1d, 1)

    @staticmethod
    def backward(ctx: Any, grad_THD: Tensor) -> Any:
        cos_T1D, sin_T1d = ctx.angles
        return _rotated(grad_THD, cos_T1D, sin_T1d, -1), None, None


def _self_attention(module: Any, stock: Callable[..., Any], group: Sequence[Projection], **inputs: Any) -> Any:
    """For a packed row: queries, keys and values come from one call, and stay [tokens, heads, width] throughout."""
    if "token_tree" not in inputs:
        return stock(**inputs)
    tree: TreeLayout = inputs["token_tree"]
    kernel: Kernel = inputs["tree_kernel"]
    x_1TH, width = inputs["hidden_states"], module.head_dim
    query, key, value = (states.unflatten(1, (-1, width)) for states in project(group, x_1TH.squeeze(0)))
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (part.view(-1, 1, width) for part in inputs["position_embeddings"])
    query, key = (_Rotate.apply(states, cos, sin[..., : width // 2]) for states in (query, key))
    # Qwen sets the window layer by layer, and Mistral for the whole model.
    owner = module.config if module.config.model_type == "mistral" else module
    mixed_THD = kernel(query, key, value, tree, module.scaling, getattr(owner, "sliding_window", None))
    return module.o_proj(mixed_THD.flatten(1)[None]), None


class _RmsNorm(torch.autograd.Function):
    """For a frozen weight on the CPU, where torch has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Any) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = length.square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
        unit = (x * inverse).to(x.dtype)
        # The adapters that follow keep the output anyway. It serves here too, unless the weight has erased a part.
        ctx.norm, ctx.keeps_output = norm, x.dtype != torch.float16 and bool(norm.weight.all())
        y = unit.mul_(norm.weight) if ctx.keeps_output else unit * norm.weight
        ctx.save_for_backward(y if ctx.keeps_output else unit, inverse)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (kept, inverse), weight = ctx.saved_tensors, ctx.norm.weight.float()
        unit, grad = kept / weight if ctx.keeps_output else kept.float(), grad * weight
        along_unit = torch.linalg.vecdot(grad, unit).unsqueeze_(-1).div_(unit.shape[-1])
        return grad.addcmul_(unit, along_unit, value=-1).mul_(inverse), None


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return _RmsNorm.apply(x, norm) if x.is_cpu else F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def speed_up(decoder: nn.Module, packed_layers: Sequence[nn.Module], dtype: torch.dtype) -> dict[nn.Module, Projection]:
    """Returns the Projection that now computes each frozen linear layer."""
    projections = {
        module: Projection(module, dtype)
        for name, module in decoder.named_modules()
        if Projection.covers(module) and not name.endswith("base_layer")
    }

    def frozen_group(module: nn.Module, *names: str) -> list[Projection]:
        parts = [module.get_submodule(f"{name}_proj") for name in names]
        return [projections[part] for part in parts] if all(part in projections for part in parts) else []

    for module in decoder.modules():
        kind = type(module).__name__
        if module in projections:
            module.forward = projections[module]
        elif kind.removesuffix("RMSNorm") in LLAMA_FAMILY and not module.weight.requires_grad:
            module.forward = partial(_rms_norm, module)
        elif kind.removesuffix("MLP") in LLAMA_FAMILY and "silu" in type(module.act_fn).__name__.lower():
            group = frozen_group(module, "gate", "up", "down")
            if group:
                module.forward = partial(_gated_mlp, group)
    for layer in packed_layers[:-1]:  # the last layer needs only a few of its queries
        if type(layer).__name__.removesuffix("DecoderLayer") in LLAMA_FAMILY:
            module = layer.get_submodule("self_attn")
            if group := frozen_group(module, "q", "k", "v"):
                module.forward = partial(_self_attention, module, module.forward, group)
    return projections
