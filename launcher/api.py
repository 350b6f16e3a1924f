"""Running a recipe from Python, through the same launcher as the command line."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from launcher import cache, given_data, run_folder
from launcher.errors import UserError
from launcher.launch.group import Job, Outcome, RankGroup
from launcher.launch.outer import inspect_outer, is_surplus_process
from launcher.launch.plan import Plan
from launcher.recipe import Recipe, load_recipe
from launcher.settings.base import LaunchSettings, RunSettings, default_cache_dir
from launcher.storage import digest, is_stream, remove, write_json

RELAY_SECONDS = 0.1
# A notebook asks for colours, which would bring bars that move the cursor.
RELAYED_OUTPUT = frozendict(PYTHONUNBUFFERED="1", PYTHONIOENCODING="utf-8", TTY_COMPATIBLE="0")


class Summary(dict[str, Any]):
    """A run's summary.json."""

    folder: Path


class _Call:
    """One call's arguments as flags, and its ranks. What it puts in the cache stays while it lives."""

    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir, self.interrupts = cache_dir, 0

    def value(self, name: str, value: Any) -> Any:
        if given_data.holds_rows(value):
            return str(given_data.store(value, name, self.cache_dir, self))
        if isinstance(value, Mapping):
            return {key: self.value(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if not value and name.endswith(".train"):  # a recipe would take its sample instead
                raise UserError(f"{name} has no rows. {given_data.SHAPES}")
            return [self.value(name, item) for item in value]
        try:
            return given_data.plain(value)
        except TypeError as error:
            raise UserError(f"{name} cannot be a {type(value).__name__}. For data: {given_data.SHAPES}") from error

    def words(self, keywords: dict[str, Any], positionals: tuple[str, ...]) -> list[str]:
        values = {name: self.value(name, value) for name, value in keywords.items() if value is not None}
        if wrong := [name for name in positionals if not isinstance(values.get(name), str)]:
            raise UserError(f"This command needs {wrong[0]}=, a path or some rows.")
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
        return [texts.pop(name) for name in positionals] + [f"--{name}={text}" for name, text in texts.items()]

    def attend(self, job: Job, plan: Plan, environment: dict[str, str]) -> Outcome:
        """A notebook does not see a child's descriptors, so the ranks write to files, which this thread shows."""
        environment = {**environment, **RELAYED_OUTPUT, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.NamedTemporaryFile("ab")) for _ in range(2)]
            readers = [stack.enter_context(open(log.name, encoding="utf-8", errors="replace")) for log in logs]
            stack.callback(_relay, *readers)
            group = stack.enter_context(RankGroup(plan, environment, (logs[0], logs[1])))
            group.start(job)
            while True:
                try:
                    _relay(*readers)
                    if outcome := group.poll(RELAY_SECONDS):
                        return outcome
                except KeyboardInterrupt:  # the first lets the ranks save, and a second ends them at once
                    group.send_signal(signal.SIGKILL if self.interrupts else signal.SIGINT)
                    self.interrupts += 1


def _relay(output: IO[str], errors: IO[str]) -> None:
    for reader, screen in ((errors, sys.stderr), (output, sys.stdout)):
        if text := reader.read():
            print(text, end="", file=screen, flush=True)


def _launch(recipe: Recipe, program: str, command: str, settings: LaunchSettings, call: _Call) -> Path | None:
    outer = inspect_outer(len(sys.argv) - 1)
    outcome, folder = recipe.launch(program, command, settings, outer, call.attend)
    if call.interrupts:
        raise KeyboardInterrupt(outcome.message)
    outcome.check()
    return folder


def run(recipe: str | os.PathLike[str], command: str = "train", /, **settings: Any) -> Any:
    """Run a recipe, such as "recipes.causal_lm". Keyword arguments have the shape of a settings YAML.

    Data is a path, a list of dicts, a `datasets.Dataset` or a DataFrame. Training returns its `Summary`. Another
    command returns what it would write to --output, unless `output` names a file that is not .json.
    """
    if is_surplus_process():
        raise UserError("launcher.run starts its own ranks. Call it from one process, and name GPUs with gpu_ids.")
    program = os.path.abspath(recipe) if os.fspath(recipe).endswith(".py") else os.fspath(recipe)
    loaded = load_recipe(program)
    if command not in ("train", *loaded.commands):
        raise UserError(f"{recipe} has no command {command}. It has: {', '.join(['train', *loaded.commands])}.")
    call = _Call(Path(settings.get("cache_dir") or default_cache_dir()).expanduser().absolute())
    declared = loaded.command(command)
    words = [command, *call.words(settings, declared.positionals)]
    with ExitStack() as stack:
        if "output" in declared.settings.model_fields and not settings.get("output"):
            entry = call.cache_dir / "results" / digest(program, words, os.getcwd())
            stack.enter_context(cache.building(entry))
            remove(entry)
            write_json(entry / cache.ABOUT, {"description": f"what {command} returned to Python"})
            words.append(f"--output={entry / 'output.json'}")
        _, parsed = loaded.parse(words, program)
        folder = _launch(loaded, program, command, parsed, call)
        if isinstance(parsed, RunSettings):
            if not folder or parsed.dry_run:
                return None
            summary = Summary(run_folder.read_summary(folder) or {})
            summary.folder = folder
            return summary
        output = getattr(parsed, "output", None)
        return (
            json.loads(output.read_bytes()) if output and output.suffix == ".json" and not is_stream(output) else None
        )
