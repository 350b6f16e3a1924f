"""Every use of a library's private names. tests/launcher/test_private_apis.py fails by name when one changes."""

import atexit
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

lazy import datasets.builder
lazy import torch
lazy from accelerate.state import AcceleratorState
lazy from peft.tuners.lora import model as peft_lora
lazy from torch import Tensor


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def forget_accelerator_settings() -> None:
    """accelerate allows one precision a process, and a sweep's ranks run one trial after another."""
    AcceleratorState._reset_state()


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Sequence[Tensor], longest: Sequence[int], **options: Any
) -> Tensor:
    """torch's memory-efficient CUDA kernel over texts laid end to end, causal and aligned at each text's end."""
    states, causal_from_bottom_right = (query[None], key[None], value[None]), 2
    keeps_log_sums = torch.is_grad_enabled() and any(part.requires_grad for part in states)
    arguments = *states, None, *offsets, *longest, 0.0, causal_from_bottom_right, keeps_log_sums
    return torch.ops.aten._efficient_attention_forward(*arguments, **options)[0].squeeze(0)


def data_set_version(table: Any) -> str:
    """For a hub data set, this follows the revision and the split."""
    return str(table._fingerprint)


@contextmanager
def _replaced(module: Any, **names: Any) -> Iterator[None]:
    original = {name: getattr(module, name) for name in names}
    vars(module).update(names)
    try:
        yield
    finally:
        vars(module).update(original)


def peft_without_bitsandbytes() -> AbstractContextManager[None]:
    """peft imports it to look for quantised layers, which takes a second. If nothing else has, there are none."""
    if "bitsandbytes" in sys.modules:
        return nullcontext()
    return _replaced(peft_lora, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def datasets_without_space_check() -> AbstractContextManager[None]:
    """It takes a memory file system, which states no size, to be full. A full disk still fails, when written to."""
    return _replaced(datasets.builder, has_sufficient_disk_space=lambda *_, **__: True)


def wandb_config_column(panels: Any, name: str) -> Any:
    class FlatColumn(panels.ParallelCoordinatesPlotColumn):
        """The library takes a dot for nesting, and has no spelling for a config key with a dot in its name."""

        def _to_model(self) -> Any:
            return super()._to_model().model_copy(update={"accessor": f"config:{name}.value"})

    return FlatColumn(panels.Config(name), display_name=name)
