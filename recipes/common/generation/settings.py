"""The settings of `generate`. Imports no torch."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from launcher.settings.base import Folder, Location, option
from recipes.common.settings import FileSettings, SavedRunSettings


class GenerateSettings(SavedRunSettings):
    """Answer or continue one prompt, a file of them, or a chat."""

    MEMORY_ADVICE: ClassVar[str] = "Try a lower --max_new_tokens or --n, --precision bf16, or a larger card."

    prompt: str | None = option(None, "the text to continue, or the question")
    file: Location | None = option(None, "prompts: file, folder, glob or hub data set")
    chat: bool = option(False, "converse, a line a turn (default: if the run knows chat and there is no prompt)")
    system: str | None = option(None, "a system prompt, for conversations that have none")
    output: Folder | None = option(None, "write rows here, in the format of its suffix (default: standard output)")
    n: int = option(1, "answers for each prompt", ge=1, le=1024)
    reward: Location | None = option(None, "score the answers with this reward run or classifier, and pick the best")
    max_new_tokens: int = option(200, "stop after this many", ge=1)
    temperature: float | None = option(None, "0 takes the likeliest token (default: 0, or 1 with --n above 1)", ge=0)
    top_p: float = option(1.0, "sample from the likeliest tokens that add up to this", gt=0, le=1)
    top_k: int = option(0, "sample from this many tokens; 0 is all", ge=0)
    repetition_penalty: float = option(1.0, "above 1 discourages repeats", gt=0)
    seed: int = option(0, "for sampling", ge=0)
    format: Literal["auto", "text", "chat"] = option("auto", "auto is as in training")
    compare: bool = option(False, "with --prompt, show the base model's answer too")
    data: FileSettings = FileSettings()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.prompt is not None) + bool(self.file) + self.chat > 1:
            raise ValueError("Give only one of --prompt, --file and --chat.")
        if self.n > 1 and self.temperature == 0:
            raise ValueError(f"At --temperature 0 all {self.n} answers would be the same. Raise it, or drop --n.")
        if self.compare and (self.file or self.chat or self.output):
            raise ValueError("--compare shows the answers to one --prompt. Drop --file, --chat and --output.")
        if self.output and not self.file and self.prompt is None:
            raise ValueError("--output needs prompts. Give --file or --prompt.")
        if self.format == "text" and (self.chat or self.system):
            raise ValueError("--chat and --system are for conversations. Drop --format text.")
        return self

    @property
    def sampling_temperature(self) -> float:
        return float(self.n > 1) if self.temperature is None else self.temperature
