"""wandb's sweep YAML. Each parameter is a function from a number in (0, 1) to a value, whatever the method."""

import bisect
import itertools
import math
from importlib.metadata import entry_points
from pathlib import Path
from statistics import NormalDist
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from launcher.errors import UserError
from launcher.settings.base import Goal
from launcher.settings.parse import read_yaml

FIXED = ("output_dir", "resume", "overwrite", "config", "gpu_ids", "dry_run")  # the sweep sets these itself


def default_program() -> str:
    """The recipe that the installed package names."""
    for entry in entry_points(group="launcher.recipes", name="default"):
        return entry.value
    raise UserError("No default recipe is installed. Give a spec that names its `program`.")


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Parameter(Strict):
    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    probabilities: list[float] | None = None
    distribution: (
        Literal[
            "constant", "categorical", "int_uniform", "uniform", "q_uniform", "log_uniform", "q_log_uniform",
            "log_uniform_values", "q_log_uniform_values", "normal", "q_normal", "log_normal", "q_log_normal",
        ]
        | None
    ) = None  # fmt: skip
    min: int | float | None = None
    max: int | float | None = None
    mu: float = 0.0
    sigma: float = Field(1.0, gt=0)
    q: int | float = Field(1, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.probabilities and len(self.probabilities) != len(self.values or ()):
            raise ValueError("needs one probability per value")
        if self.values or "value" in self.model_fields_set or "normal" in self.kind:
            return self
        if self.min is None or self.max is None or self.min > self.max:
            raise ValueError("needs `value`, `values`, or a `min` below a `max`")
        if self.kind.endswith("_values") and self.min <= 0:
            raise ValueError("needs a `min` above 0")
        return self

    @property
    def kind(self) -> str:
        whole = isinstance(self.min, int) and isinstance(self.max, int)
        return self.distribution or ("int_uniform" if whole else "uniform")

    @property
    def choices(self) -> list[Any] | None:
        return [self.value] if "value" in self.model_fields_set else self.values

    def grid(self) -> list[Any] | None:
        if self.choices or self.kind != "int_uniform":
            return self.choices
        return list(range(int(self.min or 0), int(self.max or 0) + 1))

    def at(self, unit: float) -> Any:
        if choices := self.choices:
            shares = list(itertools.accumulate(self.probabilities or [1.0] * len(choices)))
            return choices[bisect.bisect(shares, unit * shares[-1])]
        low, high, kind = self.min or 0, self.max or 0, self.kind
        if kind == "int_uniform":
            return int(low + math.floor(unit * (high - low + 1)))
        if kind.endswith("_values"):
            low, high = math.log(low), math.log(high)
        value = NormalDist(self.mu, self.sigma).inv_cdf(unit) if "normal" in kind else low + unit * (high - low)
        value = math.exp(value) if "log_" in kind else value
        return round(value / self.q) * self.q if kind.startswith("q_") else float(f"{value:.4g}")


class Metric(Strict):
    name: str = "validation/loss"
    goal: Goal = "minimize"


class Spec(Strict):
    program: str = Field(default_factory=default_program)
    method: Literal["grid", "random", "bayes"]
    metric: Metric = Metric()
    parameters: dict[str, Parameter] = Field(min_length=1)
    run_cap: int | None = Field(None, ge=1)
    command: list[Any] = []
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _flatten(cls, parameters: Any) -> Any:
        if not isinstance(parameters, dict):
            return parameters
        flat: dict[str, Any] = {}
        for name, body in parameters.items():
            nested = body.get("parameters") if isinstance(body, dict) else None
            flat |= {f"{name}.{key}": item for key, item in nested.items()} if nested else {name: body}
        return flat

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method != "grid" and not self.run_cap:
            raise ValueError(f"method {self.method} needs `run_cap`, the number of trials")
        for name, parameter in self.parameters.items():
            if self.method == "grid" and not parameter.grid():
                raise ValueError(f"a grid needs `values` for {name}")
        return self

    @property
    def recipe(self) -> str:
        """As a module; wandb users also write recipes/reward or recipes/reward/__main__.py."""
        program = self.program.removesuffix("/__main__.py")
        return str(Path(program).absolute()) if program.endswith(".py") else program.replace("/", ".")

    @property
    def command_flags(self) -> list[str]:
        """The flags that `command` gives the recipe, so that a local sweep runs what an agent would."""
        words = [str(word) for word in self.command]
        after = next((n + 1 for n, word in enumerate(words) if word in ("${program}", self.program)), len(words))
        return [word for word in words[after:] if not word.startswith("${")]


def load_spec(path: Path) -> Spec:
    try:
        return Spec.model_validate(read_yaml(path))
    except ValidationError as error:
        problem = error.errors()[0]
        message = "is not supported here" if problem["type"] == "extra_forbidden" else problem["msg"]
        place = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}: {place}{': ' * bool(place)}{message.removeprefix('Value error, ')}.") from error
