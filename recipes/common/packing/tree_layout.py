"""What the attention kernels need to know of a token tree, on the device."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipes.common.packing.trees import Tree

STACK_LENGTHS = (32, 64, 128, 192, 256, 384, 512, 768, 1024)
MOST_STACK_GROWTH = 4  # stacked tokens per token of the row, which bounds the memory


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Stacks(NamedTuple):
    """Every branch's whole path, padded on the right, with paths of like length stacked."""

    shapes: list[tuple[int, int]]  # paths and length
    row_index: Tensor  # for each stacked token, its place in the row
    own_index: Tensor  # for each token of the row, its place in its own branch's path


class TreeLayout:
    """A tree's indices and masks on the device, built once and shared by all layers."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device = tree, device
        self.query_lengths, self.key_lengths = tree.branch_lengths, [len(path) for path in tree.branch_paths]
        shares = self.query_lengths != self.key_lengths
        self.key_index = to_device(np.concatenate(tree.branch_paths), device) if shares else None
        self.masks: dict[tuple[int, int, int | None], Tensor] = {}

    def along_paths(self, states_THD: Tensor) -> Tensor:
        return states_THD if self.key_index is None else states_THD.index_select(0, self.key_index)

    def summed_over_paths(self, states_THD: Tensor) -> Tensor:
        """The transpose of `along_paths`, for gradients."""
        if self.key_index is None:
            return states_THD
        return states_THD.new_zeros(len(self.tree.tokens), *states_THD.shape[1:]).index_add_(
            0, self.key_index, states_THD
        )

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (queries, keys, window) not in self.masks:
            key_positions = torch.arange(keys, device=self.device)
            behind = key_positions[keys - queries :, None] - key_positions
            hidden = (behind < 0) | (behind >= (window or keys))
            self.masks[queries, keys, window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self.masks[queries, keys, window]

    @cached_property
    def offsets(self) -> list[Tensor]:
        sums = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (self.query_lengths, self.key_lengths))
        return [to_device(offsets, self.device) for offsets in sums]

    def suits_stacks(self, window: int | None) -> bool:
        """Not where stacks would save no calls, or would repeat a shared prompt too many times."""
        if len(self.key_lengths) <= 2 or max(self.key_lengths) > min(STACK_LENGTHS[-1], window or np.inf):
            return False
        return bool(self._stack_lengths.sum() <= MOST_STACK_GROWTH * len(self.tree.tokens))

    @cached_property
    def _stack_lengths(self) -> np.ndarray:
        return np.array(STACK_LENGTHS)[np.searchsorted(STACK_LENGTHS, self.key_lengths)]

    @cached_property
    def stacks(self) -> Stacks:
        keys, own, padded = np.array(self.key_lengths), np.array(self.query_lengths), self._stack_lengths
        order, paths = np.argsort(padded, kind="stable"), self.tree.branch_paths
        # Padding repeats the last token. Causal attention hides it from the real ones.
        row_index = np.concatenate([paths[b].take(np.arange(padded[b]), mode="clip") for b in order])
        ends = (padded[order].cumsum() - padded[order])[order.argsort()] + keys
        own_index = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, own, strict=True)])
        shapes = [(count, length) for length, count in sorted(Counter(padded.tolist()).items())]
        return Stacks(shapes, to_device(row_index, self.device), to_device(own_index, self.device))
