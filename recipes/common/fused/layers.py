"""Leaner modules, to be mixed into the frozen ones of a stock model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.common.fused import projection
from recipes.common.fused.projection import Projection, adapter_weights, project
from recipes.common.packing.attention import Kernel
from recipes.common.packing.tree_layout import TreeLayout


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


class GatedMlp(nn.Module):
    projections: Sequence[Projection]

    def forward(self, x: Tensor) -> Tensor:
        x_TH, weights = x.reshape(-1, x.shape[-1]), adapter_weights(self.projections)
        return _GatedMlp.apply(self.projections, torch.is_grad_enabled(), x_TH, *weights).view(x.shape)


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


class PackedSelfAttention(nn.Module):
    """Queries, keys and values come from one call, and stay [tokens, heads, width] throughout."""

    projections: Sequence[Projection]

    def forward(self: Any, hidden_states: Tensor, token_tree: TreeLayout, tree_kernel: Kernel, **inputs: Any) -> Any:
        width = self.head_dim
        query, key, value = (
            states.unflatten(1, (-1, width)) for states in project(self.projections, hidden_states.squeeze(0))
        )
        if hasattr(self, "q_norm"):
            query, key = self.q_norm(query), self.k_norm(key)
        cos, sin = (part.view(-1, 1, width) for part in inputs["position_embeddings"])
        if getattr(self, "use_rope", True):
            query, key = (_Rotate.apply(states, cos, sin[..., : width // 2]) for states in (query, key))
        # Qwen sets the window layer by layer, and Mistral for the whole model.
        owner = self.config if self.config.model_type in ("mistral", "mixtral") else self
        mixed_THD = tree_kernel(query, key, value, token_tree, self.scaling, getattr(owner, "sliding_window", None))
        return self.o_proj(mixed_THD.flatten(1)[None]), None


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


class RmsNorm(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        return _RmsNorm.apply(x, self) if x.is_cpu else F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)


class FrozenLinear(nn.Module):
    """With or without an adapter."""

    projections: Sequence[Projection]

    def forward(self, x: Tensor) -> Tensor:
        return project(self.projections, x.reshape(-1, x.shape[-1]))[0].view(*x.shape[:-1], -1)
