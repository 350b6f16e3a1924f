"""This rank's place among the others: its device, its precision, and what ranks tell each other."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, GradScalerKwargs
from accelerate.utils import broadcast_object_list, gather_object

from launcher import private_apis
from launcher.launch.plan import Plan
from launcher.runtime.cuda import bind
from launcher.runtime.passes import PassRunner
from launcher.runtime.watchdog import Watchdog
from launcher.settings.base import LaunchSettings, Precision, RunSettings

DTYPES = frozendict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)


@dataclass(frozen=True)
class World:
    plan: Plan
    precision: Precision
    accelerator: Accelerator
    memory_advice: str  # what the user can do when one example does not fit
    micro_batch_tokens: int | None = None  # if the user chose

    @property
    def rank(self) -> int:
        return int(self.accelerator.process_index)

    @property
    def local_rank(self) -> int:
        return int(self.accelerator.local_process_index)

    @property
    def size(self) -> int:
        return int(self.accelerator.num_processes)

    @property
    def is_main(self) -> bool:
        return bool(self.accelerator.is_main_process)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.accelerator.device
        return torch.device("cuda", self.local_rank) if device.type == "cuda" else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if enabled and (self.precision, self.device.type) == ("fp16", "cpu"):  # accelerate would compute in fp32
            return torch.autocast("cpu", torch.float16)
        return self.accelerator.autocast() if enabled else nullcontext()

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.accelerator.wait_for_everyone()

    def gather[T](self, items: list[T]) -> list[T]:
        """All ranks' items, on every rank, in rank order."""
        return list(gather_object(items))

    def from_main[T](self, compute: Callable[[], T]) -> T:
        """Compute on the first rank, and give every rank the result."""
        result: T = broadcast_object_list([compute() if self.is_main else None])[0]
        return result

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, since accelerate's `reduce` would hold every gradient twice."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def read(self, result: torch.Tensor) -> list[float]:
        """A collective's result. A GPU waits for the others only now, and in here the watchdog knows that it does."""
        return result.tolist()

    def map[T](
        self, compute: Callable[[np.ndarray], T], indices: np.ndarray, costs: np.ndarray
    ) -> list[tuple[np.ndarray, T]]:
        """Compute each example once over all ranks; every rank gets every (examples, result) pair, on the CPU."""
        return PassRunner(self.device, self).map(compute, indices, costs)


def join(
    plan: Plan, settings: LaunchSettings, store: Path | None = None, abort: Callable[[str], None] = print
) -> World:
    """Bind this process to its card, and meet the other ranks."""
    run = settings if isinstance(settings, RunSettings) else None
    precision, on_gpu = plan.precision(settings.precision), bool(plan.gpus) and not (run and run.dry_run)
    if on_gpu:
        bind(plan.gpus, int(os.environ.get("LOCAL_RANK", 0)))
    if (plan.processes * plan.machines > 1 or plan.shard) and not dist.is_initialized():
        _meet(plan, store, on_gpu, abort)
    private_apis.forget_accelerator_settings()
    accelerator = Accelerator(
        cpu=not on_gpu,
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[GradScalerKwargs(enabled=False)],  # it would drop a batch that overflows
    )
    return World(plan, precision, accelerator, settings.MEMORY_ADVICE, run.train.micro_batch_tokens if run else None)


def _meet(plan: Plan, path: Path | None, on_gpu: bool, abort: Callable[[str], None]) -> None:
    """accelerate adopts this process group. Its own would need a free port, even on one machine."""
    rank, size = int(os.environ.get("RANK", 0)), plan.processes * plan.machines

    def connect(serves: bool) -> dist.Store:
        if not plan.meeting_address:
            return dist.FileStore(str(path))
        host, _, port = plan.meeting_address.rpartition(":")
        return dist.TCPStore(host, int(port), is_master=serves, timeout=timedelta(minutes=15))

    dist.init_process_group(
        ("cuda:nccl,cpu:gloo" if plan.offload else "nccl") if on_gpu else "gloo",
        store=dist.PrefixStore("launcher", connect(rank == 0 and not plan.store_is_served)),
        rank=rank,
        world_size=size,
        timeout=timedelta(hours=12),  # the watchdog ends a job that cannot finish
        device_id=torch.device("cuda", torch.cuda.current_device()) if on_gpu else None,
    )
    Watchdog(connect(False), rank, size, plan.machines, abort).start()
