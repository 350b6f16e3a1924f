"""Taking over from an outer `accelerate launch` or `torchrun`.

Those never see `--config`, so they may have started too many processes, too few, or on the wrong cards. The first
process of each machine carries on with the user's original environment; the others leave.
"""

import argparse
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from launcher.errors import UserError

LAUNCHER = re.compile(r"(^|/)(accelerate|accelerate-launch|torchrun)$|^accelerate\.commands\.|^torch\.distributed\.")
LEAKED = re.compile(
    r"(ACCELERATE|FSDP|PARALLELISM_CONFIG|GROUP|ROLE|MASTER|TORCHELASTIC)_.*|(LOCAL_)?(RANK|WORLD_SIZE)"
    r"|(PMI|OMPI_COMM_WORLD|MV2_COMM_WORLD)_(LOCAL_)?(RANK|SIZE)"  # accelerate would take them for ours
)
OVERWRITTEN = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
DEEPSPEED_FLAGS = (
    *("zero_stage", "offload_optimizer_device", "offload_param_device", "deepspeed_config_file"),
    *("gradient_clipping", "gradient_accumulation_steps"),
)
PROCESS_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
CONFIG_FLAGS = (
    *("num_processes", "gpu_ids", "mixed_precision"),
    *("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
)


@dataclass(frozen=True)
class Outer:
    environment: dict[str, str]  # as the user had it
    config_file: str | None = None  # these two count only when the command has no --config
    flags: dict[str, Any] = field(default_factory=dict)
    machines: dict[str, Any] = field(default_factory=dict)  # where a launch over several machines put this one
    store_is_served: bool = False  # torchrun already listens at the meeting address
    copies: str | None = None  # the variable that says that a scheduler started this command several times

    def check_joined(self, machines: int) -> None:
        if self.copies and machines == 1:
            raise UserError(
                f"{self.copies} says that this is one of several processes, but each would train alone. Start one "
                "process per machine: under torchrun --nnodes, or with num_machines, machine_rank and main_process_ip "
                f"in the config. To train alone on purpose, unset {self.copies.partition('=')[0]}."
            )


def is_surplus_process() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


def inspect_outer(own_arguments: int) -> Outer:
    environment = {name: value for name, value in os.environ.items() if not LEAKED.fullmatch(name)}
    config_file: str | None = None
    flags: dict[str, Any] = {}
    parent = psutil.Process().parent()
    command = parent.cmdline() if parent else []
    program = next((word for word in command[:4] if LAUNCHER.search(word)), None)
    original = {} if "TORCHELASTIC_RUN_ID" in os.environ else dict(os.environ)
    if parent and program:
        original = parent.environ()
        for name in OVERWRITTEN:
            environment.pop(name, None)
            if name in original:
                environment[name] = original[name]
        if "accelerate" in Path(program).name:
            config_file, flags = accelerate_request(command[: len(command) - own_arguments])
        else:
            flags = {"num_processes": os.environ.get("WORLD_SIZE")}
    machines = {}
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        machines = {
            "num_machines": os.environ["GROUP_WORLD_SIZE"],
            "machine_rank": os.environ["GROUP_RANK"],
            "main_process_ip": os.environ["MASTER_ADDR"],
            "main_process_port": os.environ["MASTER_PORT"],
        }
    served = bool(machines) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    copies = (f"{name}={original[name]}" for name in PROCESS_COUNTS if original.get(name, "") not in ("", "0", "1"))
    return Outer(environment, config_file, flags, machines, served, next(copies, None))


def accelerate_request(command: list[str]) -> tuple[str | None, dict[str, Any]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in (*CONFIG_FLAGS, "config_file"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    parser.add_argument("--cpu", dest="use_cpu", action="store_true")
    for backend in ("fsdp", "deepspeed", "megatron_lm"):
        parser.add_argument(f"--use_{backend}", dest="distributed_type", action="store_const", const=backend)
    parser.add_argument("--multi_gpu", "--multi-gpu", dest="distributed_type", action="store_const", const="MULTI_GPU")
    for name in DEEPSPEED_FLAGS:
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", dest=f"deepspeed_config.{name}")
    for word in command:
        name = word.partition("=")[0].removeprefix("--")
        if word.startswith("--") and (section := re.match(r"fsdp|parallelism(?=.config)", name)):
            with suppress(argparse.ArgumentError):  # given twice
                parser.add_argument(f"--{name}", dest=f"{section[0]}_config.{name.replace('-', '_')}")
    flags: dict[str, Any] = {}
    for name, value in vars(parser.parse_known_args(command)[0]).items():
        group, _, key = name.rpartition(".")
        (flags.setdefault(group, {}) if group else flags)[key] = value
    if "gpu_ids" in flags:
        flags.setdefault("num_processes", None)
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    default = Path(os.environ.get("HF_HOME", cache / "huggingface")).expanduser() / "accelerate/default_config.yaml"
    return flags.pop("config_file", str(default) if default.is_file() else None), flags
