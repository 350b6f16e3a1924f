"""The reward recipe's settings. Imports no torch."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from launcher.settings.base import Folder, Location, TrainSettings, option
from recipes.common.feedback.settings import FeedbackRunSettings, FeedbackSettings, LossSettings
from recipes.common.settings import (
    FileSettings,
    ModelSettings,
    SavedRunSettings,
    Tuning,
)

LEARNING_RATES = frozendict(linear=1e-3, lora=2e-4, full=1e-5)
ROW_FORMATS = ".jsonl, .json, .csv, .tsv, .parquet or .xlsx (default: standard output)"


class RewardModelSettings(ModelSettings):
    head: Literal["linear", "lora", "full"] = option("linear", "what trains: the head alone, LoRA too, or everything")
    layer: Literal["auto", "last"] | PositiveInt = option(
        "auto", "or a number: the layer to read; auto tries several when it fits a head, and is last otherwise"
    )
    pooling: Literal["last", "last_and_mean"] = option(
        "last", "last_and_mean also reads the mean over the answer, at five layers; it cannot be exported"
    )
    init_from: Location | None = option(  # type: ignore[assignment]
        None, "continue a run, an export or a published reward model"
    )
    head_init: Literal["zero", "fit"] | None = option(
        None, "fit starts the loop from a fitted linear head (default for lora, unless epochs or steps are given)"
    )

    @property
    def tuning(self) -> Tuning:
        return "frozen" if self.head == "linear" else self.head


class RewardTrainSettings(TrainSettings):
    solver: Literal["fit", "adamw"] | None = option(
        None, "linear head: fit converges with nothing to tune (default, unless epochs, steps or a rate are given)"
    )
    l2: float | None = option(None, "fit's regularisation (default: cross-validated on the training rows)", gt=0)
    keep_best: bool = option(True, "end with the weights that had the lowest validation loss")


class RewardSettings(FeedbackRunSettings):
    """Train a reward model."""

    AXES: ClassVar[frozendict[str, str]] = frozendict({"fit/*": "fit/l2"})

    model: RewardModelSettings = RewardModelSettings()
    loss: LossSettings = LossSettings()
    train: RewardTrainSettings = RewardTrainSettings()

    @property
    def _asks_for_steps(self) -> bool:
        train = self.train
        given = (train.epochs, train.max_steps, train.learning_rate)
        return self.model.head != "linear" or any(value is not None for value in given)

    @model_validator(mode="after")
    def _check_solver(self) -> Self:
        if self.train.solver == "fit" and self._asks_for_steps:
            raise ValueError(
                "--train.solver fit takes a linear head, and no epochs, steps or learning rate. "
                "Drop those, or pass --train.solver adamw."
            )
        if self.model.pooling != "last" and self.model.head != "linear":
            raise ValueError(f"--model.pooling {self.model.pooling} takes a linear head. Drop it, or --model.head.")
        self.model.check_trainable(self.model.tuning, "--model.head")
        return self

    def resolved(self) -> Self:
        if (self.train.solver or ("adamw" if self._asks_for_steps else "fit")) == "fit":
            return self.with_train_defaults(solver="fit")
        # Fitting costs a pass over all the data, which a run of a stated length has not asked for.
        unbounded = self.model.head == "lora" and not (
            self.train.epochs or self.train.max_steps or self.model.init_from
        )
        model = self.model.model_copy(update={"head_init": self.model.head_init or ("fit" if unbounded else "zero")})
        defaults = {"solver": "adamw", "epochs": 1, "learning_rate": LEARNING_RATES[self.model.head]}
        return self.model_copy(update={"model": model}).with_train_defaults(**defaults)


class ScoringSettings(SavedRunSettings):
    run: Location = option(..., "a run's folder, or any Hugging Face one-label classifier")
    max_length: int | None = option(None, "tokens per text (default: as in training)", ge=2)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", ge=1)
    correct_length: bool = option(False, "take out the part of a reward that the answer's length predicts")


class MeasuringSettings(ScoringSettings):
    keep_leaked: bool = option(False, "count rows that were trained on, too")
    data: FeedbackSettings = FeedbackSettings()


class EvaluateSettings(MeasuringSettings):
    """Measure a model on labelled rows."""

    file: Location = option(..., "file, folder, glob or hub data set")
    output: Folder | None = option(None, "write the figures to this JSON file, and a page beside it")


class CompareSettings(MeasuringSettings):
    """Test whether one model is more accurate than another, on the same rows."""

    other: Location = option(..., "the model that may be better: a run, or a classifier")
    file: Location = option(..., "file, folder, glob or hub data set")
    output: Folder | None = option(None, "write the result to this JSON file")


class AuditSettings(SavedRunSettings):
    """Rank a run's training rows by how likely their label is wrong."""

    output: Folder | None = option(None, ROW_FORMATS)
    count: int | None = option(None, "write only this many rows (default: all)", ge=1)
    where: bool = option(False, "add each row's file and line, as a column `where`")


class SelectSettings(ScoringSettings):
    """Pick the unlabelled pairs that are most worth labelling."""

    pool: Location = option(..., "rows with two or more answers: file, folder, glob or hub data set")
    count: int = option(200, "rows to pick", ge=1)
    output: Folder | None = option(None, ROW_FORMATS)
    data: FileSettings = FileSettings()


class ScoreSettings(ScoringSettings):
    """Write each row again with its scores."""

    file: Location = option(..., "file, folder, glob or hub data set")
    output: Folder | None = option(None, ROW_FORMATS)
    uncertainty: bool = option(False, "add how far the training labels leave each result open, as a standard deviation")
    standardize: bool = option(False, "subtract the training rewards' mean and divide by their spread")
    data: FileSettings = FileSettings()


class ServeSettings(ScoringSettings):
    """Answer OpenRLHF's, vLLM's and verl's requests over HTTP."""

    host: str = option("127.0.0.1", "any other than loopback needs a token")
    port: int = option(8000, "0 takes a free one", ge=0, le=65535)
    token: str | None = option(None, "bearer token; REWARD_SERVER_TOKEN keeps it out of the process list")
    standardize: bool = option(False, "subtract the training rewards' mean and divide by their spread")
    max_body_bytes: int = option(2**23, "larger requests get 413", ge=1)
    max_queue: int = option(4096, "texts that may wait; beyond that, requests get 429", ge=1)
