"""What a recipe tells the launcher, and the command line that follows from it."""

import functools
import importlib
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import console, run_folder
from launcher.errors import UserError, exit_on_stop
from launcher.launch.config import load_config
from launcher.launch.group import STOP_SIGNALS, Job, Outcome, RankGroup
from launcher.launch.outer import Outer, inspect_outer, is_surplus_process
from launcher.launch.plan import Plan, make_plan
from launcher.settings.base import LaunchSettings, RunSettings
from launcher.settings.parse import parse

LEAST_MEMORY_SHARE = 0.1
# Called in every rank with (settings, world). As "module:function" it keeps torch out of --help.
Target = str | Callable[..., None]
type Attend = Callable[[Job, Plan, dict[str, str]], Outcome]  # starts ranks in an environment, and waits for the job


@dataclass(frozen=True)
class Command:
    settings: type[LaunchSettings]
    target: Target
    positionals: tuple[str, ...] = ()
    one_process: bool | Callable[[Any], bool] = False  # or a test of the settings


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: type[RunSettings]
    train: Target
    commands: dict[str, Command] = field(default_factory=dict)
    presets: Path | None = None  # a folder of settings files that --settings finds by name
    sweep: Path | None = None  # the spec that a sweep runs when it is given none

    def command(self, name: str) -> Command:
        return Command(self.settings, self.train) if name == "train" else self.commands[name]

    def parse(self, argv: Sequence[str], program: str) -> tuple[str, LaunchSettings]:
        name, flags = (argv[0], argv[1:]) if argv and argv[0] in ("train", *self.commands) else ("train", argv)
        command = self.command(name)
        prog, epilog = invocation(program.removesuffix(f".{name}")), ""
        if name != "train":
            prog += f" {name}"
        elif self.commands:
            lines = [f"  {word:10}{other.settings.__doc__}" for word, other in self.commands.items()]
            epilog = "\n".join(["commands, each with its own --help:", *lines])
        options: dict[str, Any] = {"positionals": command.positionals, "presets": self.presets, "epilog": epilog}
        settings = parse(command.settings, flags, prog, **options)
        if isinstance(settings, RunSettings) and settings.config:
            settings = settings.with_config_defaults(load_config(settings.config, {}).sharding.train)
        return name, settings

    def main(self, argv: Sequence[str] | None = None, program: str | None = None) -> None:
        if is_surplus_process():
            return
        program = program or _running_program()
        with exit_on_stop():
            name, settings = self.parse(sys.argv[1:] if argv is None else argv, program)
            outcome, _ = self.launch(program, name, settings, inspect_outer(len(sys.argv) - 1), _attend)
            outcome.check()

    def launch(
        self, program: str, name: str, settings: LaunchSettings, outer: Outer, attend: Attend
    ) -> tuple[Outcome, Path | None]:
        """How the command ended, and its folder if it is a run."""
        alone = self.command(name).one_process
        plan = make_plan(settings, outer, one_process=alone(settings) if callable(alone) else alone)
        plan.precision(settings.precision)
        folder = None
        if isinstance(settings, RunSettings):
            outer.check_joined(plan.machines)
            folder = settings.output_dir or run_folder.new_name(self.name)
            settings = settings.with_config_defaults(plan.train_defaults).model_copy(update={"output_dir": folder})
            if plan.machine_rank == 0 and not settings.dry_run:
                run_folder.check_usable(folder, settings)
            plan.show()
        else:
            plan = replace(plan, shard=False)  # only training shards
        job = Job(program, name, settings.model_dump(mode="json"))
        return _run(job, plan, outer.environment, folder, attend), folder


def _attend(job: Job, plan: Plan, environment: dict[str, str]) -> Outcome:
    with RankGroup(plan, environment) as group:
        _forward_signals(group)
        return group.run(job)


def _run(job: Job, plan: Plan, environment: dict[str, str], folder: Path | None, attend: Attend) -> Outcome:
    started_empty = folder and not run_folder.holds_work(folder)
    while True:
        outcome = attend(job, plan, environment)
        if outcome.status and folder:
            run_folder.record_end(folder, outcome.status, outcome.message)
        if not (outcome.needs_restart and folder and plan.machines == 1 and plan.memory_share > LEAST_MEMORY_SHARE):
            return outcome
        console.say("A rank ran out of memory. Starting again from the last checkpoint, with half as much for a pass.")
        plan = replace(plan, memory_share=plan.memory_share / 2)
        own = folder / run_folder.REPLACEMENT if (folder / run_folder.REPLACEMENT).exists() else folder
        if run_folder.holds_work(own) and (own != folder or not job.settings["overwrite"] or started_empty):
            job = replace(job, settings=job.settings | {"resume": True, "overwrite": False})


def _forward_signals(group: RankGroup) -> None:
    """A first signal lets the ranks save; a second Ctrl-C ends them at once."""
    seen: list[int] = []

    def forward(number: int, _: object) -> None:
        group.send_signal(signal.SIGKILL if number == signal.SIGINT and number in seen else number)
        seen.append(number)

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays nohup
            signal.signal(number, forward)


def _running_program() -> str:
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name != "__main__":
        return main.__spec__.name.removesuffix(".__main__")
    return str(Path(main.__file__ or sys.argv[0]).absolute())  # a script, or a folder that was run as one


def invocation(program: str) -> str:
    return f"python {program}" if program.endswith(".py") else f"python -m {program}"


@functools.cache
def load_recipe(program: str) -> Recipe:
    """The Recipe that a module, a package's __main__ or a script defines."""
    try:
        if program.endswith(".py"):
            names = runpy.run_path(program)
        else:
            module = importlib.import_module(program)
            names = vars(importlib.import_module(f"{program}.__main__") if hasattr(module, "__path__") else module)
    except (ImportError, FileNotFoundError) as error:
        raise UserError(f"Cannot load the recipe {program}: {error}. Name one such as recipes.reward.") from error
    for value in names.values():
        if isinstance(value, Recipe):
            return value
    raise UserError(f"{program} defines no launcher.recipe.Recipe. Name a recipe such as recipes.reward.")
