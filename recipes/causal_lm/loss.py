"""Cross-entropy over the vocabulary, a few hundred tokens at a time.

Gradients are worked out while each chunk's logits are at hand, so logits are neither kept nor computed twice.
"""

import math
from typing import Any

import torch
from torch import Tensor

from recipes.common.fused.projection import product_dtype
from recipes.common.model.footprint import LOGITS_PER_CHUNK

CPU_CHUNK_LOGITS = 2**23
CPU_WORDS_PER_PRODUCT = 1024


def _logits(hidden_TH: Tensor, weight_VH: Tensor) -> Tensor:
    """The CPU's library multiplies a few tokens by a whole vocabulary a third slower than by its parts."""
    logits_TV = hidden_TH.new_empty(len(hidden_TH), len(weight_VH))
    words = CPU_WORDS_PER_PRODUCT if hidden_TH.is_cpu else len(weight_VH)
    for part_VH, out_TV in zip(weight_VH.split(words), logits_TV.split(words, 1), strict=True):
        torch.mm(hidden_TH, part_VH.T, out=out_TV)
    return logits_TV


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_TH: Tensor,
        weight_VH: Tensor,
        targets_T: Tensor,
        dtype: torch.dtype,
        ids_K: Tensor | None,
        rows_KH: Tensor | None,
    ) -> Tensor:
        hidden, weight = hidden_TH.to(dtype), weight_VH.to(dtype)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight_VH, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_rows = torch.zeros_like(rows_KH) if rows_KH is not None and ctx.needs_input_grad[5] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        logits_per_chunk = CPU_CHUNK_LOGITS if hidden.is_cpu else LOGITS_PER_CHUNK
        chunks = math.ceil(len(hidden) / max(64, logits_per_chunk // len(weight)))
        rows = math.ceil(len(hidden) / chunks)  # equal ones, since even a tiny chunk reads the whole matrix
        for start in range(0, len(hidden), rows):
            part, targets = hidden[start : start + rows], targets_T[start : start + rows, None]
            logits = _logits(part, weight)
            log_chances = logits.log_softmax(-1, dtype=torch.float32)
            of_targets = log_chances.gather(-1, targets)
            total -= of_targets.sum()
            if grad_hidden is not None or grad_weight is not None:
                # A target's chance less one is taken in fp32: half precision would round a small error to none.
                errors = torch.exp(log_chances, out=logits).scatter_(-1, targets, of_targets.expm1().to(dtype))
                if grad_hidden is not None:
                    torch.mm(errors, weight, out=grad_hidden[start : start + rows])
                if grad_weight is not None:
                    grad_weight += errors.T @ part
                if grad_rows is not None:
                    grad_rows += errors[:, ids_K].T.float() @ part.float()
                del errors
            del logits, log_chances  # before the next chunk's are made
        ctx.save_for_backward(grad_hidden, grad_weight, grad_rows)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_hidden, grad_weight, grad_rows = (
            None if saved is None else saved.float().mul_(grad) for saved in ctx.saved_tensors
        )
        return grad_hidden, grad_weight, None, None, None, grad_rows


def summed_cross_entropy(
    hidden_TH: Tensor,
    weight_VH: Tensor,
    targets_T: Tensor,
    dtype: torch.dtype,
    rows: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`rows` are some ids, and a tensor that gets the gradient of their rows in a frozen matrix."""
    if not torch.is_grad_enabled():
        hidden_TH, weight_VH, rows = hidden_TH.detach(), weight_VH.detach(), None
    dtype = product_dtype(dtype, hidden_TH.device.type)
    return _ChunkedCrossEntropy.apply(hidden_TH, weight_VH, targets_T, dtype, *(rows or (None, None)))
