"""Cross-entropy over the vocabulary, a few hundred tokens at a time.

Gradients are worked out while each chunk's logits are at hand, so logits are neither kept nor computed twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recipes.common.fused.projection import product_dtype

CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**23, 2**27
CPU_WORDS_PER_PRODUCT = 1024


def _logits(hidden_TH: Tensor, weight_VH: Tensor) -> Tensor:
    """The CPU's library multiplies a few tokens by a whole vocabulary a third slower than by its parts."""
    logits_TV = hidden_TH.new_empty(len(hidden_TH), len(weight_VH))
    words = CPU_WORDS_PER_PRODUCT if hidden_TH.is_cpu else len(weight_VH)
    for part_VH, out_TV in zip(weight_VH.split(words), logits_TV.split(words, 1), strict=True):
        torch.mm(hidden_TH, part_VH.T, out=out_TV)
    return logits_TV


def _each_chunk(
    hidden_TH: Tensor, weight_VH: Tensor, targets_T: Tensor, use: Callable[[slice, Tensor], object] | None
) -> Tensor:
    """Returns each token's loss. `use` gets each chunk's tokens, and the gradients of their losses by their logits."""
    losses_T = hidden_TH.new_empty(len(hidden_TH), dtype=torch.float32)
    logits_per_chunk = CPU_CHUNK_LOGITS if hidden_TH.is_cpu else GPU_CHUNK_LOGITS
    chunks = math.ceil(len(hidden_TH) / max(64, logits_per_chunk // len(weight_VH)))
    size = math.ceil(len(hidden_TH) / chunks)  # equal ones, since even a tiny chunk reads the whole matrix
    for tokens in (slice(start, start + size) for start in range(0, len(hidden_TH), size)):
        logits, targets = _logits(hidden_TH[tokens], weight_VH), targets_T[tokens, None]
        log_chances = logits.log_softmax(-1, dtype=torch.float32)
        of_targets = log_chances.gather(-1, targets)
        torch.neg(of_targets[:, 0], out=losses_T[tokens])
        if use:  # a target's chance less one is taken in fp32: half precision would round a small error to none
            use(tokens, torch.exp(log_chances, out=logits).scatter_(-1, targets, of_targets.expm1().to(logits.dtype)))
        del logits, log_chances  # before the next chunk's are made
    return losses_T


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_TH: Tensor,
        weight_VH: Tensor,
        ids_K: Tensor | None,
        _: Tensor | None,
        targets_T: Tensor,
        dtype: torch.dtype,
        summed: bool,
    ) -> Tensor:
        hidden, weight = hidden_TH.to(dtype), weight_VH.to(dtype)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight_VH, dtype=torch.float32) if ctx.needs_input_grad[1] and summed else None
        errors_TK = None if ids_K is None else hidden.new_empty(len(hidden), len(ids_K))

        def use(tokens: slice, errors_TV: Tensor) -> None:
            if grad_hidden is not None:
                torch.mm(errors_TV, weight, out=grad_hidden[tokens])
            if grad_weight is not None:
                grad_weight.add_(errors_TV.T @ hidden[tokens])
            if errors_TK is not None:
                errors_TK[tokens] = errors_TV[:, ids_K]

        losses_T = _each_chunk(hidden, weight, targets_T, use if any(ctx.needs_input_grad) else None)
        ctx.redoes = ctx.needs_input_grad[1] and not summed
        again = (hidden, weight, targets_T) if ctx.redoes or ids_K is not None else ()
        ctx.save_for_backward(grad_hidden, grad_weight, errors_TK, *again)
        return losses_T.sum() if summed else losses_T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (grad_hidden, grad_weight, errors_TK, *again), grad_T1 = ctx.saved_tensors, grad.reshape(-1, 1)
        if ctx.redoes:  # a trained matrix's gradient weighs each token, and those weights were not known before
            hidden, weight, targets_T = again
            weighted_TH, grad_weight = (
                (hidden * grad_T1).to(hidden.dtype),
                torch.zeros_like(weight, dtype=torch.float32),
            )
            _each_chunk(hidden, weight, targets_T, lambda part, errors: grad_weight.add_(errors.T @ weighted_TH[part]))
        elif grad_weight is not None:
            grad_weight.mul_(grad)
        grad_rows = None if errors_TK is None else (errors_TK * grad_T1).T @ again[0].float()
        return (
            None if grad_hidden is None else grad_hidden.float().mul_(grad_T1),
            grad_weight,
            None,
            grad_rows,
            None,
            None,
            None,
        )


def cross_entropy(
    hidden_TH: Tensor,
    weight_VH: Tensor,
    targets_T: Tensor,
    dtype: torch.dtype,
    rows: tuple[Tensor, Tensor] | None = None,
    *,
    summed: bool,
) -> Tensor:
    """Each token's loss, or their sum. `rows` are some ids, and what gets their gradient in a frozen matrix."""
    if not torch.is_grad_enabled():
        hidden_TH, weight_VH, rows = hidden_TH.detach(), weight_VH.detach(), None
    dtype = product_dtype(dtype, hidden_TH.device.type)
    return _ChunkedCrossEntropy.apply(hidden_TH, weight_VH, *(rows or (None, None)), targets_T, dtype, summed)
