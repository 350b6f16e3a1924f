"""This rank's place among the others: its device, its precision, and what ranks tell each other."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, check_cuda_p2p_ib_support, gather_object

from launcher.errors import UserError
from launcher.launch.gpus import USE_CPU
from launcher.launch.plan import Plan
from launcher.runtime.heartbeat import watch_machines
from launcher.runtime.passes import Worker
from launcher.settings.base import Precision

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class World(Worker):
    def __init__(self, plan: Plan, precision: Precision, store: Path | None = None, *, dry: bool = False) -> None:
        super().__init__("cuda" if plan.gpus else "cpu")
        self.plan, self.precision, self.dtype, self.sharded = plan, precision, DTYPES[precision], plan.shard
        self.rank, self.size = int(os.environ.get("RANK", 0)), plan.processes * plan.machines
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.is_main = self.rank == 0
        on_gpu = bool(plan.gpus) and not dry
        if on_gpu:
            _bind(self.local_rank)
        if self.size > 1 and not dist.is_initialized():
            self._meet(store, on_gpu)
        self.accelerator = Accelerator(cpu=not on_gpu)
        self.device = torch.device("cuda", self.local_rank) if on_gpu else torch.device("cpu")

    def _meet(self, path: Path | None, on_gpu: bool) -> None:
        store: dist.Store
        if self.plan.meeting_address:
            host, _, port = self.plan.meeting_address.rpartition(":")
            serves = self.is_main and not self.plan.store_is_served
            store = dist.TCPStore(host, int(port), is_master=serves, timeout=timedelta(minutes=15))
        else:
            store = dist.FileStore(str(path), self.size)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("launcher", store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(hours=12),  # ranks may wait for a download or another run's features
            device_id=torch.device("cuda", self.local_rank) if on_gpu else None,
        )
        if self.plan.meeting_address and self.local_rank == 0:
            watch_machines(host, int(port), self.plan.machine_rank, self.plan.machines)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        half = enabled and self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def gather(self, items: list[T]) -> list[T]:
        return list(gather_object(items))

    def from_main(self, compute: Callable[[], T]) -> T:
        """Compute on the first rank, and give every rank the result."""
        result: T = broadcast_object_list([compute() if self.is_main else None])[0]
        return result

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def _bind(local_rank: int) -> None:
    try:
        torch.cuda.set_device(local_rank)
    except (AssertionError, AttributeError, RuntimeError) as error:
        cause = error if torch.version.cuda else f"torch {torch.__version__} is a build without CUDA"
        raise UserError(
            f"This host has GPUs, but torch cannot use them: {cause}. "
            f"Install a CUDA build of torch that suits the driver in nvidia-smi. {USE_CPU}"
        ) from error
    torch.cuda.reset_peak_memory_stats()  # a sweep's ranks run one trial after another
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, and nearly every text has a new one
    if not check_cuda_p2p_ib_support():  # RTX 40 cards on older drivers
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
