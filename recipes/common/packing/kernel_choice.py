"""Choosing a GPU's attention kernel, and checking it before its first use against attention written out in fp32."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from launcher import console
from launcher.errors import UserError, first_line
from recipes.common.packing.attention import Kernel, branch_kernel, efficient_kernel, flash_kernel
from recipes.common.packing.tree_layout import TreeLayout
from recipes.common.packing.trees import Tree, pack

WIDEST_FLASH_HEAD = 256
type Heads = tuple[int, int, int]  # of queries, of keys, and their width


def uses_flash(dtype: torch.dtype, capability: int, width: int) -> bool:
    return dtype != torch.float32 and capability >= 8 and width <= WIDEST_FLASH_HEAD


def written_out(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float, window: int | None) -> Tensor:
    sees = np.zeros((len(query), len(query)), bool)
    for path in tree.paths:
        for position, token in enumerate(path):
            sees[token, path[: position + 1][-(window or len(path)) :]] = True
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(scale)
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(torch.from_numpy(~sees).to(query.device), -torch.inf).softmax(-1), value
    )


@torch.inference_mode(False)
@torch.enable_grad()
def check(kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: Heads) -> None:
    """Outputs and gradients on a small tree, with and without a window. Any NaN is the kernel's own."""
    tree = pack([np.r_[np.arange(shared), np.full(own, -own)] for shared, own in ((90, 70), (90, 9), (0, 20))])
    generator, scale, agreements = torch.Generator().manual_seed(0), heads[2] ** -0.5, []
    shapes = [(len(tree.tokens), count, heads[2]) for count in (heads[0], heads[0], heads[1], heads[1])]
    direction, *inputs = (torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes)
    query, key, value = inputs
    with torch.autocast(device.type, enabled=False):
        for window in (None, 32):
            ours = kernel(
                query.to(dtype), key.to(dtype), value.to(dtype), TreeLayout(tree, device), scale, window
            ).float()
            outputs = ours, written_out(query, key, value, tree, scale, window)
            ours, plain = (torch.cat([out, *torch.autograd.grad(out, inputs, direction)], 1) for out in outputs)
            agreements.append((ours - plain).norm() <= 0.05 * plain.norm())  # false for NaN
    if (~torch.stack(agreements)).any():
        raise UserError(
            "The attention kernel disagrees with plain attention on this machine. "
            "Use --model.attention sdpa, or --model.plain for the model's own attention."
        )


@cache
def gpu_kernel(name: str, device: torch.device, dtype: torch.dtype, heads: Heads) -> Kernel:
    kernel: Kernel = branch_kernel
    if name == "varlen" and heads[2] % 8 == 0:
        kernel = (
            flash_kernel
            if uses_flash(dtype, torch.cuda.get_device_capability(device)[0], heads[2])
            else efficient_kernel
        )
    try:
        check(kernel, device, dtype, heads)
    except NotImplementedError as error:
        console.warn(f"Attention takes one call per branch, which is slower: {first_line(error)[:100]}")
        check(kernel := branch_kernel, device, dtype, heads)
    return kernel
