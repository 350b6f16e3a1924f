"""The settings that every command and every training run has."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

DEFAULT_PROJECT = "reward-launcher"
HUB_NAME = re.compile(r"\w[\w.\-]*(/\w[\w.\-]*)*(:[^/]+)?(@[^/]+)?")
Precision = Literal["fp32", "bf16", "fp16"]
Goal = Literal["minimize", "maximize"]


def option(default: Any, help: str, **bounds: Any) -> Any:
    return Field(default, description=help, **bounds)


def _as_list(value: Any) -> Any:
    """Accept `a,b`, `a b` and `['a', 'b']`, which is how a wandb agent spells a list."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in _as_list(part)]
    if not isinstance(value, str) or os.path.exists(value):
        return [] if value is None else [value]
    if value.startswith("[") and value.endswith("]"):
        return [str(item) for item in yaml.safe_load(value)]
    return [part.strip() for part in value.split(",") if part.strip()]


def _as_mapping(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and value.startswith("{"):
        value = yaml.safe_load(value)
    if isinstance(value, dict):
        return value
    pairs = [str(item).partition("=") for item in _as_list(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write it as name=value,name=value")
    return {name.strip(): item.strip() for name, _, item in pairs}


def _absolute_if_local(name: str) -> str:
    """So that saved settings still name the same file from another folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name != "none" and os.path.exists(path) else path


Location = Annotated[str, AfterValidator(_absolute_if_local)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_as_list)]
Words = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
WordMap = Annotated[dict[str, str], BeforeValidator(_as_mapping)]
NumberMap = Annotated[dict[str, float], BeforeValidator(_as_mapping)]


def _installed(tracker: str) -> str:
    if tracker != "wandb" and not importlib.util.find_spec(tracker):
        raise ValueError(f"{tracker} is missing. Run: pip install {tracker}")
    return tracker


Trackers = Annotated[
    tuple[Annotated[Literal["wandb", "tensorboard", "mlflow"], AfterValidator(_installed)], ...],
    BeforeValidator(lambda value: [name for name in _as_list(value) if name != "none"]),
]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reward-launcher"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )


class TrainSettings(Section):
    epochs: int | None = option(None, "passes over the data (default: the recipe's)", ge=1)
    max_steps: int | None = option(None, "optimizer steps; wins over epochs", ge=1)
    learning_rate: float | None = option(None, "peak learning rate (default: the recipe's)", ge=0)
    batch_size: int = option(16, "examples per optimizer step, over all ranks", ge=1)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass; never changes the result", ge=1)
    optimizer: Literal["adamw", "adamw_8bit"] = option("adamw", "adamw_8bit keeps its state in a quarter of the memory")
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only", ge=0)
    warmup: float = option(0.05, "share of the steps over which the learning rate rises", ge=0, le=1)
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "how the learning rate decays")
    max_grad_norm: float = option(1.0, "clip gradients to this norm; 0 turns clipping off", ge=0)
    gradient_checkpointing: bool | None = option(
        None, "recompute all layers' activations, or none (default: as needed)"
    )
    log_every: int = option(1, "steps between lines of metrics.jsonl", ge=1)
    eval_every: int | None = option(None, "steps between validations (default: each epoch, or 500 steps)", ge=1)
    keep_best: bool = option(False, "end with the weights that had the lowest validation loss")
    patience: int | None = option(None, "stop after this many validations without a lower loss", ge=1)
    save_every: int | None = option(None, "steps between checkpoints", ge=1)
    save_minutes: float = option(5.0, "minutes between checkpoints", gt=0)
    keep_checkpoints: int = option(2, "checkpoints to keep", ge=1)


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto", "auto follows wandb's own settings and login"
    )
    project: str | None = option(None, "project (default: WANDB_PROJECT, or reward-launcher)")
    entity: str | None = option(None, "user or team")
    group: str | None = option(None, "group")
    name: str | None = option(None, "run name (default: the run folder's name)")
    tags: Words = option((), "tags")
    upload_report: bool = option(False, "also upload report.html, which quotes your texts")


class LaunchSettings(Section):
    """Where a command runs."""

    MEMORY_ADVICE: ClassVar[str] = "Try --precision bf16, or a larger card."  # for when one example does not fit

    config: str | None = option(None, "accelerate YAML: GPUs, processes, machines, sharding, precision")
    gpu_ids: Words = option((), "6,7 or all or auto:2; overrides the YAML's ids and process count")
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = option(None, "wins over the YAML's mixed_precision")
    cache_dir: Folder = Field(default_factory=default_cache_dir, description="where tokens and features are cached")


class RunSettings(LaunchSettings):
    """A training run. A recipe subclasses this and adds its own sections."""

    PRIVATE: ClassVar[tuple[str, ...]] = ()  # settings that hold users' text, and so are kept from trackers
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = ()  # the recipe's settings that never change what is learned
    SAME_IN_SWEEP: ClassVar[tuple[str, ...]] = ()  # settings that trials must share if they are to compare
    # The metrics that runs are judged by, the most telling first, and which way each is better.
    GOALS: ClassVar[frozendict[str, Goal]] = frozendict({"validation/loss": "minimize"})
    AXES: ClassVar[frozendict[str, str]] = (
        frozendict()
    )  # patterns of metrics that are not plotted by step, to their axis

    dry_run: bool = option(False, "show devices, settings and data, and load no weights")
    output_dir: Folder | None = option(None, "the run's folder (default: a new one under runs/)")
    resume: bool = option(False, "continue the run in --output_dir, or start it if there is none")
    overwrite: bool = option(False, "replace the run in --output_dir")
    seed: int = option(0, "seeds initial weights and data order", ge=0, lt=2**32)
    log_with: Trackers = option(("wandb",), "trackers, or `none` (default: wandb)")
    train: TrainSettings = TrainSettings()
    wandb: WandbSettings = WandbSettings()

    @model_validator(mode="after")
    def _check_resume(self) -> Self:
        if self.resume and self.output_dir is None:
            raise ValueError("--resume needs --output_dir, the folder of the run to continue")
        if self.resume and self.overwrite:
            raise ValueError("--resume and --overwrite contradict each other; give one")
        return self

    def experiment(self) -> dict[str, Any]:
        """The settings that repeat this run anywhere."""
        local = {"config", "gpu_ids", "cache_dir", "dry_run", "output_dir", "resume", "overwrite", "log_with"}
        return self.model_dump(mode="json", exclude=local)

    def with_config_defaults(self, defaults: dict[str, Any]) -> Self:
        """What an accelerate config says about the --train flags counts where they were not given."""
        if not (unset := {name: value for name, value in defaults.items() if name not in self.train.model_fields_set}):
            return self
        return self.model_copy(
            update={"train": self.train.model_validate(self.train.model_dump(exclude_unset=True) | unset)}
        )

    def with_train_defaults(self, **defaults: Any) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self.train, name) is None}
        return self.model_copy(update={"train": self.train.model_copy(update=unset)})


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted flag names. Sections are one level deep, so a mapping inside one stays a value."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict) and not prefix:
            flat.update(flatten(value, f"{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def without_folders(value: Any) -> Any:
    """Settings with each path or glob cut to its last part. Hub names stay."""
    if isinstance(value, dict):
        return {without_folders(key): without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    is_path = isinstance(value, str) and "/" in value and (os.path.exists(value) or not HUB_NAME.fullmatch(value))
    return Path(value).name if is_path else value
