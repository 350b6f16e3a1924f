"""Tells a stock model's layers which tokens a pass reads. It travels as a keyword, since passes may overlap."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

KEYWORD = "token_reading"
_current = threading.local()  # the rows of the layer that this thread is in


class Reading:
    def __init__(self, reads: Tensor, rows: Tensor | None, layers: Sequence[int]) -> None:
        self.reads, self.rows, self.layers = reads, rows, layers
        self.states: dict[int, Tensor] = {}  # what those layers gave, at the reads


def enable_reading(layers: nn.ModuleList) -> None:
    for number, layer in enumerate(layers, 1):
        layer.forward = partial(_run_layer, layer.forward, number)
    # After the last layer's keys and values, only the tokens that are read matter.
    for name, module in layers[-1].named_modules():
        if name in ("mlp", "self_attn.q_proj", "self_attn.o_proj"):
            module.forward = partial(_on_rows, module.forward)


def _run_layer(forward: Callable[..., Any], number: int, *inputs: Any, **options: Any) -> Any:
    reading: Reading | None = options.pop(KEYWORD, None)
    _current.rows = reading.rows if reading else None
    output = forward(*inputs, **options)
    if reading and number in reading.layers:
        reading.states[number] = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)[reading.reads]
    return output


def _on_rows(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if _current.rows is None:
        return forward(x)
    computed = forward(x.flatten(0, -2)[_current.rows])
    output = computed.new_zeros(x.shape[:-1].numel(), computed.shape[-1])
    return output.index_copy_(0, _current.rows, computed).view(*x.shape[:-1], -1)
