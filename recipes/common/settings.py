"""Settings that the text recipes share. Imports no torch."""

import codecs
import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from launcher.settings.base import (
    Folder,
    LaunchSettings,
    Location,
    Locations,
    RunSettings,
    Section,
    WordMap,
    Words,
    option,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Quantization = Literal["none", "8bit", "4bit"]
Padding = Literal["none", "longest", "max_length"]
Truncation = Literal["none", "right", "left"]
Tuning = Literal["frozen", "lora", "full"]


def _known_encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError("is not known. Try utf-8, cp1251 or shift_jis") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class ModelSettings(Section):
    name: Location | None = option(None, f"hub name or folder (default: {DEFAULT_MODEL})")
    revision: str | None = option(None, "branch, tag or commit on the hub")
    tokenizer: Location | None = option(None, "another tokenizer than the model's")
    chat_template: Location | None = option(None, "a Jinja file or template, or `plain` for the built-in format")
    init_from: Folder | None = option(None, "start from what an earlier run trained")
    quantization: Quantization = option("none", "store the frozen weights in 8 or 4 bits")
    attention: Literal["varlen", "sdpa"] = option("varlen", "on a GPU: one call per layer, or sdpa for one per branch")
    plain: bool = option(False, "run the stock model on padded batches, with no token trees and no faster layers")
    trust_remote_code: bool = option(False, "run code that comes with the model")

    def check_trainable(self, tuning: Tuning, flag: str) -> None:
        if tuning == "full" and self.quantization != "none":
            raise ValueError(f"Quantised weights cannot be trained in full. Pass {flag} lora.")


class LanguageModelSettings(ModelSettings):
    tuning: Literal["lora", "full"] = option("lora", "what trains")


class LoraSettings(Section):
    rank: int = option(16, "rank of each adapter", ge=1)
    alpha: float = option(32.0, "the adapter is scaled by alpha / rank", gt=0)
    targets: Words = option(("all-linear",), "layer names such as q_proj,v_proj (default: all linear layers)")


class FileSettings(Section):
    """How to read files."""

    columns: WordMap = option({}, "your names for the columns, as in prompt=question,chosen=good")
    encoding: Encoding | None = option(None, "of files that are not UTF-8, UTF-16 or Windows-1252")
    max_rows: int | None = option(None, "read only this many rows, for a trial", ge=1)
    skip_broken: bool = option(False, "skip and list broken rows instead of stopping")


class DataSettings(FileSettings):
    train: Locations = option((), "files, folders, globs or hub data sets (default: a small shipped sample)")
    validation: Locations = option((), "the same, or a fraction to hold out, or `none`")
    test: Locations = option((), "scored once at the end, and never used to choose")
    max_length: int | None = option(None, "tokens per text (default: fits the model)", ge=2)
    padding: Padding = option("none", "none packs texts end to end; padding never changes the loss")

    def validation_fraction(self) -> float | None:
        """The share to hold out, if --data.validation gives one rather than a source."""
        if self.validation == ("none",):
            return 0.0
        try:
            (fraction,) = map(float, self.validation)
        except ValueError:
            return None
        return fraction if 0 <= fraction < 1 else None


class TextRunSettings(RunSettings):
    PRIVATE: ClassVar[tuple[str, ...]] = ("data.text", "model.chat_template")
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = ("data.padding", "model.attention", "model.plain")
    SAME_IN_SWEEP: ClassVar[tuple[str, ...]] = ("data.validation", "data.split_seed")
    MEMORY_ADVICE: ClassVar[str] = (
        "Try a lower --data.max_length, --model.quantization 8bit or 4bit, or --config accelerate_configs/fsdp.yaml."
    )

    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()


class SavedRunSettings(LaunchSettings):
    """A command that uses a trained model."""

    MEMORY_ADVICE: ClassVar[str] = "Try a lower --max_length, --precision bf16, or a larger card."

    run: Location = option(..., "a run's folder")
    base: Location | None = option(None, "where the base model is now, if its folder has moved")


class ExportSettings(SavedRunSettings):
    """Write a folder that plain transformers loads."""

    folder: Folder = option(..., "a new or empty folder")
    dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "of the exported weights; fp32 loses nothing")
    push: str | None = option(None, "also upload to this model on the hub, as owner/name")
    public: bool = option(False, "let everyone see what --push uploads")

    @model_validator(mode="after")
    def _check_push(self) -> Self:
        if self.push is not None and not re.fullmatch(r"\w[\w.\-]*/\w[\w.\-]*", self.push):
            raise ValueError(f"--push {self.push} is no name on the hub. Write it as owner/name.")
        if self.public and not self.push:
            raise ValueError("--public needs --push owner/name.")
        return self
