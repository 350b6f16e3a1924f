"""What a recipe hands the loop."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from launcher.runtime.batching import Related
from launcher.runtime.passes import PassRunner

# Name to (sum, count). The loop divides only after adding over all passes and ranks.
Sums = dict[str, tuple[torch.Tensor, torch.Tensor | float]]


class Task(ABC):
    model: torch.nn.Module  # on the rank's device; the parameters that require gradients are trained, in fp32
    costs: np.ndarray  # one integer per training example; for text, its tokens
    loads: np.ndarray | None = None  # what each example takes of a pass's budget, if not its cost
    counts: np.ndarray | None = None  # what each example adds to the loss's count, if not 1; it steadies fp16
    related: Related | None = None  # (examples, good load, most load) to (groups that share work, their loads)
    metrics: tuple[str, ...] = ("loss",)  # the keys that `loss` may return
    unit: str = "tokens"  # what a cost counts
    autocast: bool = True  # False if the model sees to its own precision
    pretrained: bool = False  # True if frozen weights and buffers come from files, and so are the same on every rank
    passes: PassRunner | None = None  # set it to choose the token budget, or two lanes

    @abstractmethod
    def collate(self, indices: np.ndarray) -> Any:
        """One micro-batch's input, from these training examples."""

    @abstractmethod
    def loss(self, batch: Any) -> Sums:
        """{"loss": (sum, count)}, and the same for any other metric that `metrics` names."""

    def begin_step(self, indices: np.ndarray) -> None:  # noqa: B027
        """Called on every rank with all of a step's examples, for a loss that needs a figure of the whole batch."""

    def evaluate(self) -> dict[str, float]:
        """Validation metrics, the same on every rank. The lowest "validation/loss" marks the best weights."""
        return {}
