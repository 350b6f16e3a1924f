"""A live training run: its folder, its log of metrics and its summary. Only the first rank writes."""

import json
import math
import operator
import os
import secrets
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
import yaml
from safetensors.torch import load_file

from launcher import console, run_folder
from launcher.errors import Stop, UserError
from launcher.run_folder import CHECKPOINTS, METRICS, MODEL, REPORT, SETTINGS
from launcher.runtime.cuda import peak_memory_gib
from launcher.runtime.world import World
from launcher.settings.base import RunSettings, flatten
from launcher.settings.parse import read_yaml
from launcher.storage import PARTIAL, atomic, finite, remove, remove_drafts
from launcher.training import checkpoints
from launcher.training.optimizer import trained_parameters
from launcher.training.tracking import Tracker

# These never change what is learned, so a resumed run may.
FREE_ON_RESUME = (
    *("wandb.", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.log_every"),
    *("train.save_every", "train.save_minutes", "train.keep_checkpoints"),
)


def show_settings(settings: RunSettings, world: World) -> None:
    console.say(yaml.safe_dump(settings.experiment() | {"precision": world.precision}, sort_keys=False))


class Run:
    """`inputs` fingerprints what settings only name, such as data and base weights; a resume must find them equal.

    `former_inputs` gives the fingerprints that an earlier release would have stored for the same inputs.
    """

    def __init__(
        self,
        settings: RunSettings,
        world: World,
        inputs: dict[str, str] | None = None,
        data: dict[str, Any] | None = None,
        former_inputs: Callable[[], dict[str, str]] = dict,
    ) -> None:
        assert settings.output_dir
        self.settings = settings.model_copy(update={"precision": world.precision})
        self.world, self.former_inputs = world, former_inputs
        self.home = self.folder = settings.output_dir  # they differ while this run is to replace another
        self.tracker = Tracker(world.accelerator)
        self.started = time.monotonic()
        self.summary: dict[str, Any] = {
            "status": "running",
            "processes": world.size,
            "gpus": [gpu.index for gpu in world.plan.gpus],
            "precision": world.precision,
            "wandb_id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
            "inputs": inputs or {},
            "data": data or {},
            "metrics": {},
        }
        self.checkpoint: tuple[Path, dict[str, Any]] | None = None
        self.metrics_bytes = 0
        self.side_metrics: dict[str, float] = {}  # from work outside the loop; they join the summary
        torch.manual_seed(settings.seed)

    def __enter__(self) -> Self:
        if self.world.is_main:
            self.lock = run_folder.lock(self.home)
        try:
            self.folder, finished, self.checkpoint = self.world.from_main(self._open)
            if finished:
                raise AlreadyFinished(f"{self.folder} has already finished.")
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None = None, *__: object) -> None:
        if self.world.is_main:
            self.tracker.finish({}, failed=True)  # does nothing after `finish`
            interrupted = isinstance(error, Stop) and error.status > 128
            if self.folder != self.home and not interrupted and not run_folder.holds_work(self.folder):
                remove(self.folder)
            self.lock.release()

    def _open(self) -> tuple[Path, bool, tuple[Path, dict[str, Any]] | None]:
        self.folder = run_folder.workplace(self.home, self.settings)
        remove_drafts(self.folder)
        earlier = run_folder.read_summary(self.folder)
        checkpoint = None
        if earlier:
            checkpoint = checkpoints.newest_whole(self.folder / CHECKPOINTS)
            if checkpoint or earlier["status"] == "finished" or self.folder != self.home:
                self._check_same_run(earlier)
            if earlier["status"] == "finished":
                return self.folder, True, None
            self.summary["wandb_id"] = earlier["wandb_id"]
        run_folder.write_summary(self.folder, self.summary)
        with atomic(self.folder / SETTINGS) as draft:
            draft.write_text(yaml.safe_dump(self.settings.experiment(), sort_keys=False))
        self.metrics_bytes = checkpoint[1]["metrics_bytes"] if checkpoint else 0
        with (self.folder / METRICS).open("ab") as file:
            self.metrics_bytes = min(self.metrics_bytes, file.tell())
            file.truncate(self.metrics_bytes)
        self.tracker.start(self.settings, self.folder, self.summary["wandb_id"])
        return self.folder, False, checkpoint

    @property
    def how_to_resume(self) -> str:
        instead = " in place of --overwrite" if self.settings.overwrite else ""
        return f"To go on, add --resume --output_dir {shlex.quote(str(self.home))}{instead}"

    def _check_same_run(self, earlier: dict[str, Any]) -> None:
        before, now = flatten(read_yaml(self.folder / SETTINGS)), flatten(self.settings.experiment())
        changes = [
            f"--{name} was {before[name]} and is now {value}"
            for name, value in now.items()
            if before.get(name, value) != value
            and not name.startswith((*FREE_ON_RESUME, *self.settings.FREE_ON_RESUME))
        ]
        changes = changes or [
            f"the {name} changed"
            for name, key in earlier["inputs"].items()
            if key != self.summary["inputs"].get(name) and key != self.former_inputs().get(name)
        ]
        if changes:
            raise UserError(f"Cannot resume {self.home}: {'; '.join(changes)}. Undo that, or use a new --output_dir.")

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Add a row to metrics.jsonl and to the trackers."""
        if self.world.is_main:
            row = {"step": step} | values
            with (self.folder / METRICS).open("a") as file:
                file.write(json.dumps(finite(row)) + "\n")
                self.metrics_bytes = file.tell()
            self.tracker.log(row)

    def history(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / METRICS).read_text().splitlines()]

    def save_model(self, model: torch.nn.Module, write: Callable[[Path, dict[str, torch.Tensor]], None]) -> None:
        """Every rank calls this. The first calls `write` with a folder and the trained parameters, whole."""
        parameters, trained = trained_parameters(model), dict[str, torch.Tensor]()
        if self.world.plan.shard:  # by way of the disk, since no machine may have the memory for all of them
            options: dict[str, Any] = {
                "dir": self.folder if self.world.is_main else None,
                "ignore_cleanup_errors": True,
            }
            with TemporaryDirectory(PARTIAL, ".model.", **options) as scratch:
                for path in checkpoints.write_whole(Path(scratch), parameters.items(), self.world):
                    trained |= load_file(path)  # mapped, which outlasts the file's name
        elif self.world.is_main:
            trained = {name: parameter.detach().cpu().contiguous() for name, parameter in parameters.items()}
        if not all(value.isfinite().all() for value in trained.values()):
            raise Stop("The trained weights are not finite, so they were not saved. Lower --train.learning_rate.")
        if self.world.is_main:
            with atomic(self.folder / MODEL) as draft:
                draft.mkdir()
                write(draft, trained)

    def _best_row(self, final: dict[str, float]) -> dict[str, float]:
        """One step's figures: that with the lowest validation loss or, if there is none, the best by the first goal."""
        rows = [final, *self.history()]
        for name, goal in {"validation/loss": "minimize", **self.settings.GOALS}.items():
            if measured := [row for row in rows if row.get(name) is not None and math.isfinite(row[name])]:
                return (min if goal == "minimize" else max)(measured, key=operator.itemgetter(name))
        return {}

    def finish(self, metrics: dict[str, float], **details: Any) -> None:
        """Write the summary, with `details` in it, and show the result."""
        if not self.world.is_main:
            self.folder = self.home
            return
        metrics = metrics | self.side_metrics | {"memory/peak_gib": peak_memory_gib(self.world.device)}
        best = {f"best/{name}": value for name, value in self._best_row(metrics).items() if name in self.settings.GOALS}
        self.summary |= details | {
            "status": "finished",
            "metrics": metrics,
            "best": best,
            "goals": dict(self.settings.GOALS),
        }
        self.summary |= {"seconds": time.monotonic() - self.started}
        if self.settings.wandb.upload_report and (self.folder / REPORT).exists():
            self.tracker.upload_page(self.folder / REPORT)
        counts = {f"data/{name}": value for name, value in self.summary["data"].items() if isinstance(value, int)}
        self.tracker.finish(metrics | best | counts, failed=False)
        run_folder.write_summary(self.folder, self.summary)
        if not self.settings.train.save_every:
            remove(self.folder / CHECKPOINTS)
        run_folder.promote_replacement(self.home)
        self.folder = self.home
        console.show_table(["result", "value"], console.rows_with_intervals(metrics))
        console.say(f"Saved in {self.folder}")
        if self.tracker.mode == "offline":
            console.say(f"wandb logged offline. To upload: wandb sync {shlex.quote(str(self.folder))}/wandb/offline-*")


class AlreadyFinished(Stop):
    """A requeued job may ask to resume a run that is done. That is no failure."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=0)
