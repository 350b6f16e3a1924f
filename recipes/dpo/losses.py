"""DPO, IPO and KTO. An answer's reward is beta times the log of how much likelier the model has made it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recipes.common.feedback.settings import LossSettings
from recipes.common.rewards.losses import Objective, Targets
from recipes.dpo.settings import DpoLossSettings


@dataclass(frozen=True)
class DirectObjective:
    settings: DpoLossSettings
    device: torch.device

    @property
    def on_rewards(self) -> Objective:
        """DPO's loss is a reward model's, on the implicit rewards."""
        one = torch.ones(1, device=self.device)
        return Objective(one, one, LossSettings(label_smoothing=self.settings.label_smoothing))

    def rewards(self, log_ratios_R: Tensor, tokens_R: Tensor, targets: Targets) -> Tensor:
        if self.settings.length_normalized or self.settings.kind == "ipo":
            log_ratios_R = torch.where(targets.relative[targets.read_example], log_ratios_R / tokens_R, log_ratios_R)
        return self.settings.beta * log_ratios_R

    def losses(self, rewards_R: Tensor, targets: Targets, divergence: float = 0.0) -> Tensor:
        """Per example. `divergence` is KTO's estimate of how far the model has moved on unrelated answers."""
        settings, pairs, thumbs = self.settings, targets.comparisons, targets.thumbs
        if settings.kind == "ipo":  # a tie, or a soft label, asks for a smaller gap
            gaps = (rewards_R[pairs.first] - rewards_R[pairs.second] - (pairs.probability - 0.5)) / settings.beta
            total = rewards_R.new_zeros(targets.count).index_add(0, pairs.example, gaps.square() * pairs.weight)
        else:
            total = self.on_rewards.losses(rewards_R[:, None], targets) * targets.relative
        liked, gains = thumbs.value > 0.5, rewards_R[thumbs.read] - settings.beta * divergence
        values = torch.where(
            liked, settings.liked_weight * (-gains).sigmoid(), settings.disliked_weight * gains.sigmoid()
        )
        return total.index_add(0, thumbs.example, values)
