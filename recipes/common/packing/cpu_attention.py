"""Tree attention on a CPU: torch's flash kernel, on a few queries at a time.

That kernel skips masked keys only 512 at a time, so short runs of queries waste less. Its backward is called by hand,
since autograd would keep each run's output and gathered keys, and pad each run's gradient to the whole row.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from launcher import private_apis
from recipes.common.fused.projection import product_dtype
from recipes.common.packing.tree_layout import TreeLayout

FEW_QUERIES, MANY_QUERIES, MANY_KEYS = 64, 256, 1536
_forward, _backward = private_apis.cpu_flash_attention()


def _runs(tree: TreeLayout, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Each run's queries in the row, the keys along paths that they can see, and its mask unless it is just causal."""
    longest, row_end, path_end = max(tree.key_lengths), 0, 0
    # Every run's mask is a corner of this one.
    masks = tree.mask(min(MANY_QUERIES, longest), longest, window, dtype)
    for own, length in zip(tree.query_lengths, tree.key_lengths, strict=True):
        row_start, path_start, row_end, path_end = row_end, path_end, row_end + own, path_end + length
        if MANY_KEYS < own == length <= (window or length):
            yield slice(row_start, row_end), slice(path_start, path_end), None
            continue
        size = MANY_QUERIES if length > MANY_KEYS else FEW_QUERIES
        for start in range(row_start, row_end, size):
            end = min(start + size, row_end)
            key_end = path_end - (row_end - end)
            keys = min(key_end - path_start, end - start + (window or length) - 1)
            yield slice(start, end), slice(key_end - keys, key_end), masks[start - end :, -keys:]


def _heads_first(*states_THD: Tensor) -> list[Tensor]:
    return [states.transpose(0, 1)[None] for states in states_THD]


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
    ) -> Tensor:
        output, log_sums_1HT = query.new_empty(query.shape), torch.empty(1, query.shape[1], len(query))
        q, k, v, out = _heads_first(query, tree.along_paths(key), tree.along_paths(value), output)
        ctx.runs, ctx.tree, ctx.scale = list(_runs(tree, window, query.dtype)), tree, scale
        for own, seen, mask in ctx.runs:
            out[:, :, own], log_sums_1HT[:, :, own] = _forward(
                q[:, :, own], k[:, :, seen], v[:, :, seen], 0.0, mask is None, attn_mask=mask, scale=scale
            )
        ctx.save_for_backward(query, key, value, output, log_sums_1HT)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (query, key, value, output, log_sums_1HT), tree = ctx.saved_tensors, ctx.tree
        grad, q, k, v, out = _heads_first(grad_output, query, tree.along_paths(key), tree.along_paths(value), output)
        grad_query, along_paths = query.new_empty(query.shape), torch.zeros(2, k.shape[2], *key.shape[1:])
        grad_q, grad_k, grad_v = _heads_first(grad_query, *along_paths)
        for own, seen, mask in ctx.runs:
            run = grad[:, :, own], q[:, :, own], k[:, :, seen], v[:, :, seen], out[:, :, own], log_sums_1HT[:, :, own]
            grad_q[:, :, own], key_part, value_part = _backward(
                *run, 0.0, mask is None, attn_mask=mask, scale=ctx.scale
            )
            grad_k[:, :, seen].add_(key_part)
            grad_v[:, :, seen].add_(value_part)
        return grad_query, *map(tree.summed_over_paths, along_paths), None, None, None


def cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    dtype = product_dtype(query.dtype, "cpu")
    return _CpuAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype), tree, scale, window).to(query.dtype)
