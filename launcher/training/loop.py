"""The training loop.

A step's examples depend only on the seed and the step's number. Ranks and forward passes add up summed losses, and
the division by the count comes last, so neither the number of ranks nor the token budget changes the result.
"""

import math
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from launcher import console
from launcher.errors import Stop
from launcher.run_folder import CHECKPOINTS
from launcher.runtime.passes import Pass
from launcher.runtime.signals import StopRequest, deferred_signals, interrupted
from launcher.training import checkpoints
from launcher.training.optimizer import Optimizer
from launcher.training.run import Run, peak_memory_gib
from launcher.training.schedule import Schedule
from launcher.training.sharding import whole
from launcher.training.task import Task

FP16_SCALE = 2.0**16
FP16_GROWTH_STEPS = 500
MAX_SKIPS_IN_A_ROW = 5
SECONDS_WORTH_SAVING = 60


@dataclass
class Progress:
    """Beside the tensors, all that a checkpoint needs. The random state follows from the seed and the step."""

    step: int = 0
    loss_scale: float = 1.0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    best_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    validations_since_best: int = 0
    cost: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0


@dataclass(frozen=True)
class Prepared:
    step: int
    token_budget: int
    passes: list[Pass]
    first_batch: Any


def train(task: Task, run: Run, start_metrics: dict[str, float] | None = None) -> dict[str, float]:
    """Train, and return the metrics of the weights that the model ends with.

    `start_metrics` are the validation metrics of the initial weights, which then compete for best.
    """
    return Loop(task, run).train(start_metrics or {})


class Loop:
    def __init__(self, task: Task, run: Run) -> None:
        self.task, self.run, self.world, self.settings = task, run, run.world, run.settings.train
        self.schedule = Schedule(len(task.costs), run.settings.seed, self.settings)
        self.optimizer = Optimizer(task.model, self.settings, self.world)
        self.progress = Progress(loss_scale=FP16_SCALE if self.world.precision == "fp16" else 1.0)
        self.best_weights: dict[str, torch.Tensor] = {}  # on the first rank
        self.saved_at = time.monotonic()
        self.ahead: Prepared | None = None

    def train(self, start_metrics: dict[str, float]) -> dict[str, float]:
        if self.run.checkpoint:
            self._resume()
        elif start_metrics:
            self._note_validation(start_metrics)
        progress, steps = self.progress, self.schedule.steps
        cost_left = round(self.task.costs.sum() * (steps - progress.step) / self.schedule.steps_per_epoch)
        with deferred_signals() as request, console.Bar("Training", cost_left, self.task.unit) as bar:
            while progress.step < steps and not self._out_of_patience():
                cost_before = progress.cost
                row, stop, time_to_save = self._step(request)
                note = [f"{name} {row[f'train/{name}']:.4f}" for name in self.task.metrics if f"train/{name}" in row]
                note.insert(0, f"step {progress.step}/{steps}")
                bar.advance(progress.cost - cost_before, ", ".join(note), force=progress.step in (1, steps))
                validation = self._validate() if self.schedule.validates_after(progress.step) else {}
                if validation or progress.step % self.settings.log_every == 0 or progress.step == steps:
                    self.run.log(progress.step, row | validation)
                save_every = self.settings.save_every
                if stop:
                    break
                if time_to_save or (save_every and progress.step % save_every == 0):
                    self._save()
            number = max(self.world.gather([request.number]))
            # The recipe may measure for a while before it saves the model.
            if number or self.world.from_main(lambda: time.monotonic() - self.saved_at > SECONDS_WORTH_SAVING):
                self._save()
        if number:
            self.world.gather([None])  # no rank may report the stop before the checkpoint is whole
            folder = shlex.quote(str(self.run.folder))
            raise interrupted(number, f"Step {progress.step} is saved. To go on, add --resume --output_dir {folder}")
        return self._conclude()

    def _step(self, request: StopRequest) -> tuple[dict[str, float], bool, bool]:
        """One optimizer step. Returns its metrics, and what any rank asks for: a stop, or a checkpoint."""
        progress, started = self.progress, time.monotonic()
        examples = self.schedule.batch(progress.step)
        costs = self.task.costs[examples]
        scale_before = progress.loss_scale
        while True:
            weight = progress.loss_scale / len(examples)
            sums = self.world.within_memory(lambda: self._accumulate(weight), costs)  # noqa: B023
            squares = self.optimizer.reduce()
            time_to_save = time.monotonic() - self.saved_at > 60 * self.settings.save_minutes
            wishes = torch.stack([squares.new_full((), wish) for wish in (request.number, time_to_save)])
            totals = self.world.sum_(torch.cat([sums.flatten(), squares[None], wishes]))
            if progress.step + 1 < self.schedule.steps:
                with suppress(torch.OutOfMemoryError):  # the next step would meet it again, and lower the budget
                    self.ahead = self._prepare(progress.step + 1)  # while a GPU is still busy with this step
            *sum_count, squared_norm, stop_votes, save_votes = totals.tolist()  # the step's one wait for the device
            finite = math.isfinite(sum_count[0] + squared_norm)
            if finite or progress.loss_scale <= 1 or not math.isfinite(sum_count[0]):
                break
            progress.loss_scale /= 4  # fp16 overflowed: repeat the step rather than lose its examples
        row = {
            f"train/{name}": total / count
            for name, total, count in zip(self.task.metrics, sum_count[::2], sum_count[1::2], strict=True)
            if count
        }
        factor = 1 / (weight * max(sum_count[1], 1e-9))
        norm, learning_rate = math.sqrt(squared_norm) * factor, self.schedule.learning_rate(progress.step)
        if finite:
            self.optimizer.step(factor, norm, learning_rate)
            progress.skips_in_a_row = 0
        else:
            progress.loss_scale = scale_before
            self._skip()
        progress.step += 1
        if self.world.precision == "fp16" and progress.step % FP16_GROWTH_STEPS == 0:
            progress.loss_scale *= 2
        seconds = time.monotonic() - started
        progress.cost += int(costs.sum())
        progress.seconds += seconds
        row |= {
            "train/epoch": progress.step / self.schedule.steps_per_epoch,
            "train/learning_rate": learning_rate,
            "train/grad_norm": norm,
            f"speed/{self.task.unit}_per_second": float(costs.sum() / seconds),
            "memory/peak_gib": peak_memory_gib(self.world.device),
        }
        return row, stop_votes > 0, save_votes > 0

    def _seed(self, step: int, *purpose: int) -> None:
        sequence = np.random.SeedSequence([self.run.settings.seed, step, self.world.rank, *purpose])
        seed = int(sequence.generate_state(1)[0])
        # torch.manual_seed records a stack trace for each idle backend, which takes as long as a linear head's step.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _prepare(self, step: int) -> Prepared:
        passes = self.world.passes(self.schedule.batch(step), self.task.costs)
        self._seed(step, 1)  # a random collator gives the same batch whether or not it ran ahead
        return Prepared(step, self.world.token_budget, passes, self.task.collate(passes[0].indices) if passes else None)

    def _accumulate(self, weight: float) -> torch.Tensor:
        """Backpropagate this rank's share. Returns (sum, count) for each of the task's metrics."""
        step, ahead, self.ahead = self.progress.step, self.ahead, None
        wanted = step, self.world.token_budget
        prepared = ahead if ahead and (ahead.step, ahead.token_budget) == wanted else self._prepare(step)
        self._seed(step)
        self.task.model.train()
        self.optimizer.zero()
        nothing = torch.zeros(len(self.task.metrics), 2, dtype=torch.float64, device=self.world.device)

        def work(one: Pass) -> torch.Tensor:
            batch = prepared.first_batch if one is prepared.passes[0] else self.task.collate(one.indices)
            with self.world.autocast(self.task.autocast):
                results = self.task.loss(batch)
            backward = self.optimizer.backward_aside if one.lane == 2 else self.world.accelerator.backward
            backward(results["loss"][0] * (weight * one.counts))
            sums = nothing.clone()
            for name, (total, count) in results.items() if one.counts else ():
                sums[self.task.metrics.index(name), 0] += total.detach()
                sums[self.task.metrics.index(name), 1] += count
            return sums

        return sum(self.world.run_passes(work, prepared.passes), nothing)

    def _skip(self) -> None:
        progress = self.progress
        progress.skipped_steps += 1
        progress.skips_in_a_row += 1
        console.say(f"Step {progress.step + 1} was skipped: its loss or gradient is not finite.")
        if progress.skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.schedule.steps):
            raise Stop(
                f"The loss or gradient was not finite in {progress.skips_in_a_row} steps in a row. "
                "Lower --train.learning_rate, or use --precision bf16 or fp32."
            )

    def _validate(self) -> dict[str, float]:
        self.task.model.eval()
        with torch.no_grad(), self.world.autocast(self.task.autocast):
            metrics = self.task.evaluate()
        if "validation/loss" in metrics and self.progress.step < self.schedule.steps:
            console.say(f"Step {self.progress.step}: validation loss {metrics['validation/loss']:.4f}")
        self._note_validation(metrics)
        return metrics

    def _note_validation(self, metrics: dict[str, float]) -> None:
        progress = self.progress
        progress.latest = metrics
        if "validation/loss" not in metrics:
            return
        if not metrics["validation/loss"] < progress.best.get("validation/loss", math.inf):
            progress.validations_since_best += 1
            return
        progress.best, progress.best_step, progress.validations_since_best = metrics, progress.step, 0
        for name, parameter in self.optimizer.parameters.items() if self.settings.keep_best else ():
            value = whole(parameter)
            if self.world.is_main:
                self.best_weights[name] = value.to("cpu", copy=True)

    def _out_of_patience(self) -> bool:
        return self.progress.validations_since_best >= (self.settings.patience or math.inf)

    def _conclude(self) -> dict[str, float]:
        progress = self.progress
        metrics = progress.latest | {"train/steps": progress.step}
        if progress.step < self.schedule.steps:
            console.say(f"Stopped early at step {progress.step}: the validation loss no longer falls.")
        if self.settings.keep_best and progress.best_step is not None:
            metrics |= progress.best | {"train/best_step": progress.best_step}
            if progress.best_step != progress.step:
                console.say(f"Keeping the weights of step {progress.best_step}, which had the lowest validation loss.")
                for name in self.optimizer.parameters:
                    self.optimizer.load(f"weight/{name}", self.world.from_main(lambda: self.best_weights[name]))  # noqa: B023
        if progress.skipped_steps:
            metrics["train/skipped_steps"] = progress.skipped_steps
        self.task.model.eval()
        rate = progress.cost / progress.seconds
        return metrics | {f"speed/{self.task.unit}_per_second": rate, "speed/train_seconds": progress.seconds}

    def _save(self) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            yield from self.optimizer.state()
            yield from ((f"best/{name}", value) for name, value in self.best_weights.items())

        self.progress.metrics_bytes = self.run.metrics_bytes
        folder, keep = self.run.folder / CHECKPOINTS, self.settings.keep_checkpoints
        checkpoints.save(folder, asdict(self.progress), tensors(), keep, self.world)
        self.saved_at = time.monotonic()

    def _resume(self) -> None:
        assert self.run.checkpoint
        path, state = self.run.checkpoint
        self.progress = Progress(**state)
        for name, value in checkpoints.load(path, self.world):
            if not name.startswith("best/"):
                self.optimizer.load(name, value)
            elif self.world.is_main:
                self.best_weights[name.removeprefix("best/")] = value.clone()
        console.say(f"Resuming after step {self.progress.step}.")
