"""The doctor's checks, inside the ranks."""

import time
from collections.abc import Callable
from functools import partial

import torch
lazy from bitsandbytes import functional

from launcher import console
from launcher.errors import Stop, first_line
from launcher.runtime.world import DTYPES, World
from launcher.settings.base import LaunchSettings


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
    """Floating-point operations per second in a large matrix product."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.randn(size, size, device=device).to(dtype)
    float(torch.nn.functional.linear(matrix, matrix)[0, 0])
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < 0.3:
        float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # reading a value waits for the device
        count += 1
    return 2 * size**3 * count / (time.perf_counter() - started)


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


def check_machine(_: LaunchSettings, world: World) -> None:
    checks: dict[str, Callable[[World], str]] = {"binding": _binding, "all-reduce": _all_reduce}
    checks |= {name: partial(_precision, name) for name in DTYPES}
    checks |= {f"{bits}bit": partial(_quantization, bits) for bits in (8, 4)}
    rows = []
    for name, check in checks.items():
        try:
            rows.append((world.rank, name, "ok", check(world)))
        except (Unhealthy, RuntimeError, ImportError) as error:
            rows.append((world.rank, name, "FAILED", first_line(error)))
    rows = world.gather(rows)
    console.show_table(["rank", "check", "result", "detail"], rows)
    console.say(f"torch {torch.__version__}. A run here would use {world.precision}.")
    needed = ("binding", "all-reduce", world.precision)
    if failed := [name for _, name, result, _ in rows if result != "ok" and name in needed]:
        raise Stop(f"The {failed[0]} check failed, so a run would not work here.")
