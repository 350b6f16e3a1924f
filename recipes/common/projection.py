"""A frozen linear layer with an optional LoRA adapter, computed with no temporaries to spare.

Quantised weights are expanded for each product, forward and backward, and activations are never quantised. So a
text's result does not depend on its batch mates, as it does with bitsandbytes' own 8-bit product.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from launcher.launch.plan import cpu_multiplies

LINEAR_TYPES = ("Linear", "Conv1D", "Linear8bitLt", "Linear4bit")


@cache
def product_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """A CPU without half-precision instructions gets the same sums many times faster in fp32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return torch.float32 if name and device_type == "cpu" and not cpu_multiplies(name) else dtype


def _linear(x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None) -> Tensor:
    """For one token, as in generation, the CPU's library may use a single core. In blocks it uses them all."""
    if len(x_TI) != 1 or not (x_TI.is_cpu and x_TI.dtype == torch.float32 and weight_OI.is_contiguous()):
        return nn.functional.linear(x_TI, weight_OI, bias)
    blocks = math.gcd(len(weight_OI), torch.get_num_threads())
    y_TO = torch.bmm(weight_OI.unflatten(0, (blocks, -1)), x_TI.T.expand(blocks, -1, 1)).view(1, -1)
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
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(weight.data, weight.quant_state).to(self.dtype)
        if weight.dtype == torch.int8:
            return (weight.data * (weight.SCB[:, None] / 127)).to(self.dtype)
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

    def forward(self, x_TI: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's low-rank activations, which `backward` needs."""
        dtype = product_dtype(self.dtype, x_TI.device.type)
        x_TI, bias, low_TR = x_TI.to(dtype), self.base.bias, None
        y_TO = _linear(x_TI, self.weight().to(dtype), None if bias is None else bias.to(dtype))
        if self.adapter:
            a, b = self.lora()
            low_TR = x_TI @ a.to(dtype).T
            y_TO.addmm_(low_TR, b.to(dtype).T, alpha=self.scale)
        return y_TO.to(self.dtype), low_TR

    def backward(
        self, grad_TO: Tensor, x_TI: Tensor | None, low_TR: Tensor | None, needs_input: bool, into: Tensor | None = None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The input's gradient, added to `into` if given, and the adapter's gradients."""
        dtype = product_dtype(self.dtype, grad_TO.device.type)
        grad_TO, grad_TI, lora_grads = grad_TO.to(dtype), None, []
        if needs_input:
            weight = self.weight().to(dtype)
            grad_TI = grad_TO @ weight if into is None else into.addmm_(grad_TO, weight)
        if self.adapter:
            assert x_TI is not None and low_TR is not None
            a, b = self.lora()
            grad_TR = (grad_TO @ b.to(dtype)).mul_(self.scale)
            lora_grads = [grad_TR.T @ x_TI.to(dtype), (low_TR.T @ grad_TO).T.float() * self.scale]
            if grad_TI is not None:
                grad_TI.addmm_(grad_TR, a.to(dtype))
        return grad_TI, lora_grads

    def __call__(self, x: Tensor) -> Tensor:
        x_TI = x.reshape(-1, x.shape[-1])
        y_TO = _Project.apply(self, x_TI, *self.lora()) if torch.is_grad_enabled() else self.forward(x_TI)[0]
        return y_TO.view(*x.shape[:-1], -1)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x_TI: Tensor, *_lora: Tensor) -> Tensor:
        y_TO, low_TR = projection.forward(x_TI)
        ctx.projection = projection
        ctx.save_for_backward(x_TI if projection.adapter else None, low_TR)
        return y_TO

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> Any:
        grad_TI, lora_grads = ctx.projection.backward(grad_TO, *ctx.saved_tensors, ctx.needs_input_grad[1])
        return None, grad_TI, *lora_grads
