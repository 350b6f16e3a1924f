"""The doctor's checks, inside the ranks."""

import platform
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
lazy from bitsandbytes import functional

from launcher import console, run_folder
from launcher.doctor.command import DoctorSettings
from launcher.errors import Stop, UserError, first_line
from launcher.runtime.world import DTYPES, World
from launcher.storage import write_json

PACKAGES = ("reward-launcher", "torch", "transformers", "accelerate", "peft", "bitsandbytes")


class Unhealthy(Exception):
    pass


def _binding(world: World) -> str:
    if not world.plan.gpus:
        return f"CPU, {torch.get_num_threads()} thread(s)"
    wanted, got = world.plan.gpus[world.local_rank], str(torch.cuda.get_device_properties(world.device).uuid)
    if got not in wanted.uuid and not wanted.uuid.isdigit():
        raise Unhealthy(f"is on {got}, not on GPU {wanted.index}")
    return f"GPU {wanted.index}, {wanted.name}"


def _all_reduce(world: World) -> str:
    total = world.sum_(torch.full((2**20,), world.rank + 1.0, device=world.device))
    if not (total == world.size * (world.size + 1) / 2).all():
        raise Unhealthy("wrong sum")
    return f"right over {world.size} rank(s)"


def _relative_error(got: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    error = float((got.cpu().double() - expected).norm() / expected.norm())
    if not error < limit:
        raise Unhealthy(f"relative error {error:.2g}")
    return error


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """Floating-point operations per second, in the largest matrix product that is done in a moment."""
    rate = 0.0
    for size in (512, 1024, 2048, 4096, 8192):
        matrix, times = torch.randn(size, size, device=device).to(dtype), []
        for _ in range(3):
            started = time.perf_counter()
            float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # reading a value waits for the device
            times.append(time.perf_counter() - started)
        rate = max(rate, 2 * size**3 / min(times))
        if min(times) > 0.02:
            break
    return rate


def _precision(name: str, world: World) -> str:
    matrix = torch.randn(128, 128, dtype=torch.float64)
    ours = matrix.to(world.device, DTYPES[name])
    _relative_error(ours @ ours, matrix @ matrix, 0.02)
    return f"{product_rate(DTYPES[name], world.device) / 1e9:,.0f} GFLOP/s"


def _quantization(bits: int, world: World) -> str:
    matrix = torch.randn(128, 128).half().to(world.device)
    if bits == 8:
        restored = functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(matrix)[:2])
    else:
        restored = functional.dequantize_4bit(*functional.quantize_4bit(matrix, quant_type="nf4"))
    return f"weights within {_relative_error(restored, matrix.cpu().double(), 0.02 if bits == 8 else 0.15):.1%}"


def _object_collectives(world: World) -> str:
    if world.gather([world.rank]) != list(range(world.size)) or world.from_main(lambda: world.rank) != 0:
        raise Unhealthy("wrong order")
    return "in rank order"


def _run(name: str, check: Callable[[], Any], world: World) -> dict[str, Any]:
    try:
        return {"rank": world.rank, "check": name, "ok": True, "detail": check()}
    except (Unhealthy, RuntimeError, ImportError, UserError) as error:
        return {"rank": world.rank, "check": name, "ok": False, "detail": first_line(error)}


def _machine(world: World) -> dict[str, Any]:
    """No names of hosts, users or folders, since the file is meant to be shared."""
    cards = [
        {"id": gpu.index, "name": gpu.name, "capability": gpu.capability, "gib": gpu.total / 2**30}
        for gpu in world.plan.gpus
    ]
    versions = {name: found[0].version for name in PACKAGES if (found := [*metadata.distributions(name=name)])}
    versions |= {"python": platform.python_version(), "cuda": str(torch.version.cuda), "system": platform.platform()}
    return {
        "ranks": world.size,
        "cores": world.plan.cores,
        "gpus": cards,
        "precision": world.precision,
        "versions": versions,
    }


def check_machine(settings: DoctorSettings, world: World) -> None:
    basic = {"binding": _binding, "all-reduce": _all_reduce, "gather and broadcast": _object_collectives}
    basic |= {name: partial(_precision, name) for name in DTYPES}
    basic |= {f"{bits}bit": partial(_quantization, bits) for bits in (8, 4)}
    results = [_run(name, partial(check, world), world) for name, check in basic.items()]
    needed = ["binding", "all-reduce", "gather and broadcast", world.precision]
    providers = metadata.entry_points(group="launcher.checks") if settings.full else ()
    if settings.full and not providers:
        raise UserError("--full needs this package installed, since its recipes provide the checks. Run: pip install .")
    for provider in providers:
        with tempfile.TemporaryDirectory() as scratch:
            own = provider.load()(world, Path(scratch))
            results += [_run(name, check, world) for name, check in own.items()]
        needed += own
    results = world.gather(results)
    rows = [(r["rank"], r["check"], "ok" if r["ok"] else "FAILED", _shown(r["detail"])) for r in results]
    console.show_table(["rank", "check", "result", "detail"], rows)
    console.say(f"torch {torch.__version__}. A run here would use {world.precision}.")
    output = settings.output or (run_folder.new_name("doctor").with_suffix(".json") if settings.full else None)
    if output and world.is_main:
        write_json(output, {"format_version": 1, "machine": _machine(world), "checks": results})
        console.say(f"Saved in {output}")
    world.barrier()
    if failed := [result["check"] for result in results if not result["ok"] and result["check"] in needed]:
        raise Stop(f"The check `{failed[0]}` failed, so runs that need it would not work here.")


def _shown(detail: Any) -> str:
    return (
        ", ".join(f"{name} {console.number(v)}" for name, v in detail.items())
        if isinstance(detail, dict)
        else str(detail)
    )
