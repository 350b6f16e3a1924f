"""How far a run has come."""

import math
from dataclasses import dataclass, field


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

    def note_validation(self, metrics: dict[str, float]) -> bool:
        """Returns whether they are the best so far."""
        self.latest = metrics
        if is_best := metrics.get("validation/loss", math.inf) < self.best.get("validation/loss", math.inf):
            self.best, self.best_step, self.validations_since_best = metrics, self.step, 0
        elif "validation/loss" in metrics:
            self.validations_since_best += 1
        return is_best
