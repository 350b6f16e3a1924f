"""A step's examples and learning rate, as pure functions of the seed and the step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from launcher.settings.base import TrainSettings


@lru_cache(maxsize=1)
def _epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples)


@dataclass(frozen=True)
class Schedule:
    examples: int
    seed: int
    settings: TrainSettings

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.settings.batch_size)

    @property
    def steps(self) -> int:
        return self.settings.max_steps or (self.settings.epochs or 1) * self.steps_per_epoch

    def batch(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 0. An epoch's last step takes what is left."""
        epoch, position = divmod(step, self.steps_per_epoch)
        size = self.settings.batch_size
        return _epoch_order(self.examples, self.seed, epoch)[position * size : (position + 1) * size]

    def reached(self) -> np.ndarray:
        """The examples that any step has."""
        return np.sort(_epoch_order(self.examples, self.seed, 0)[: self.steps * self.settings.batch_size])

    def learning_rate(self, step: int) -> float:
        """Never zero, so that no batch is wasted."""
        peak = 1e-4 if self.settings.learning_rate is None else self.settings.learning_rate
        warmup = int(self.settings.warmup * self.steps)
        if step < warmup:
            return peak * (step + 1) / (warmup + 1)
        done = (step - warmup) / (self.steps - warmup)
        decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return peak * decay[self.settings.schedule]

    def validates_after(self, step: int) -> bool:
        # Tiny epochs would otherwise spend more time validating than training.
        epochs = math.ceil(self.steps / self.steps_per_epoch / 20)
        every = self.settings.eval_every or min(epochs * self.steps_per_epoch, 500)
        return step % every == 0 or step == self.steps
