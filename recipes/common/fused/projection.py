"""A frozen linear layer with an optional LoRA adapter, computed with no temporaries to spare.

Quantised weights are expanded for each product, forward and backward, and activations are never quantised. So a
text's result does not depend on its batch mates, as it does with bitsandbytes' own 8-bit product.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from bitsandbytes.functional import dequantize_4bit

from launcher.launch.plan import cpu_multiplies

LINEAR_TYPES = ("Linear", "Conv1D", "Linear8bitLt", "Linear4bit")
FEW_TOKENS = 256


@cache
def product_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """A CPU without half-precision instructions gets the same sums many times faster in fp32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return torch.float32 if name and device_type == "cpu" and not cpu_multiplies(name) else dtype


def _linear(x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None) -> Tensor:
    """For few tokens, as in generation, the CPU's library leaves cores idle. A block of the weight each fills them."""
    few = x_TI.is_cpu and 0 < len(x_TI) <= FEW_TOKENS and x_TI.dtype == torch.float32 and weight_OI.is_contiguous()
    if not few or (blocks := math.gcd(len(weight_OI), torch.get_num_threads())) == 1:
        return F.linear(x_TI, weight_OI, None if bias is None else bias.to(x_TI.dtype))
    y_TO = torch.bmm(x_TI.expand(blocks, -1, -1), weight_OI.unflatten(0, (blocks, -1)).mT).transpose(0, 1).flatten(1)
    return y_TO if bias is None else y_TO.add_(bias)


class Projection:
    """Computes what `module` would: a linear layer, or peft's LoRA wrapper around one."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.base: Any = getattr(module, "base_layer", module)
        self.adapter = module if module is not self.base else None
        self.dtype = dtype
        self.transposed = type(self.base).__name__ == "Conv1D"

    @staticmethod
    def covers(module: nn.Module) -> bool:
        base: Any = getattr(module, "base_layer", module)
        return type(base).__name__ in LINEAR_TYPES and not base.weight.requires_grad

    def weight(self) -> Tensor:
        """[out, in], read anew each time because sharding swaps the parameter."""
        weight = self.base.weight
        owner = weight if hasattr(weight, "quant_state") or hasattr(weight, "SCB") else self.base  # of the scales
        if weight.dtype == torch.uint8:
            return dequantize_4bit(weight.data, owner.quant_state).to(self.dtype)
        if weight.dtype == torch.int8:
            # With `out`, a GPU rounds each product as it stores it, and writes no fp32 copy.
            return torch.mul(weight.data, owner.SCB[:, None] / 127, out=torch.empty_like(weight.data, dtype=self.dtype))
        return weight.T if self.transposed else weight

    def lora(self) -> tuple[Tensor, ...]:
        if self.adapter is None:
            return ()
        return self.adapter.lora_A["default"].weight, self.adapter.lora_B["default"].weight

    @property
    def scale(self) -> float:
        return float(self.adapter.scaling["default"]) if self.adapter else 0.0

    def merged_weight(self) -> Tensor:
        """The weight that training saw, with the adapter added in fp32; [out, in]."""
        weight = self.weight().float()
        if self.adapter:
            a, b = self.lora()
            weight = torch.addmm(weight, b, a, alpha=self.scale)
        return weight.detach()

    def merge(self) -> None:
        """From now on, use one plain matrix."""
        if self.base.weight.dtype != self.dtype:  # quantised
            self.base.weight = nn.Parameter(self.merged_weight().to(self.dtype), requires_grad=False)
        elif self.adapter:
            self.weight().copy_(self.merged_weight())
        self.adapter = None


def adapter_weights(group: Sequence[Projection]) -> list[Tensor]:
    return [weight for projection in group for weight in projection.lora()]


def forward(group: Sequence[Projection], x_TI: Tensor, weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs of projections that share an input, and what `backward` needs. `weights` are their adapters'."""
    own_dtype = group[0].dtype
    dtype = product_dtype(own_dtype, x_TI.device.type)
    operand_TI, kept = x_TI.to(dtype), []
    outputs = [_linear(operand_TI, projection.weight().to(dtype), projection.base.bias) for projection in group]
    if weights:
        adapted = [(projection, y_TO) for projection, y_TO in zip(group, outputs, strict=True) if projection.adapter]
        # Thin products are slow, so the adapters' first halves make one.
        a_RI, bs = _joined(weights[::2], 0).to(dtype), [b.to(dtype) for b in weights[1::2]]
        low_TR = F.linear(operand_TI, a_RI).mul_(adapted[0][0].scale)
        for (_, y_TO), part, b in zip(adapted, low_TR.chunk(len(bs), 1), bs, strict=True):
            y_TO.addmm_(part, b.T)
        kept = [low_TR, a_RI, *bs]
    return [y_TO.to(own_dtype) for y_TO in outputs], kept


def backward(
    group: Sequence[Projection], grads: Sequence[Tensor], x_TI: Tensor | None, kept: Sequence[Tensor], needs_input: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradients of the input and of `adapter_weights(group)`. Only adapters need `x_TI`."""
    dtype = product_dtype(group[0].dtype, grads[0].device.type)
    members = [(projection, grad_TO.to(dtype)) for projection, grad_TO in zip(group, grads, strict=True)]
    grad_TI = None
    for projection, grad_TO in members if needs_input else ():
        weight = projection.weight().to(dtype)
        grad_TI = grad_TO @ weight if grad_TI is None else grad_TI.addmm_(grad_TO, weight)
    if not kept:
        return grad_TI, []
    assert x_TI is not None
    low_TR, a_RI, *bs = kept
    adapted, grads = zip(*(member for member in members if member[0].adapter), strict=True)
    grad_TR = _joined([grad_TO @ b for grad_TO, b in zip(grads, bs, strict=True)], 1).mul_(adapted[0].scale)
    if grad_TI is not None:
        grad_TI.addmm_(grad_TR, a_RI)
    a_grads = (grad_TR.T @ x_TI.to(dtype)).float().chunk(len(bs))
    b_grads = [(part @ grad_TO).T for part, grad_TO in zip(low_TR.T.chunk(len(bs)), grads, strict=True)]
    return grad_TI, [grad for pair in zip(a_grads, b_grads, strict=True) for grad in pair]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


def project(group: Sequence[Projection], x_TI: Tensor) -> Sequence[Tensor]:
    weights = adapter_weights(group)
    return _Project.apply(group, x_TI, *weights) if torch.is_grad_enabled() else forward(group, x_TI, weights)[0]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Sequence[Projection], x_TI: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = forward(group, x_TI, weights)
        ctx.group = group
        ctx.save_for_backward(x_TI if kept else None, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x_TI, *kept = ctx.saved_tensors
        grad_TI, adapter_grads = backward(ctx.group, grads, x_TI, kept, ctx.needs_input_grad[1])
        return None, grad_TI, *adapter_grads
