"""Attention over a token tree, registered with transformers so that stock models can use it.

Each branch's queries attend to its path, causally and aligned at the path's end.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torch.nn.attention.varlen import varlen_attn

from launcher.errors import UserError
from recipes.common.packing.tree_layout import TreeLayout

NAME = "token_tree"

# (queries, keys, values, layout, scale, sliding window); the tensors and the result are [tokens, heads, width]
Kernel = Callable[[Tensor, Tensor, Tensor, TreeLayout, float | None, int | None], Tensor]


def _repeat_heads(states_THD: Tensor, heads: int) -> Tensor:
    return states_THD if states_THD.shape[1] == heads else states_THD.repeat_interleave(heads // states_THD.shape[1], 1)


@cache
def _takes_grouped_heads(device: torch.device, dtype: torch.dtype) -> bool:
    """Of the fused CUDA kernels only flash attention does, which needs half precision and an Ampere card or newer."""
    return device.type != "cuda" or (dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8)


def branch_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """One SDPA call per branch, so nothing is spent on tokens of other texts."""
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


def stacked_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """One causal SDPA call per stack, since starting a call for a short branch costs more than its work."""
    stacks, outputs = tree.stacks, []
    query, key, value = (states.index_select(0, stacks.row_index) for states in (query, key, value))
    if not _takes_grouped_heads(query.device, query.dtype):
        key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    sizes, grouped = [count * length for count, length in stacks.shapes], key.shape != query.shape
    for shape, *stack in zip(stacks.shapes, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        q, k, v = (states.unflatten(0, shape).transpose(1, 2) for states in stack)
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, stacks.own_index)


def varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> Tensor:
    """All branches in one variable-length flash attention call."""
    key, value = (_repeat_heads(tree.along_paths(states), query.shape[1]) for states in (key, value))
    query_offsets, key_offsets = tree.offsets
    longest = max(tree.query_lengths), max(tree.key_lengths)
    span = (window - 1 if window else -1, 0)
    output = varlen_attn(query, key, value, query_offsets, key_offsets, *longest, scale=scale, window_size=span)
    assert isinstance(output, Tensor)
    return output


def gpu_kernel(name: str) -> Kernel:
    if name == "varlen":
        return checked(varlen_kernel)
    stacked, by_branch = checked(stacked_kernel), checked(branch_kernel)

    def run(query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: Any, window: Any) -> Tensor:
        return (stacked if tree.suits_stacks(window) else by_branch)(query, key, value, tree, scale, window)

    return run


def checked(kernel: Kernel) -> Kernel:
    """The kernel, with its first call compared against attention written out in fp32."""
    pending = True

    def run(*arguments: Any) -> Tensor:
        nonlocal pending
        output = kernel(*arguments)
        if pending:
            pending = False
            _compare_with_plain(output, *arguments)
        return output

    return run


@torch.no_grad()
def _compare_with_plain(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, scale: float | None, window: int | None
) -> None:
    key, value = tree.along_paths(key), tree.along_paths(value)
    lengths = (tree.query_lengths, tree.query_lengths, tree.key_lengths, tree.key_lengths)
    with torch.autocast(output.device.type, enabled=False):
        for got, q, k, v in zip(*map(torch.split, (output, query, key, value), lengths, strict=True), strict=True):
            got, q, k, v = (states[:, 0].float() for states in (got[-256:], q[-256:], k, v))  # the first head
            scores = q @ k.T * (scale or q.shape[-1] ** -0.5) + tree.mask(len(q), len(k), window, output.dtype)
            expected = scores.softmax(-1) @ v
            if (got - expected).norm() > 0.05 * expected.norm():
                raise UserError(
                    "The attention kernel disagrees with plain attention on this machine. "
                    "Use --model.attention sdpa, or --data.padding longest for the model's own attention."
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
