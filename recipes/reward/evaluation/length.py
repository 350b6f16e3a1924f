"""The part of a reward that the answer's length predicts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recipes.common.rewards.metrics import Judgement


@dataclass(frozen=True)
class LengthTrend:
    """A straight line in the logarithm of the answer's tokens."""

    slopes: list[float]  # one per output
    centre: float

    @classmethod
    def of(cls, judgement: Judgement) -> Self:
        """Answers are compared with the others of their row, where it has several, so that prompts play no part."""
        targets, logs_R = judgement.targets, torch.from_numpy(np.log(judgement.examples.answer_lengths))
        relative_R = targets.relative[targets.read_example]
        means_R = torch.where(
            relative_R, targets.example_means(logs_R)[targets.read_example], logs_R[~relative_R].mean()
        )
        apart_R = logs_R - means_R
        slopes_A = apart_R @ judgement.outputs_RA.double() / apart_R.square().sum().clamp(min=1e-6)
        return cls(slopes_A.tolist(), float(logs_R.mean()))

    def removed_from(self, outputs_RA: Tensor, lengths_R: np.ndarray) -> Tensor:
        corrected_RA = outputs_RA.clone()
        corrected_RA[:, : len(self.slopes)] -= torch.from_numpy(np.outer(np.log(lengths_R) - self.centre, self.slopes))
        return corrected_RA

    def applied(self, judgement: Judgement) -> Judgement:
        return replace(judgement, outputs_RA=self.removed_from(judgement.outputs_RA, judgement.examples.answer_lengths))

    def metrics(self, judgement: Judgement, prefix: str = "") -> dict[str, float]:
        accuracy = self.applied(judgement).accuracy()
        return {} if accuracy is None else {f"{prefix}accuracy_length_corrected": accuracy}
