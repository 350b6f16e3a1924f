"""The causal-LM recipe's settings. Imports no torch."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from launcher.settings.base import Folder, Goal, Location, TrainSettings, option
from recipes.common.settings import (
    DataSettings,
    FileSettings,
    LanguageModelSettings,
    SavedRunSettings,
    TextRunSettings,
    Truncation,
)

LEARNING_RATES = frozendict(lora=3e-4, full=2e-5)


class DocumentSettings(FileSettings):
    """How to read text."""

    document: Literal["file", "paragraph", "line"] = option("file", "what one document of a text file is")
    keep_disliked: bool = option(False, "also use the conversations whose label is false")


class CausalDataSettings(DocumentSettings, DataSettings):
    text: str | None = option(None, "train on this text instead of files")
    truncation: Truncation = option("none", "none splits a long document into blocks; right and left keep one block")
    overlap: int = option(0, "tokens of the block before that a block sees again, as context only", ge=0)


class CausalTrainSettings(TrainSettings):
    batch_size: int = option(8, "blocks per optimizer step, over all ranks", ge=1)


class CausalSettings(TextRunSettings):
    """Fine-tune a causal language model on text or chat data."""

    GOALS: ClassVar[frozendict[str, Goal]] = frozendict.fromkeys(
        ("validation/loss", "validation/perplexity", "validation/bits_per_byte"), "minimize"
    )

    model: LanguageModelSettings = LanguageModelSettings()
    data: CausalDataSettings = CausalDataSettings()
    train: CausalTrainSettings = CausalTrainSettings()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data.text is not None and self.data.train:
            raise ValueError("Give --data.text or --data.train, not both.")
        self.model.check_trainable(self.model.tuning, "--model.tuning")
        if self.train.patience and self.data.validation in ((), ("none",)):
            raise ValueError("--train.patience needs --data.validation, a file or a fraction.")
        return self

    def resolved(self) -> Self:
        return self.with_train_defaults(epochs=3, learning_rate=LEARNING_RATES[self.model.tuning])


class EvaluateSettings(SavedRunSettings):
    """Measure loss, perplexity and bits per byte on a text."""

    file: Location = option(..., "file, folder, glob or hub data set")
    output: Folder | None = option(None, "write the figures to this JSON file")
    data: DocumentSettings = DocumentSettings()
