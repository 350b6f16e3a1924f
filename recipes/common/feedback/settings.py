"""The settings of recipes that learn from feedback. Imports no torch."""

import os
from typing import ClassVar, Literal

from pydantic import field_validator

from launcher.settings.base import Goal, NumberMap, Section, WordMap, Words, option
from recipes.common.settings import DataSettings, FileSettings, TextRunSettings, Truncation


class FeedbackSettings(FileSettings):
    """How to read feedback."""

    verdicts: WordMap = option({}, "what a verdict's values mean: first=1,second=2,tie=0, or probability=first")
    attributes: Words = option((), "rating columns (default: those with usual names)")
    margin: Literal["column", "ratings", "none"] = option("column", "a pair's margin: its column, or its two ratings")


class FeedbackDataSettings(FeedbackSettings, DataSettings):
    truncation: Truncation = option("left", "left drops the oldest context, right the end; none refuses long rows")
    split_seed: int = option(0, "decides the hold-out; --seed never does", ge=0)
    weights: NumberMap = option({}, "how much each training source counts in the loss: a.jsonl=3,b.jsonl=1")

    @field_validator("weights")
    @classmethod
    def _check_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        if any(weight < 0 or not name for name, weight in weights.items()):
            raise ValueError("write it as name=weight, with weights of 0 or more")
        return {os.path.abspath(name) if os.path.exists(name) else name: weight for name, weight in weights.items()}


class LossSettings(Section):
    margin: float = option(0.0, "added to every pair's margin", ge=0)
    label_smoothing: float = option(0.0, "share of labels taken to be flipped", ge=0, lt=0.5)
    centering: float = option(0.0, "weight of (chosen + rejected)^2, which keeps rewards near zero", ge=0)
    ranking: Literal["plackett_luce", "pairs"] = option("plackett_luce", "the loss for rankings")
    weights: NumberMap = option({}, "how attributes add up to one reward: helpfulness=1,verbosity=-0.3 (default: mean)")


class FeedbackRunSettings(TextRunSettings):
    GOALS: ClassVar[frozendict[str, Goal]] = frozendict(
        {"validation/accuracy": "maximize", "validation/loss": "minimize"}
    )

    data: FeedbackDataSettings = FeedbackDataSettings()
