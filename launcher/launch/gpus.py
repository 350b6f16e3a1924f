"""Which GPUs there are, and which of them a run may use. Never starts CUDA."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml

from launcher.errors import UserError

PCI_DEVICES = Path("/sys/bus/pci/devices")
IDLE_SHARE = 0.9  # of a card's memory that must be free for auto:N to take it
USE_CPU = "To train on the CPU instead, pass --config accelerate_configs/cpu.yaml."


@dataclass(frozen=True)
class Gpu:
    index: int  # nvidia-smi's number
    uuid: str
    name: str
    free: int
    total: int
    capability: int | None  # major version of the compute capability, if the driver tells it


def inventory() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A scheduler's cgroup hides other jobs' cards this way, and a card may have fallen off the bus.
            with suppress(pynvml.NVMLError):
                gpus.append(_describe(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
        if pynvml.nvmlDeviceGetCount() and not gpus:
            raise UserError(f"This host has NVIDIA GPUs, but this process may use none. Check nvidia-smi. {USE_CPU}")
        return gpus
    except pynvml.NVMLError as error:
        if _has_nvidia_hardware():
            raise UserError(
                f"This host has NVIDIA GPUs, but their driver does not answer: {error}. "
                f"Check nvidia-smi; a container needs --gpus all. {USE_CPU}"
            ) from error
        return []


def _describe(index: int, handle: object) -> Gpu:
    def ask(query: Callable[[object], Any], otherwise: Any) -> Any:
        try:
            return query(handle)
        except pynvml.NVMLError_NotSupported:
            return otherwise

    memory, host = ask(pynvml.nvmlDeviceGetMemoryInfo, None), psutil.virtual_memory()
    free, total = (memory.free, memory.total) if memory else (host.available, host.total)  # it shares the host's
    uuid = ask(pynvml.nvmlDeviceGetUUID, str(index))  # CUDA_VISIBLE_DEVICES takes either
    major = ask(pynvml.nvmlDeviceGetCudaComputeCapability, [None])[0]
    return Gpu(index, uuid, ask(pynvml.nvmlDeviceGetName, "NVIDIA GPU"), free, total, major)


def _has_nvidia_hardware() -> bool:
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
        for device in PCI_DEVICES.glob("*")
    )


def allocation(gpus: Sequence[Gpu], visible: str | None) -> dict[int, Gpu]:
    """The cards that this process may use, by the id that names them."""
    if visible is None:
        return {gpu.index: gpu for gpu in gpus}
    allowed: list[Gpu] = []
    for entry in (entry.strip() for entry in visible.split(",")):
        if entry in ("", "-1", "NoDevFiles"):
            break
        found = [gpu for gpu in gpus if entry == str(gpu.index) or (not entry.isdigit() and gpu.uuid.startswith(entry))]
        if len(found) != 1 or found[0] in allowed:
            raise UserError(
                f"CUDA_VISIBLE_DEVICES={visible} has {entry}, which is repeated or is not one whole GPU of this host "
                "(MIG slices are not supported). Use numbers or UUIDs from nvidia-smi -L."
            )
        allowed += found
    return dict(enumerate(allowed))


def count_named(ids: Sequence[str]) -> int | None:
    """How many cards the ids ask for; None for `all`."""
    text = ",".join(ids)
    if text == "all":
        return None
    if automatic := re.fullmatch(r"auto:([1-9]\d*)", text):
        return int(automatic[1])
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise UserError(f"Cannot read the GPU ids {text!r}. Write 0 or 0,1 or all or auto:2.")
    if len(set(map(int, ids))) < len(ids):
        raise UserError(f"The GPU ids {text} repeat a card. Name each once.")
    return len(ids)


def choose(ids: Sequence[str], count: int, allowed: dict[int, Gpu]) -> list[Gpu]:
    if ids[0].isdigit():
        if missing := [name for name in ids if int(name) not in allowed]:
            choices = ", ".join(f"{name} (card {gpu.index})" for name, gpu in allowed.items()) or "none"
            raise UserError(
                f"There is no GPU {missing[0]} here. Ids count within CUDA_VISIBLE_DEVICES when that is set. "
                f"Available: {choices}. Change gpu_ids or pass --gpu_ids."
            )
        return [allowed[int(name)] for name in ids]
    idle_only = ids[0] != "all"
    candidates = [gpu for gpu in allowed.values() if not idle_only or gpu.free >= IDLE_SHARE * gpu.total]
    if len(candidates) < count:
        raise UserError(
            f"The run needs {count} {'idle ' if idle_only else ''}GPUs and finds {len(candidates)}. "
            "Ask for fewer, or name the cards with --gpu_ids."
        )
    freest = sorted(candidates, key=lambda gpu: -gpu.free)[:count]
    return [gpu for gpu in candidates if gpu in freest]
