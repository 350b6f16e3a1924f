"""A spec's `command`, read as `wandb agent` would run it: which recipe, how it is launched, and with which flags."""

import argparse
import json
import os
import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

from launcher.errors import UserError
from launcher.launch.outer import LAUNCHER, Outer, accelerate_request

VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")
MACRO = re.compile(r"\$\{.*\}", re.DOTALL)  # only a whole word is one
ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
EXPONENT_FORM = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")  # PyYAML reads 1e3 as text, and wandb as a number
FLAG_MACROS = ("${args}", "${args_no_equals}", "${args_no_boolean_flags}")
JSON_MACROS = ("${args_json}", "${args_json_file}")
MODULE_COMMAND = ("${env}", "python", "-m", "${program}", "${args}")
AGENT_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")


def default_program() -> str:
    """The recipe that the installed package names."""
    for entry in entry_points(group="launcher.recipes", name="default"):
        return entry.value
    raise UserError("No default recipe is installed. Give a spec that names its `program`.")


def with_variables(command: list[Any]) -> list[Any]:
    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:  # an agent would pass on the variable's name as its value
            raise UserError(f"The spec's `command` uses {match[0]}, but {match[1]} is not set. Set it.")
        return os.environ[match[1]]

    return [VARIABLE.sub(look_up, word) if isinstance(word, str) else word for word in command]


def _recipe_position(words: list[str]) -> int:
    for position, word in enumerate(words):
        is_module = words[position - 1 : position] in (["-m"], ["--module"]) and not LAUNCHER.search(word)
        if is_module or word == "${program}" or word.endswith(".py"):
            return position
    raise UserError(f"The spec's `command` starts no recipe. Write it as: {json.dumps(MODULE_COMMAND)}")


@dataclass(frozen=True)
class AgentCommand:
    launch: list[str]  # the words before the recipe
    recipe: str  # a module, or a script's path
    arguments: list[str]  # the words after it, with the macros for a trial's values still in them

    @classmethod
    def of(cls, command: list[Any], program: str) -> Self:
        words = [str(word) for word in with_variables(command or list(MODULE_COMMAND))]
        position = _recipe_position([word if word != program else "${program}" for word in words])
        recipe = (program if words[position] == "${program}" else words[position]).removesuffix("/__main__.py")
        recipe = str(Path(recipe).absolute()) if recipe.endswith(".py") else ".".join(Path(recipe).parts)
        arguments = words[position + 1 :]
        arguments = arguments[1:] if arguments[:1] == ["train"] else arguments
        for before, word in zip(["", *arguments], arguments, strict=False):
            if word in JSON_MACROS and before != "--settings":
                raise UserError(f"In the spec's `command`, put --settings before {word}.")
            if MACRO.fullmatch(word) and word not in FLAG_MACROS + JSON_MACROS:
                raise UserError(f"A recipe cannot take {word}. Use one of: {', '.join(FLAG_MACROS + JSON_MACROS)}.")
        if not any(map(MACRO.fullmatch, arguments)):
            raise UserError("The spec's `command` gives the recipe none of the parameters. Add ${args} to it.")
        return cls(words[:position], recipe, arguments)

    def flags(self, config: dict[str, Any]) -> list[str]:
        config = _as_served(config)
        joined = {name: _joined(name, value) for name, value in config.items()}
        switched = {name: [f"--{name}"] if value else [] for name, value in config.items() if isinstance(value, bool)}
        macros = dict.fromkeys(JSON_MACROS, [json.dumps(config)]) | {  # --settings takes the text as it does the file
            "${args}": [*words for words in joined.values()],
            "${args_no_equals}": [*(f"--{name}", str(value)) for name, value in config.items()],
            "${args_no_boolean_flags}": [*words for words in (joined | switched).values()],
        }
        return [part for word in self.arguments for part in macros.get(word, [word])]

    def outer(self) -> Outer:
        """What `env NAME=value`, `accelerate launch` or `torchrun` in front of the recipe asks for."""
        environment = {name: value for name, value in os.environ.items() if name not in AGENT_VARIABLES}
        environment |= {match[1]: match[2] for word in self.launch if (match := ASSIGNMENT.fullmatch(word))}
        launcher = next((word for word in self.launch if LAUNCHER.search(word)), None)
        if launcher is None:
            return Outer(environment)
        if "accelerate" in Path(launcher).name:
            return Outer(environment, *accelerate_request(self.launch))
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--nproc_per_node", "--nproc-per-node", default="1")
        count = parser.parse_known_args(self.launch)[0].nproc_per_node
        return Outer(environment, None, {"num_processes": count} if count.isdigit() else {"gpu_ids": "all"})


def _joined(name: str, value: Any) -> list[str]:
    """An agent passes a whole section as one flag. A flag for each of its settings means the same, and reads better."""
    is_section = isinstance(value, dict) and "." not in name
    return [f"--{name}.{key}={item}" for key, item in value.items()] if is_section else [f"--{name}={value}"]


def _as_served(value: Any) -> Any:
    """wandb's service hands an agent a whole number as an integer, however the spec wrote it."""
    if isinstance(value, dict):
        return {key: _as_served(item) for key, item in value.items()}
    number = float(value) if isinstance(value, str) and EXPONENT_FORM.fullmatch(value) else value
    if isinstance(number, float) and abs(number) < 1e21:  # beyond that, it may as well be a commit's hash
        return int(number) if number.is_integer() else number
    return value
