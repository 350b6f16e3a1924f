"""One optimizer step.

Ranks and micro-batches add up summed losses, and the division by the count comes last. So neither the number of ranks
nor the token budget changes the result.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher import console
from launcher.errors import Stop, UserError
from launcher.runtime.cuda import peak_memory_gib
from launcher.runtime.passes import Backward, MicroBatch, PassRunner
from launcher.runtime.world import World
from launcher.training.optimizer import Optimizer
from launcher.training.progress import Progress
from launcher.training.schedule import Schedule
from launcher.training.task import Task

FP16_GROWTH_STEPS = 500
MAX_SKIPS_IN_A_ROW = 5
type Votes = Callable[[], Sequence[bool]]  # what this rank asks of all; they travel with the step's sums


@dataclass(frozen=True)
class Totals:
    """Over all ranks."""

    sums: dict[str, tuple[float, float]]  # each metric's sum and count
    squared_norm: float  # of the gradients, which are those of the summed loss times `weight`
    weight: float
    votes: list[bool]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.sums["loss"][0] + self.squared_norm)


@dataclass(frozen=True)
class Prefetched:
    step: int
    budget: int
    micro_batches: list[MicroBatch]
    first_input: Any


class Stepper:
    def __init__(self, task: Task, world: World, schedule: Schedule, optimizer: Optimizer) -> None:
        self.task, self.world, self.schedule, self.optimizer = task, world, schedule, optimizer
        self.passes = task.passes or PassRunner(world.device, world)
        self.metrics = list(dict.fromkeys(world.gather(["loss", *task.metrics])))  # in one order on every rank
        self.loads = task.costs if task.loads is None else task.loads
        self.prefetched: Prefetched | None = None

    def step(self, progress: Progress, votes: Votes) -> tuple[dict[str, float], list[bool]]:
        """Take the next step, and note it in `progress`. Returns its metrics, and whether any rank cast each vote."""
        started, learning_rate = time.monotonic(), self.schedule.learning_rate(progress.step)
        cost = int(self.task.costs[self.schedule.batch(progress.step)].sum())
        self.task.begin_step(self.schedule.batch(progress.step))
        totals = self._gradients_without_overflow(progress, votes)
        factor = 1 / (totals.weight * max(totals.sums["loss"][1], 1e-9))
        norm = math.sqrt(totals.squared_norm) * factor
        if totals.finite:
            self.optimizer.step(factor, norm, learning_rate)
            progress.skips_in_a_row = 0
        else:
            self._skip(progress)
        seconds = time.monotonic() - started
        progress.step, progress.cost, progress.seconds = (
            progress.step + 1,
            progress.cost + cost,
            progress.seconds + seconds,
        )
        if self.world.precision == "fp16" and progress.step % FP16_GROWTH_STEPS == 0:
            progress.loss_scale *= 2
        row = {f"train/{name}": total / count for name, (total, count) in totals.sums.items() if count}
        return row | {
            "train/epoch": progress.step / self.schedule.steps_per_epoch,
            "train/learning_rate": learning_rate,
            "train/grad_norm": norm,
            f"speed/{self.task.unit}_per_second": cost / seconds,
            "memory/peak_gib": peak_memory_gib(self.world.device),
        }, totals.votes

    def _gradients_without_overflow(self, progress: Progress, votes: Votes) -> Totals:
        """When fp16 overflows, the step is repeated with a lower loss scale, rather than lose its examples."""
        scale = progress.loss_scale
        while not (totals := self._gradients(progress.step, scale, votes)).finite:
            if scale <= 1 or not math.isfinite(totals.sums["loss"][0]):
                return totals
            scale /= 4
        progress.loss_scale = scale
        return totals

    def _gradients(self, step: int, loss_scale: float, votes: Votes) -> Totals:
        examples = self.schedule.batch(step)
        # Near the loss's own count, so that the scale means the same for any batch.
        weight = loss_scale / (
            len(examples) if self.task.counts is None else max(int(self.task.counts[examples].sum()), 1)
        )
        sums = self.passes.within_memory(lambda: self._accumulate(step, weight), self.loads)
        squares = self.optimizer.reduce()
        totals = self.world.sum_(torch.cat([sums.flatten(), squares[None], *(sums.new_full([1], v) for v in votes())]))
        if step + 1 < self.schedule.steps:
            with suppress(torch.OutOfMemoryError):  # the next step would meet it again, and lower the budget
                self.prefetched = self._fetch(step + 1)  # while a GPU is still busy with this step
        values = iter(self.world.read(totals))  # the step's one wait for the device
        by_name = {name: (next(values), next(values)) for name in self.metrics}
        return Totals(by_name, next(values), weight, [count > 0 for count in values])

    def _accumulate(self, step: int, weight: float) -> torch.Tensor:
        """Backpropagate this rank's share. Returns (sum, count) for each metric."""
        fetched = self._fetch(step)
        self._seed(step)
        self.task.model.train()
        self.optimizer.zero()
        nothing = torch.zeros(len(self.metrics), 2, dtype=torch.float64, device=self.world.device)

        def work(batch: MicroBatch, backward: Backward) -> torch.Tensor:
            inputs = fetched.first_input if batch is fetched.micro_batches[0] else self.task.collate(batch.indices)
            with self.world.autocast(self.task.autocast):
                results = self.task.loss(inputs)
            if unknown := results.keys() - self.metrics:
                raise UserError(f"The task's loss returned `{min(unknown)}`. Add that name to its `metrics`.")
            backward(results["loss"][0] * (weight * batch.counts))
            sums = nothing.clone()
            for name, (total, count) in results.items() if batch.counts else ():
                sums[self.metrics.index(name), 0] += total.detach()
                sums[self.metrics.index(name), 1] += count
            return sums

        optimizer = self.optimizer
        return sum(
            self.passes.accumulate(work, fetched.micro_batches, optimizer.backward, optimizer.gradients), nothing
        )

    def _fetch(self, step: int) -> Prefetched:
        """A step's micro-batches, with the first one collated: those that were prefetched, if they still suit."""
        ready, self.prefetched = self.prefetched, None
        if ready and ready.step == step and ready.budget == self.passes.budget:
            return ready
        batches = self.passes.divide(self.schedule.batch(step), self.loads, self.task.related)
        self._seed(step, 1)  # a random collator gives the same batch whether or not it ran ahead
        return Prefetched(step, self.passes.budget, batches, self.task.collate(batches[0].indices) if batches else None)

    def _seed(self, step: int, *purpose: int) -> None:
        seed = int(np.random.SeedSequence([self.schedule.seed, step, self.world.rank, *purpose]).generate_state(1)[0])
        # torch.manual_seed records a stack trace for each idle backend, which takes as long as a linear head's step.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _skip(self, progress: Progress) -> None:
        progress.skipped_steps += 1
        progress.skips_in_a_row += 1
        console.say(f"Step {progress.step + 1} was skipped: its loss or gradient is not finite.")
        if progress.skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.schedule.steps):
            raise Stop(
                f"The loss or gradient was not finite in {progress.skips_in_a_row} steps in a row. "
                "Lower --train.learning_rate, or use --precision bf16 or fp32."
            )
