"""The commands that a recipe with a language model adds to its own. Imports no torch."""

from launcher.recipe import Command
from recipes.common.generation.settings import GenerateSettings
from recipes.common.settings import ExportSettings
lazy from recipes.common.generation.generate import generate


def language_commands(judge: str) -> dict[str, Command]:
    """`judge` is the "module:name" of a `Judge`, which opens what --reward names."""
    return {
        "generate": Command(
            GenerateSettings,
            lambda settings, world: generate(settings, world, judge),
            ("run",),
            one_process=lambda settings: not settings.file,
        ),
        "export": Command(
            ExportSettings, "recipes.common.generation.export:export", ("run", "folder"), one_process=True
        ),
    }
