"""The training loop: steps, validations, logging and checkpoints."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import torch
from accelerate.utils import broadcast

from launcher import console
from launcher.run_folder import CHECKPOINTS
from launcher.runtime.signals import deferred_signals, interrupted
from launcher.training import checkpoints
from launcher.training.optimizer import Optimizer
from launcher.training.progress import Progress
from launcher.training.run import Run
from launcher.training.schedule import Schedule
from launcher.training.sharding import is_sharded, reshard, shaped_like
from launcher.training.step import Stepper
from launcher.training.task import Task

FP16_SCALE = 2.0**16
SECONDS_WORTH_SAVING = 60


def train(task: Task, run: Run, start_metrics: dict[str, float] | None = None) -> dict[str, float]:
    """Train, and return the metrics of the weights that the model ends with.

    `start_metrics` are the validation metrics of the initial weights, which then compete for best.
    """
    return Loop(task, run, start_metrics or {}).train()


class Loop:
    def __init__(self, task: Task, run: Run, start_metrics: dict[str, float]) -> None:
        self.task, self.run, self.world, self.settings = task, run, run.world, run.settings.train
        self.schedule = Schedule(len(task.costs), run.settings.seed, self.settings)
        self.optimizer = Optimizer(task.model, self.settings, self.world)
        self.stepper = Stepper(task, self.world, self.schedule, self.optimizer)
        self.progress = Progress(loss_scale=FP16_SCALE if self.world.precision == "fp16" else 1.0)
        self.best_weights: dict[str, torch.Tensor] = {}  # on the CPU: each rank's shards, or the first rank's copy
        self.saved_at = time.monotonic()
        self._copy_from_main(
            weight for weight in task.model.parameters() if weight.requires_grad or not task.pretrained
        )
        self._copy_from_main(self._buffers().values())
        if run.checkpoint:
            self._resume()
        elif start_metrics:
            self._note_validation(start_metrics)

    def train(self) -> dict[str, float]:
        progress, settings, steps = self.progress, self.settings, self.schedule.steps
        cost_left = round(self.task.costs.sum() * (steps - progress.step) / self.schedule.steps_per_epoch)
        with deferred_signals() as request, console.Bar("Training", cost_left, self.task.unit) as bar:
            while progress.step < steps and progress.validations_since_best < (settings.patience or math.inf):
                cost_before = progress.cost
                row, (stop, save) = self.stepper.step(
                    progress, lambda: (request.number > 0, self._unsaved_for(60 * settings.save_minutes))
                )
                bar.advance(progress.cost - cost_before, self._status(row), force=progress.step in (1, steps))
                validation = self._validate() if self.schedule.validates_after(progress.step) else {}
                if validation or progress.step % settings.log_every == 0 or progress.step == steps:
                    self.run.log(progress.step, row | validation)
                if stop:
                    break
                if save or (settings.save_every and progress.step % settings.save_every == 0):
                    self._save()
            number = max(self.world.gather([request.number]))
            # The recipe may measure for a while before it saves the model.
            if number or self.world.from_main(lambda: self._unsaved_for(SECONDS_WORTH_SAVING)):
                self._save()
        if number:
            self.world.barrier()  # no rank may report the stop before the checkpoint is whole
            raise interrupted(number, f"Step {progress.step} is saved. {self.run.how_to_resume}")
        return self._conclude()

    def _status(self, row: dict[str, float]) -> str:
        figures = [f"{name} {row[f'train/{name}']:.4f}" for name in self.stepper.metrics if f"train/{name}" in row]
        return ", ".join([f"step {self.progress.step}/{self.schedule.steps}", *figures])

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Those that may differ between ranks or change in training, such as batch statistics."""
        return {} if self.task.pretrained else dict(self.task.model.named_buffers())

    def _copy_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.world.size > 1 else ():
            if not is_sharded(tensor):
                tensor.data.copy_(broadcast(tensor.data.contiguous()))

    def _validate(self) -> dict[str, float]:
        self.task.model.eval()
        self._copy_from_main(self._buffers().values())
        with torch.no_grad(), self.world.autocast(self.task.autocast):
            own = self.task.evaluate()
        reshard(self.task.model)
        metrics = self.world.from_main(lambda: own)  # ranks that disagreed would stop at different steps
        if "validation/loss" in metrics and self.progress.step < self.schedule.steps:
            console.say(f"Step {self.progress.step}: validation loss {metrics['validation/loss']:.4f}")
        self._note_validation(metrics)
        return metrics

    def _note_validation(self, metrics: dict[str, float]) -> None:
        if self.progress.note_validation(metrics) and self.settings.keep_best:
            for name, tensor in (self.optimizer.parameters | self._buffers()).items():
                self._keep_best(name, tensor)

    def _keep_best(self, name: str, value: torch.Tensor) -> None:
        like = self.optimizer.parameters.get(name, value)
        if is_sharded(like) or self.world.is_main:
            self.best_weights[name] = (
                (shaped_like(like, value) if is_sharded(like) else value).detach().to("cpu", copy=True)
            )

    def _conclude(self) -> dict[str, float]:
        progress = self.progress
        metrics = progress.latest | {"train/steps": progress.step}
        if progress.step < self.schedule.steps:
            console.say(f"Stopped early at step {progress.step}: the validation loss no longer falls.")
        if self.settings.keep_best and progress.best_step is not None:
            metrics |= progress.best | {"train/best_step": progress.best_step}
            if progress.best_step != progress.step:
                console.say(f"Keeping the weights of step {progress.best_step}, which had the lowest validation loss.")
                for name in self.world.from_main(lambda: list(self.best_weights)):
                    own = self.best_weights.get(name, torch.empty(0))
                    self._load(f"weight/{name}", own if is_sharded(own) else self.world.from_main(own.detach))
        if progress.skipped_steps:
            metrics["train/skipped_steps"] = progress.skipped_steps
        self.task.model.eval()
        rate = progress.cost / progress.seconds
        return metrics | {f"speed/{self.task.unit}_per_second": rate, "speed/train_seconds": progress.seconds}

    def _unsaved_for(self, seconds: float) -> bool:
        return time.monotonic() - self.saved_at > seconds

    def _save(self) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            yield from self.optimizer.state()
            yield from ((f"weight/{name}", value) for name, value in self._buffers().items())
            yield from ((f"best/{name}", value) for name, value in self.best_weights.items())

        self.progress.metrics_bytes = self.run.metrics_bytes
        folder, keep = self.run.folder / CHECKPOINTS, self.settings.keep_checkpoints
        checkpoints.save(folder, asdict(self.progress), tensors(), keep, self.world)
        self.saved_at = time.monotonic()

    def _load(self, entry: str, value: torch.Tensor) -> None:
        kind, _, name = entry.partition("/")
        if kind == "best":
            self._keep_best(name, value)
        elif name in self._buffers():
            self._buffers()[name].copy_(value)
        else:
            self.optimizer.load(entry, value)

    def _resume(self) -> None:
        assert self.run.checkpoint
        path, state = self.run.checkpoint
        self.progress = Progress(**state)
        for entry, value in checkpoints.load(path, self.world, self.optimizer.parameters):
            self._load(entry, value)
        console.say(f"Resuming after step {self.progress.step}.")
