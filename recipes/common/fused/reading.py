"""Tells a stock model's layers which tokens a pass reads. It travels as a keyword, since passes may overlap."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

KEYWORD = "token_reading"
_current = threading.local()  # the rows of the layer that this thread is in


class Reading:
    def __init__(self, reads: Tensor, rows: Tensor | None, layers: Sequence[int]) -> None:
        self.reads, self.rows, self.layers = reads, rows, layers
        self.states: dict[int, Tensor] = {}  # what those layers gave, at the reads


class Layer(nn.Module):
    """A decoder layer that can be read from, and that may recompute its activations instead of keeping them."""

    number: int
    recomputes = False

    def forward(self, *inputs: Any, **options: Any) -> Any:
        reading: Reading | None = options.pop(KEYWORD, None)
        stock = super().forward

        def run(*inputs: Any) -> Any:
            _current.rows = reading.rows if reading else None
            return stock(*inputs, **options)

        recomputes = self.recomputes and torch.is_grad_enabled()
        output = checkpoint(run, *inputs, use_reentrant=False) if recomputes else run(*inputs)
        if reading and self.number in reading.layers:
            hidden = output[0] if isinstance(output, tuple) else output
            reading.states[self.number] = hidden.flatten(0, -2)[reading.reads]
        return output


class OnReadRows(nn.Module):
    """After the last layer's keys and values, only the tokens that are read matter."""

    def forward(self, x: Tensor) -> Tensor:
        if _current.rows is None:
            return super().forward(x)
        computed = super().forward(x.flatten(0, -2)[_current.rows][None]).squeeze(0)
        output = computed.new_zeros(x.shape[:-1].numel(), computed.shape[-1])
        return output.index_copy_(0, _current.rows, computed).view(*x.shape[:-1], -1)
