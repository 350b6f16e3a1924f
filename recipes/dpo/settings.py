"""The DPO recipe's settings. Imports no torch."""

from typing import Literal, Self

from pydantic import model_validator

from launcher.settings.base import Folder, Location, Section, option
from recipes.common.feedback.settings import FeedbackRunSettings, FeedbackSettings
from recipes.common.settings import LanguageModelSettings, SavedRunSettings

LEARNING_RATES = frozendict(lora=5e-5, full=1e-6)


class DpoLossSettings(Section):
    kind: Literal["dpo", "ipo"] = option("dpo", "for pairs and rankings; thumbs always take KTO's loss")
    beta: float = option(0.1, "how firmly the model is held to the one that it began as", gt=0)
    label_smoothing: float = option(0.0, "share of preferences taken to be flipped", ge=0, lt=0.5)
    length_normalized: bool = option(False, "divide an answer's log-ratio by its tokens, as IPO always does")
    likelihood: float = option(0.0, "weight of the preferred answers' mean cross-entropy, which is added", ge=0)
    liked_weight: float = option(1.0, "KTO's weight for a thumbs-up", ge=0)
    disliked_weight: float = option(1.0, "KTO's weight for a thumbs-down", ge=0)


class DpoSettings(FeedbackRunSettings):
    """Align a language model with feedback: DPO on pairs and rankings, and KTO on thumbs."""

    model: LanguageModelSettings = LanguageModelSettings()
    loss: DpoLossSettings = DpoLossSettings()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.model.check_trainable(self.model.tuning, "--model.tuning")
        if self.loss.kind == "ipo" and self.loss.label_smoothing:
            raise ValueError("IPO has no label smoothing. Drop --loss.label_smoothing.")
        return self

    def resolved(self) -> Self:
        return self.with_train_defaults(epochs=1, learning_rate=LEARNING_RATES[self.model.tuning])


class EvaluateSettings(SavedRunSettings):
    """Measure how often the model has come to prefer the preferred answers."""

    file: Location = option(..., "file, folder, glob or hub data set")
    output: Folder | None = option(None, "write the figures to this JSON file")
    data: FeedbackSettings = FeedbackSettings()
