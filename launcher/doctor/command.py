"""`python -m launcher doctor`: starts the ranks as a run would, and checks them. Downloads nothing."""

from launcher.recipe import Command, Recipe
from launcher.settings.base import Folder, LaunchSettings, RunSettings, option

CHECKS = "launcher.doctor.checks:check_machine"


class DoctorSettings(LaunchSettings):
    """Check this machine: binding, an all-reduce, and the precisions that work."""

    full: bool = option(False, "also compare packed with plain results, and measure speed and memory")
    output: Folder | None = option(None, "write the results to this JSON file (default with --full: one under runs/)")


RECIPE = Recipe("doctor", RunSettings, CHECKS, {"doctor": Command(DoctorSettings, CHECKS)})


def main(argv: list[str]) -> None:
    RECIPE.main(["doctor", *argv], program="launcher.doctor.command")
