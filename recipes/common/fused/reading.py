"""Tells a stock model's layers which tokens a pass reads. It is kept per thread, since passes may overlap."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_current = threading.local()  # this thread's Reading


@dataclass(frozen=True)
class Reading:
    reads: Tensor
    rows: Tensor | None
    layers: Sequence[int]  # whose states are wanted
    recomputed: int  # this many of the first layers recompute their activations
    states: dict[int, Tensor] = field(default_factory=dict)  # what the layers gave, at the reads

    @contextmanager
    def active(self) -> Iterator[None]:
        before, _current.reading = getattr(_current, "reading", None), self
        try:
            yield
        finally:
            _current.reading = before


@contextmanager
def _fetched(layer: nn.Module, device: torch.device) -> Iterator[None]:
    parked = {weight: weight.data for weight in layer.parameters()}
    try:
        for weight, data in parked.items():
            weight.data = data.to(device, non_blocking=True)
        yield
    finally:
        for weight, data in parked.items():
            weight.data = data


class Layer(nn.Module):
    """A decoder layer that can be read from, and that may recompute its activations instead of keeping them."""

    number: int
    parked = False  # its weights wait on another device, and come only for its own work

    def forward(self, *inputs: Any, **options: Any) -> Any:
        reading: Reading | None = getattr(_current, "reading", None)
        stock = super().forward

        def run(*inputs: Any) -> Any:
            with reading.active() if reading else nullcontext():  # recomputing happens later, maybe on another thread
                return stock(*inputs, **options)

        recomputes = reading and self.number <= reading.recomputed and torch.is_grad_enabled()
        with _fetched(self, inputs[0].device) if self.parked else nullcontext():
            output = (
                checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False) if recomputes else run(*inputs)
            )
        if reading and self.number in reading.layers:
            hidden = output[0] if isinstance(output, tuple) else output
            reading.states[self.number] = hidden.flatten(0, -2)[reading.reads]
        return output


class OnReadRows(nn.Module):
    """After the last layer's keys and values, only the tokens that are read matter."""

    def forward(self, x: Tensor) -> Tensor:
        rows = getattr(getattr(_current, "reading", None), "rows", None)
        if rows is None:
            return super().forward(x)
        computed = super().forward(x.flatten(0, -2)[rows][None]).squeeze(0)
        output = computed.new_zeros(x.shape[:-1].numel(), computed.shape[-1])
        return output.index_copy_(0, rows, computed).view(*x.shape[:-1], -1)
