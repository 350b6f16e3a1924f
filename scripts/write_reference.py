"""Writes docs/reference.md from the code. A test fails when the page is out of date."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.recipe import Recipe, load_recipe
from launcher.runtime.world import World
from launcher.settings.base import LaunchSettings, RunSettings, Section
from launcher.settings.parse import choices, fields
from launcher.training.run import Run
from launcher.training.task import Task
from recipes.reward import RewardModel

PAGE = Path(__file__).parents[1] / "docs/reference.md"
RECIPES = sorted(f"recipes.{path.parent.name}" for path in PAGE.parents[1].glob("recipes/*/__main__.py"))
PUBLIC = {
    RewardModel: ("fit", "load", "evaluate", "score", "score_texts", "__call__"),
    Task: ("collate", "loss", "begin_step", "evaluate"),
    World: ("map", "gather", "from_main", "barrier"),
    Run: ("log", "save_model", "finish"),
}


def table(headers: str, rows: list[list[str]]) -> str:
    lines = [headers.split(), ["---"] * len(headers.split()), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', r'\|') for cell in line)} |" for line in lines)


def flags(schema: type[Section], shared: type[Section], positionals: tuple[str, ...] = ()) -> str:
    """Those that `shared` does not have in the same form."""
    known, rows = {name: repr(field) for name, field in fields(shared)}, []
    for name, field in fields(schema):
        if known.get(name) != repr(field):
            default = (
                f"`{field.default}`" if isinstance(field.default, str | int | float) and field.default != "" else ""
            )
            values = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
            meaning = f"{values}: " * bool(values) + str(field.description)
            rows.append([name.upper() if name in positionals else f"`--{name}`", default, meaning])
    return table("Flag Default Meaning", rows)


def recipe_sections(program: str, recipe: Recipe) -> Iterator[str]:
    yield from (f"## {program}", str(recipe.settings.__doc__), flags(recipe.settings, RunSettings))
    for name, command in recipe.commands.items():
        yield from (f"### {program} {name}", str(command.settings.__doc__))
        yield flags(command.settings, LaunchSettings, command.positionals)


def class_sections(kind: type, methods: tuple[str, ...]) -> Iterator[str]:
    yield f"## {kind.__name__}"
    yield f"`from {'recipes.reward' if kind is RewardModel else kind.__module__} import {kind.__name__}`"
    if kind is Task:
        lines = re.findall(r"^    (\w+: .+?)  # (.+)$", inspect.getsource(kind), re.MULTILINE)
        yield table("Attribute Meaning", [[f"`{declared}`", meaning] for declared, meaning in lines])
    rows = []
    for name in methods:
        method = getattr(kind, name)
        given = [
            p.replace(annotation=p.empty) for p in inspect.signature(method).parameters.values() if p.name != "self"
        ]
        rows.append([f"`{name}{inspect.Signature(given)}`", " ".join((method.__doc__ or "").split())])
    yield table("Method Meaning", rows)


def page() -> str:
    parts = ["# Reference", "`python scripts/write_reference.py` writes this page from the code."]
    parts += [
        "## Every command",
        flags(LaunchSettings, Section),
        "## Every training run",
        flags(RunSettings, LaunchSettings),
    ]
    parts += [part for program in RECIPES for part in recipe_sections(program, load_recipe(program))]
    parts += [part for kind, methods in PUBLIC.items() for part in class_sections(kind, methods)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
