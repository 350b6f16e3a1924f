"""This rank's place among the others: its device, its precision, and work divided between ranks."""

import gc
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, check_cuda_p2p_ib_support, gather_object, send_to_device

from launcher import console
from launcher.errors import MEMORY_ADVICE, UserError
from launcher.launch.gpus import USE_CPU
from launcher.launch.plan import Plan
from launcher.settings.base import Precision
from launcher.training import lanes
from launcher.training.heartbeat import watch_machines
from launcher.training.schedule import balance, micro_batches

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOKEN_BUDGETS = {"cuda": 8192, "cpu": 1024}  # tokens a pass, until the model's size is known


@dataclass(frozen=True)
class Pass:
    indices: np.ndarray
    lane: int = 0  # 1 and 2 run at the same time, after 0
    counts: bool = True  # sharded layers need every rank in every pass, so a rank that is done makes idle ones


class World:
    def __init__(self, plan: Plan, precision: Precision, store: Path | None = None, *, dry: bool = False) -> None:
        self.plan, self.precision, self.dtype = plan, precision, DTYPES[precision]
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
        self.token_budget = TOKEN_BUDGETS["cuda" if plan.gpus else "cpu"]
        self.two_lanes = False  # set by a recipe whose passes may run on two threads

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
        """All ranks' items, on every rank, in rank order."""
        return list(gather_object(items))

    def from_main(self, compute: Callable[[], T]) -> T:
        """Compute on the first rank, and give every rank the result."""
        result: T = broadcast_object_list([compute() if self.is_main else None])[0]
        return result

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def passes(self, indices: np.ndarray, costs: np.ndarray) -> list[Pass]:
        """This rank's forward passes over its share of the examples."""
        shares, budget = balance(indices, costs, self.size), self.token_budget
        parts = lanes.divide(shares[self.rank], costs, budget) if self.two_lanes else (shares[self.rank],)
        mine = [
            Pass(batch, lane)
            for lane, part in enumerate(parts)
            for batch in micro_batches(part, costs, budget // 2 if lane else budget)
        ]
        if self.plan.shard:
            most = max(len(micro_batches(share, costs, budget)) for share in shares)
            mine += [Pass(indices[[costs[indices].argmin()]], counts=False) for _ in range(most - len(mine))]
        return mine

    def run_passes(self, work: Callable[[Pass], T], passes: list[Pass]) -> list[T]:
        alone, first, second = ([one for one in passes if one.lane == lane] for lane in range(3))
        return [work(one) for one in alone] + (lanes.side_by_side(work, first, second) if first or second else [])

    def within_memory(self, work: Callable[[], T], costs: np.ndarray) -> T:
        """Run `work` over examples of these costs, with a lower token budget each time that memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the failed attempt's tensors
            if self.plan.shard:
                raise UserError(f"Out of GPU memory. Lower --train.micro_batch_tokens. {MEMORY_ADVICE}")
            if self.token_budget <= costs.min() or len(costs) == 1:
                raise UserError(f"Out of GPU memory on one example (up to {costs.max():,} tokens). {MEMORY_ADVICE}")
            self.token_budget = max(1, min(self.token_budget, int(costs.sum())) // 2)
            print(f"Rank {self.rank} ran out of memory; retrying with {self.token_budget:,} tokens a pass.", flush=True)
            release_memory()

    @torch.no_grad()
    def map(
        self,
        compute: Callable[[np.ndarray], T],
        indices: np.ndarray,
        costs: np.ndarray,
        bar: console.Bar | None = None,
    ) -> list[tuple[np.ndarray, T]]:
        """Compute each example once over all ranks; every rank gets every (examples, result) pair, on the CPU."""

        def work(one: Pass) -> T:
            result = compute(one.indices)
            if bar and one.counts:
                bar.advance(int(costs[one.indices].sum()) * self.size)
            return result

        def my_share() -> list[tuple[np.ndarray, T]]:
            passes = self.passes(indices, costs)
            # Copying only at the end lets the host prepare each pass while the GPU computes the one before.
            results = send_to_device(self.run_passes(work, passes), "cpu")
            return [(one.indices, result) for one, result in zip(passes, results, strict=True) if one.counts]

        return self.gather(self.within_memory(my_share, costs[indices])) if len(indices) else []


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


def release_memory() -> None:
    """Models hold reference cycles, so dropping one frees nothing until a collection."""
    gc.collect()
    torch.cuda.empty_cache()
