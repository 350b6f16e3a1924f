"""Attention over a token tree, registered with transformers so that stock models can use it.

Each branch's queries attend to its path, causally and aligned at the path's end.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torch.nn.attention.varlen import varlen_attn

from launcher import private_apis
from recipes.common.packing.tree_layout import TreeLayout

NAME = "token_tree"

# (queries, keys, values, layout, scale, sliding window); the tensors and the result are [tokens, heads, width]
Kernel = Callable[[Tensor, Tensor, Tensor, TreeLayout, float | None, int | None], Tensor]


def _repeat_heads(states_THD: Tensor, heads: int) -> Tensor:
    return states_THD if states_THD.shape[1] == heads else states_THD.repeat_interleave(heads // states_THD.shape[1], 1)


def branch_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """One SDPA call per branch, for what the other kernels do not take."""
    # The fused kernel that takes masks does not take grouped heads.
    key, value = (_repeat_heads(tree.along_paths(states), query.shape[1]) for states in (key, value))
    branches = (query.split(tree.query_lengths), key.split(tree.key_lengths), value.split(tree.key_lengths))
    outputs = []
    for q, k, v in zip(*branches, strict=True):
        own, shared = len(q), len(k) - len(q)
        mask = None
        if (window and len(k) > window) or shared * 4 > own:
            mask = tree.mask(own, len(k), window, q.dtype)
        elif shared:  # a few idle queries in front buy the causal kernel, which skips masked blocks
            q = F.pad(q, (0, 0, 0, 0, shared, 0))
        q, k, v = (states.transpose(0, 1)[None] for states in (q, k, v))
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        output = output.squeeze(0).transpose(0, 1)
        outputs.append(output if len(output) == own else output[shared:])
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """All branches in one call, with the key heads as they are. Needs half precision, and Ampere or newer."""
    (query_offsets, key_offsets), span = tree.offsets, (window - 1 if window else -1, 0)
    arguments = query, tree.along_paths(key), tree.along_paths(value), query_offsets, key_offsets, *tree.longest
    output = varlen_attn(*arguments, scale=scale, window_size=span, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


def efficient_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """All branches in one call, for fp32 and Turing. This kernel knows no grouped heads."""
    key, value = (_repeat_heads(tree.along_paths(states), query.shape[1]) for states in (key, value))
    return private_apis.efficient_attention(
        query, key, value, tree.offsets, tree.longest, scale=scale, window_size=window
    )


def tree_attention(
    module: torch.nn.Module,
    query_BHTD: Tensor,
    key_BHTD: Tensor,
    value_BHTD: Tensor,
    attention_mask: Tensor | None,
    *,
    token_tree: TreeLayout,
    tree_kernel: Kernel,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding can leave queries and keys in fp32.
    query, key, value = (s.squeeze(0).transpose(0, 1).to(value_BHTD.dtype) for s in (query_BHTD, key_BHTD, value_BHTD))
    return tree_kernel(query, key, value, token_tree, scaling, sliding_window)[None], None
