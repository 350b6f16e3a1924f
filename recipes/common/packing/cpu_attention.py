"""Tree attention on a CPU, written out for a few queries at a time.

torch's flash kernel multiplies in blocks that are too small for the CPU's matrix library, most of all in its backward
pass and in bf16. Here the heads that share a key make one product, and the backward pass computes the chances again.

Shapes: T tokens, H query heads, K key heads, G heads to a key, D width, Q a run's queries times G, S its keys.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.runtime.batching import micro_batches
from recipes.common.fused.projection import product_dtype
from recipes.common.packing.tree_layout import TreeLayout

MOST_QUERIES = 160


@dataclass(frozen=True)
class _Run:
    own: slice  # of the grouped queries
    seen: slice  # of the keys along paths
    mask: Tensor  # [queries, 1, keys], for the last keys; all queries see the earlier ones

    def chances(self, query_KTD: Tensor, key_KTD: Tensor, offsets_KT1: Tensor, scale: float) -> Tensor:
        own, seen = self.own, self.seen
        scores_KQS = torch.baddbmm(offsets_KT1[:, own], query_KTD[:, own], key_KTD[:, seen].mT, alpha=scale)
        scores_KQS.unflatten(1, (len(self.mask), -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        return scores_KQS.softmax(-1)


def _runs(tree: TreeLayout, group: int, window: int | None, dtype: torch.dtype) -> Iterator[_Run]:
    """A long branch is cut into equal runs, and short ones share a run."""
    queries, keys = np.array(tree.query_lengths), np.array(tree.key_lengths)
    reach = window if window and window < keys.max() else 0
    corners = tree.mask(MOST_QUERIES, MOST_QUERIES + reach, window, dtype)
    row_end = path_end = 0
    for branches in micro_batches(np.arange(len(keys)), keys, MOST_QUERIES):
        own, length = int(queries[branches].sum()), int(keys[branches].sum())
        row_start, path_start, row_end, path_end = row_end, path_end, row_end + own, path_end + length
        if len(branches) > 1:
            sees = torch.block_diag(*(corners[-queries[n] :, -keys[n] :] == 0 for n in branches))
            mask = torch.where(sees, 0, -torch.inf).to(dtype)[:, None]
            yield _Run(slice(row_start * group, row_end * group), slice(path_start, path_end), mask)
            continue
        size = math.ceil(own / math.ceil(own / MOST_QUERIES))
        for start in range(row_start, row_end, size):
            count = min(size, row_end - start)
            key_end = path_end - (row_end - start - count)
            seen = min(key_end - path_start, count + (window or length) - 1)
            mask = corners[-count:, None, -(seen if seen > (window or length) else count) :]
            yield _Run(slice(start * group, (start + count) * group), slice(key_end - seen, key_end), mask)


def _grouped(states_THD: Tensor, key_heads: int) -> Tensor:
    return states_THD.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _ungrouped(states_KTD: Tensor, tokens: int) -> Tensor:
    return states_KTD.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float, window: int | None
    ) -> Tensor:
        key_heads = key.shape[1]
        q, k, v = (_grouped(s, key_heads) for s in (query, tree.along_paths(key), tree.along_paths(value)))
        if (kind := (query.shape[1] // key_heads, window, q.dtype)) not in tree.runs:
            tree.runs[kind] = list(_runs(tree, *kind))
        ctx.runs, ctx.tree, ctx.scale = tree.runs[kind], tree, scale
        # A product adds its offset before it rounds. Less a token's score for itself, even large scores stay precise.
        own_TKG = torch.linalg.vecdot(query.unflatten(1, (key_heads, -1)), key[:, :, None])
        offsets_KT1 = _grouped(own_TKG.flatten(1)[..., None], key_heads).mul_(-scale)
        parts = [torch.bmm(run.chances(q, k, offsets_KT1, scale), v[:, run.seen]) for run in ctx.runs]
        output = _ungrouped(torch.cat(parts, 1), len(query))
        ctx.save_for_backward(q, key, value, output, offsets_KT1)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (q, key, value, output, offsets_KT1), tree, scale = ctx.saved_tensors, ctx.tree, ctx.scale
        means_TH1 = torch.linalg.vecdot(grad_output.float(), output.float()).neg_().to(q.dtype)[..., None]
        grad, means_KT1, k, v = (
            _grouped(s, len(q)) for s in (grad_output, means_TH1, tree.along_paths(key), tree.along_paths(value))
        )
        (grad_k, grad_v), parts = torch.zeros(2, *k.shape), []
        for run in ctx.runs:
            chances_KQS = run.chances(q, k, offsets_KT1, scale)
            grad_v[:, run.seen].add_(torch.bmm(chances_KQS.mT, grad[:, run.own]))
            slopes_KQS = torch.baddbmm(
                means_KT1[:, run.own], grad[:, run.own], v[:, run.seen].mT, beta=scale, alpha=scale
            ).mul_(chances_KQS)
            grad_k[:, run.seen].add_(torch.bmm(slopes_KQS.mT, q[:, run.own]))
            parts.append(torch.bmm(slopes_KQS, k[:, run.seen]))
        grad_key, grad_value = (tree.summed_over_paths(part.transpose(0, 1)) for part in (grad_k, grad_v))
        return _ungrouped(torch.cat(parts, 1), len(output)), grad_key, grad_value, None, None, None


def cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    dtype = torch.float32 if query.dtype == torch.float16 else product_dtype(query.dtype, "cpu")  # scores may overflow
    with torch.autocast("cpu", enabled=False):
        states = (part.to(dtype) for part in (query, key, value))
        return _CpuAttention.apply(*states, tree, scale or query.shape[-1] ** -0.5, window).to(query.dtype)
