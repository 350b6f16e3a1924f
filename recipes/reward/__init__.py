"""Reward models: a linear, LoRA or fully trained head on a decoder."""

lazy from recipes.reward.model import RewardModel  # so that --help needs no torch

__all__ = ["RewardModel"]
