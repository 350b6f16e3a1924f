"""Reward models: a linear, LoRA or fully trained head on a decoder."""

from typing import Any

__all__ = ["RewardModel"]


def __getattr__(name: str) -> Any:
    if name == "RewardModel":  # imported late, so that --help needs no torch
        from recipes.reward.model import RewardModel

        return RewardModel
    raise AttributeError(name)
