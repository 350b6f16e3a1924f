"""From config, flags and hardware to the processes that this machine will run."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher import console
from launcher.errors import UserError
from launcher.launch import gpus
from launcher.launch.config import AccelerateConfig, load_config
from launcher.launch.gpus import Gpu
from launcher.launch.outer import Outer
from launcher.settings.base import LaunchSettings, Precision


@dataclass(frozen=True)
class Plan:
    processes: int = 1  # on this machine
    gpus: tuple[Gpu, ...] = ()  # one per process, and any spare ones after those; none on the CPU
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    cpu_asked: bool = False
    config_precision: Precision | None = None
    shard: bool = False
    reshard: bool = True  # drop a layer's gathered weights between its forward and backward passes
    offload: bool = False  # keep shards in main memory
    replicas: int = 1  # groups of ranks that each hold all shards
    memory_share: float = 1.0  # of what is free for a pass; it falls when sharded ranks run out of memory
    train_defaults: dict[str, Any] = field(default_factory=dict)  # what the config says about the --train flags
    note: str = ""
    machines: int = 1
    machine_rank: int = 0
    meeting_address: str | None = None  # host:port, for several machines
    store_is_served: bool = False

    def precision(self, requested: str | None) -> Precision:
        for name in ("fp32", "bf16", "fp16"):
            if name == (requested or self.config_precision):
                if name == "bf16" and any(gpu.capability and gpu.capability < 8 for gpu in self.gpus):
                    raise UserError("bf16 needs Ampere or newer GPUs. Pass --precision fp16 or auto.")
                return name
        if self.gpus:
            oldest = min(gpu.capability or 7 for gpu in self.gpus)
            return "bf16" if oldest >= 8 else "fp16" if oldest == 7 else "fp32"
        return "bf16" if cpu_multiplies("bf16") else "fp32"

    def show(self) -> None:
        if self.note:
            console.say(self.note)
        first = self.machine_rank * self.processes
        if self.gpus:
            rows = [(first + n, gpu.index, gpu.name, f"{gpu.free / 2**30:.1f} GiB") for n, gpu in enumerate(self.gpus)]
            console.show_table(["rank", "GPU", "name", "free memory"], rows)
        else:
            reason = "As asked" if self.cpu_asked else "No NVIDIA GPU on this host"
            console.say(f"{reason}: running {self.processes} rank(s) on the CPU, {self.threads} core(s) each.")

    @property
    def threads(self) -> int:
        return max(1, self.cores // self.processes)


def cpu_multiplies(precision: str) -> bool:
    """Whether this CPU has matrix instructions for a half precision; without them it is many times slower."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return bool(flags & {f"avx512_{precision}", f"amx_{precision}"})


def make_plan(settings: LaunchSettings, outer: Outer, *, one_process: bool = False) -> Plan:
    if settings.config:
        config = load_config(settings.config, outer.machines)
    else:
        config = load_config(outer.config_file, outer.flags | outer.machines)
    ids = settings.gpu_ids or config.gpu_ids
    cpu_asked = not settings.gpu_ids and (config.use_cpu or config.distributed_type == "MULTI_CPU")
    processes = _process_count(config, ids, overridden=bool(settings.gpu_ids))
    visible = outer.environment.get("CUDA_VISIBLE_DEVICES")
    chosen: list[Gpu] = []
    if not cpu_asked and (cards := gpus.inventory()):
        allowed = gpus.allocation(cards, visible)
        if allowed or ids:
            takes_all = ids == ("all",) or config.distributed_type != "NO"
            count = processes or (max(len(allowed), 1) if takes_all else 1)
            chosen = gpus.choose(ids or ("all",), count, allowed)
        else:
            cpu_asked = True  # an empty CUDA_VISIBLE_DEVICES
    if one_process:
        config = config.model_copy(update={"num_machines": 1, "machine_rank": 0})
    processes, sharding = 1 if one_process else len(chosen) or processes or 1, config.sharding
    ranks, replicas = processes * config.num_machines, sharding.replicas or config.num_machines
    if sharding.shards and sharding.shards * replicas != ranks and not one_process:
        raise UserError(
            f"parallelism_config asks for {replicas} x {sharding.shards} ranks, but there are {ranks}. Make them agree."
        )
    precision: Any = config.mixed_precision or sharding.precision
    return Plan(
        processes=processes,
        gpus=tuple(chosen),
        cpu_asked=cpu_asked,
        config_precision="fp32" if precision == "no" else precision,
        shard=sharding.shard and (ranks > replicas or sharding.offload),
        reshard=sharding.reshard,
        offload=sharding.offload,
        replicas=replicas,
        train_defaults=sharding.train,
        note=sharding.note,
        machines=config.num_machines,
        machine_rank=config.machine_rank,
        meeting_address=_meeting_address(config),
        store_is_served=outer.store_is_served,
    )


def _process_count(config: AccelerateConfig, ids: tuple[str, ...], *, overridden: bool) -> int | None:
    named = gpus.count_named(ids) if ids else None
    if overridden or config.num_processes is None:
        return named
    per_machine, rest = divmod(config.num_processes, config.num_machines)
    if rest:
        raise UserError(
            f"num_processes ({config.num_processes}) counts all machines, so it must be a multiple of "
            f"num_machines ({config.num_machines})."
        )
    if named not in (None, per_machine):
        raise UserError(
            f"gpu_ids names {named} GPU(s), but num_processes asks for {per_machine} on this machine. "
            "Make them agree, or pass --gpu_ids, which sets both."
        )
    return per_machine


def _meeting_address(config: AccelerateConfig) -> str | None:
    if config.num_machines == 1:
        return None
    if not config.main_process_ip or not config.main_process_port or config.machine_rank >= config.num_machines:
        raise UserError(
            "A run on several machines needs main_process_ip, main_process_port and a machine_rank below "
            "num_machines. Put them in the config, or give them to accelerate launch."
        )
    return f"{config.main_process_ip}:{config.main_process_port}"
