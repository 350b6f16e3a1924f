"""Leaner forward functions for the frozen modules of a stock model. Parameters and their names stay as they are."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.common.projection import Projection

LLAMA_FAMILY = ("Llama", "Mistral", "Qwen2", "Qwen3")


class _GatedMlp(torch.autograd.Function):
    """down(silu(gate(x)) * up(x)). Keeps two of the four wide activations, and redoes the cheap ones."""

    @staticmethod
    def forward(ctx: Any, projections: list[Projection], keep: bool, x: Tensor, *_lora: Tensor) -> Tensor:
        (gate, gate_low), (up, up_low) = projections[0].forward(x), projections[1].forward(x)
        y, down_low = projections[2].forward(F.silu(gate, inplace=not keep).mul_(up))
        ctx.projections = projections
        ctx.save_for_backward(x, gate, up, gate_low, up_low, down_low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gate, up, gate_low, up_low, down_low = ctx.saved_tensors
        gate_proj, up_proj, down_proj = ctx.projections
        activated = F.silu(gate)
        grad_hidden, down_grads = down_proj.backward(grad, activated * up, down_low, True)
        grad_up = activated.mul_(grad_hidden)
        grad_gate = grad_hidden.to(gate.dtype).mul_(up)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        needs_input = ctx.needs_input_grad[2]
        grad_x, gate_grads = gate_proj.backward(grad_gate, x, gate_low, needs_input)
        grad_x, up_grads = up_proj.backward(grad_up, x, up_low, needs_input, into=grad_x)
        return None, None, grad_x, *gate_grads, *up_grads, *down_grads


def _gated_mlp(projections: list[Projection], x: Tensor) -> Tensor:
    lora = [weight for projection in projections for weight in projection.lora()]
    return _GatedMlp.apply(projections, torch.is_grad_enabled(), x.reshape(-1, x.shape[-1]), *lora).view(x.shape)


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


def speed_up(decoder: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Projection]:
    """Returns the Projection that now computes each frozen linear layer."""
    projections = {
        module: Projection(module, dtype)
        for name, module in decoder.named_modules()
        if Projection.covers(module) and not name.endswith("base_layer")
    }
    for module in decoder.modules():
        kind = type(module).__name__
        if module in projections:
            module.forward = projections[module]
        elif kind.removesuffix("RMSNorm") in LLAMA_FAMILY and not module.weight.requires_grad:
            module.forward = partial(_rms_norm, module)
        elif kind.removesuffix("MLP") in LLAMA_FAMILY and "silu" in type(module.act_fn).__name__.lower():
            parts = [module.get_submodule(name) for name in ("gate_proj", "up_proj", "down_proj")]
            if all(part in projections for part in parts):
                module.forward = partial(_gated_mlp, [projections[part] for part in parts])
    return projections
