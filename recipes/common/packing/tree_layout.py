"""What the attention kernels need to know of a token tree, on the device."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.common.packing.trees import Tree


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class TreeLayout:
    """A tree's indices and masks on the device, built once and shared by all layers."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device = tree, device
        self.query_lengths, self.key_lengths = tree.branch_lengths, [len(path) for path in tree.branch_paths]
        self.longest = max(self.query_lengths), max(self.key_lengths)
        shares = self.query_lengths != self.key_lengths
        self.key_index = to_device(np.concatenate(tree.branch_paths), device) if shares else None
        self.masks: dict[tuple[int, int, int | None], Tensor] = {}
        self.runs: dict[Any, list[Any]] = {}  # the CPU kernel's, for each kind of layer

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
