"""wandb's sweep YAML."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from launcher.errors import UserError
from launcher.settings.base import Goal
from launcher.settings.parse import read_yaml
from launcher.storage import digest
from launcher.sweep.agent import AgentCommand, default_program, with_variables
from launcher.sweep.distributions import Parameter, Strict


class Metric(Strict):
    name: str = "validation/loss"
    goal: Goal = "minimize"
    target: float | None = None
    impute: Literal["worst"] = "worst"  # what a failed trial counts as, in a bayes search

    def cost(self, value: float) -> float:
        """Lower is better, whatever the goal."""
        return -value if self.goal == "maximize" else value

    def is_reached_by(self, value: float | None) -> bool:
        return value is not None and self.target is not None and self.cost(value) <= self.cost(self.target)


def _leaves(parameters: dict[Any, Any], *parents: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, body in parameters.items():
        if isinstance(body, dict) and body.keys() == {"parameters"} and isinstance(body["parameters"], dict):
            yield from _leaves(body["parameters"], *parents, str(name))
        else:
            yield (*parents, str(name)), body


class Spec(Strict):
    program: str = Field(default_factory=default_program)
    method: Literal["grid", "random", "bayes"]
    metric: Metric = Metric()
    parameters: dict[str, Parameter] = Field(min_length=1)  # by dotted name
    paths: dict[str, tuple[str, ...]] = Field({}, exclude=True)  # how the YAML nests each name
    run_cap: int | None = Field(None, ge=1)
    command: list[Any] = []
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given.get("parameters"), dict):
            return given
        leaves = dict(_leaves(given["parameters"]))
        paths = {".".join(path): path for path in leaves}
        if len(paths) < len(leaves):
            raise ValueError("a parameter is given both nested and with dots; keep one")
        return given | {"parameters": {name: leaves[path] for name, path in paths.items()}, "paths": paths}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method != "grid" and not self.run_cap:
            raise ValueError(f"method {self.method} needs `run_cap`, the number of trials, or the flag --count")
        for name, parameter in self.parameters.items():
            if self.method == "grid" and not parameter.grid():
                raise ValueError(f"a grid needs `values`, int_uniform or q_uniform for {name}")
        return self

    def agent_command(self) -> AgentCommand:
        return AgentCommand.of(self.command, self.program)

    def config(self, values: dict[str, Any]) -> dict[str, Any]:
        """A trial's values, nested as wandb hands them to an agent."""
        config: dict[str, Any] = {}
        for name, value in values.items():
            *parents, key = self.paths[name]
            level = config
            for parent in parents:
                level = level.setdefault(parent, {})
            level[key] = value
        return config

    def identity(self, flags: list[str]) -> str:
        """Of all that decides what the trials are. Folders are known by it, so it may never change for a spec."""
        unused = {name: {"a", "b"} for name, parameter in self.parameters.items() if "beta" not in parameter.kind}
        described = self.model_dump(exclude={"run_cap": True, "metric": True, "parameters": unused})
        return digest(described | {"command": with_variables(self.command)}, flags)


def load_spec(path: Path, count: int | None = None) -> Spec:
    try:
        return Spec.model_validate(read_yaml(path) | ({} if count is None else {"run_cap": count}))
    except ValidationError as error:
        problem = error.errors()[0]
        message = "is not supported here" if problem["type"] == "extra_forbidden" else problem["msg"]
        place = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}: {place}{': ' * bool(place)}{message.removeprefix('Value error, ')}.") from error
