"""Runs each contender in a process of its own, and measures it from outside."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from launcher.doctor.checks import product_rate
from launcher.launch.outer import Outer
from launcher.launch.plan import Plan, make_plan
from launcher.settings.base import LaunchSettings
from recipes.common.model.base_model import find_base_model
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class Timing:
    work: float  # seconds of training or scoring, without start-up
    process: float  # seconds from start to exit
    peak_gib: float  # on a GPU, what torch allocated; on the CPU, the sum of each process's peak resident memory
    details: dict[str, Any]


class Bench:
    """One device, one precision and one scratch folder for all contenders."""

    def __init__(self, arguments: argparse.Namespace, combine_peaks: Callable[[Iterable[int]], int] = sum) -> None:
        self.model, self.combine_peaks = arguments.model, combine_peaks
        self.peer_settings: dict[str, Any] = arguments.peer
        self.plan: Plan = make_plan(LaunchSettings(), Outer(dict(os.environ)))
        self.precision = self.plan.precision(arguments.precision)
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in self.plan.gpus)
        self.environment = os.environ | {"WANDB_MODE": "disabled"}
        device = self.plan.gpus[0].name if self.plan.gpus else f"{self.plan.cores} CPU cores"
        print(f"{self.model} in {self.precision} on {device}", flush=True)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def measure(self, *arguments: object, **variables: str) -> tuple[float, float, str]:
        """Seconds, peak resident GiB and output of a Python process."""
        with tempfile.TemporaryFile("w+") as log:
            started, peaks = time.perf_counter(), {}
            words, environment = [sys.executable, *map(str, arguments)], self.environment | variables
            process = psutil.Popen(words, stdout=log, stderr=log, env=environment)
            while process.poll() is None:
                with suppress(psutil.Error, OSError, IndexError):
                    for member in [process, *process.children(recursive=True)]:
                        status = Path(f"/proc/{member.pid}/status").read_text()
                        peaks[member.pid] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
                with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(0.2)
            seconds = time.perf_counter() - started
            log.seek(0)
            output = log.read()
        if process.returncode:
            raise RuntimeError(output[-3000:])
        return seconds, self.combine_peaks(peaks.values()) / 2**20, output

    def ours(self, recipe: str, *flags: object, cache: Path | None = None) -> Timing:
        run = self.new_folder()
        shared = ["--model.name", self.model, "--precision", self.precision, "--cache_dir", cache or self.new_folder()]
        seconds, peak, _ = self.measure("-m", recipe, *shared, "--output_dir", run, *flags)
        summary = json.loads((run / "summary.json").read_text())
        metrics = summary["metrics"]
        work = metrics.get("speed/train_seconds", 0) + metrics.get("speed/feature_seconds", 0)
        return Timing(work, seconds, metrics["memory/peak_gib"] if self.plan.gpus else peak, summary | {"run": run})

    def against_plain(self, recipe: str, *flags: object) -> None:
        """Three short steps, at a rate that moves the loss, beside those of the stock model."""
        steps = ["--train.max_steps", 3, "--train.batch_size", 4, "--train.learning_rate", 1e-3, "--train.log_every", 1]
        for name, mode in (("ours", []), ("plain", ["--model.plain"])):
            log = self.ours(recipe, *flags, *steps, *mode).details["run"] / "metrics.jsonl"
            rows = [json.loads(line) for line in log.read_text().splitlines()]
            print(
                f"  losses, {name}:", *(f"{row['train/loss']:.4f}" for row in rows if "train/loss" in row), flush=True
            )

    def show_share(self, tokens_per_second: float, *, backward: bool, logits: bool = False) -> None:
        """How much of the device's best matrix rate the frozen weights' products take up."""
        spec = BackboneSpec(find_base_model(self.model, None, self.folder), self.precision)
        counts = Footprint(spec, Plan()).counts
        rate = tokens_per_second * 2 * (1 + backward) * (counts.linear + counts.tables * logits)
        peak = product_rate(spec.dtype, torch.device("cuda" if self.plan.gpus else "cpu"))
        torch.cuda.empty_cache()
        print(f"  {tokens_per_second:,.0f} tokens/s: {rate / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s", flush=True)

    def command(self, *arguments: object) -> Timing:
        """One of our commands that makes no run, with an empty cache."""
        seconds, peak, _ = self.measure(*arguments, "--precision", self.precision, "--cache_dir", self.new_folder())
        return Timing(seconds, seconds, peak, {})

    def peer(self, function: str, launcher: Sequence[object] = (), ranks: int = 1, **options: Any) -> Timing:
        """Several `ranks` divide a CPU's cores, as our lanes do."""
        options = {"model": self.model, "precision": self.precision, "folder": str(self.new_folder())} | options
        added = {}
        if ranks > 1:
            launcher = ["-m", "torch.distributed.run", "--nproc_per_node", ranks]
            added = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": str(self.plan.cores // ranks)}
        words = *launcher, HERE / "peers.py", function, json.dumps(options, default=str)
        seconds, peak, output = self.measure(*words, **added)
        result = json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
        return Timing(result.get("seconds", seconds), seconds, result.get("gpu_gib") or peak, result)

    def fastest(self, function: str, candidates: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
        """The peer's fastest settings, tried on a small part of the data. A trainer also tries the device's aids."""

        def seconds(candidate: dict[str, Any]) -> float:
            try:
                taken = self.peer(function, **options, **candidate).work
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                taken = float("inf")
            print(f"  search, {function} {candidate}: {taken:.1f} s", flush=True)
            return taken

        if self.peer_settings:
            return self.peer_settings
        aids = self._aids(function)
        if len(candidates) == 1 and not aids:
            return candidates[0]
        least, best = min(((seconds(candidate), candidate) for candidate in candidates), key=lambda entry: entry[0])
        for aid in aids:
            if (taken := seconds(best | aid)) < least:
                least, best = taken, best | aid
        return best

    def _aids(self, function: str) -> list[dict[str, Any]]:
        if not function.endswith("trainer"):
            return []
        if not self.plan.gpus:
            return [{"ranks": 2}] * (self.plan.cores > 1)
        samplers = ("batch_rebalance", "group_by_length") if function == "reward_trainer" else ()
        return [{"sampling": name} for name in samplers] + [{"liger": True}] * bool(find_spec("liger_kernel"))


def parser(description: str | None) -> argparse.ArgumentParser:
    built = argparse.ArgumentParser(description=description)
    built.add_argument("--model", default=MODEL)
    built.add_argument("--precision", default="auto")
    built.add_argument("--peer", type=json.loads, default={}, help="JSON settings that a search found, to skip it")
    return built


def compare(title: str, amount: float, unit: str, ours: Timing, peer: Timing) -> None:
    print(
        f"{title}: {amount / ours.work:.2f} against {amount / peer.work:.2f} {unit}/s = {peer.work / ours.work:.2f}x; "
        f"whole process {ours.process:.0f} against {peer.process:.0f} s = {peer.process / ours.process:.2f}x; "
        f"peak {ours.peak_gib:.2f} against {peer.peak_gib:.2f} GiB",
        flush=True,
    )
