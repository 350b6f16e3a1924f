"""`python -m launcher sweep`: validate every trial, keep the pool full, and rank the results."""

import argparse
import json
import os
import shlex
import signal
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.live import Live

from launcher import console, run_folder
from launcher.errors import Stop, UserError, optional_import
from launcher.launch.group import Job, Outcome
from launcher.launch.outer import Outer
from launcher.launch.plan import make_plan
from launcher.recipe import invocation, load_recipe
from launcher.settings.base import RunSettings, without_folders
from launcher.settings.parse import Parser
from launcher.storage import digest, read_versioned, write_json
from launcher.sweep import leaderboard, search
from launcher.sweep.pool import Pool, divide
from launcher.sweep.search import Trial
from launcher.sweep.spec import FIXED, Spec, default_program, load_spec

FORMAT_VERSION = 1
STATE, LOG = "sweep.json", "log.txt"


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value) if isinstance(value, list | dict) else str(value)


class Sweep:
    def __init__(self, spec: Spec, flags: list[str], folder: Path) -> None:
        self.spec, self.flags, self.folder = spec, flags, folder
        self.recipe = load_recipe(spec.recipe)
        self.trials: list[Trial] = []
        self.varied = [name for name, parameter in spec.parameters.items() if len(parameter.choices or "..") > 1]
        if fixed := {*FIXED} & {*spec.parameters} or {*self.recipe.settings.SAME_IN_SWEEP} & {*self.varied}:
            raise UserError(f"{min(fixed)} cannot be swept. Give it once, as a flag after the spec.")

    def trial_flags(self, values: dict[str, Any]) -> list[str]:
        return [*self.spec.command_flags, *(f"--{n}={_spelled(v)}" for n, v in values.items()), *self.flags]

    def label(self, values: dict[str, Any]) -> str:
        shown = [name for name in self.varied if name not in self.recipe.settings.PRIVATE]
        return ",".join(f"{name.rpartition('.')[2]}={_spelled(without_folders(values[name]))}" for name in shown)

    def settings(self, values: dict[str, Any], *own: str) -> RunSettings:
        where = [f"--wandb.{key}={value}" for key in ("project", "entity") if (value := getattr(self.spec, key))]
        flags = [*where, f"--wandb.group={self.folder.name}", *self.trial_flags(values), *own]
        try:
            settings = self.recipe.parse(flags, self.spec.recipe)[1]
        except UserError as error:
            raise UserError(f"The trial {self.label(values)} would fail, so none was started: {error}") from error
        assert isinstance(settings, RunSettings)
        return settings

    def job(self, trial: Trial) -> Job:
        folder = self.folder / trial.folder_name
        folder.mkdir(exist_ok=True)
        name = self.label(trial.values) or trial.folder_name
        settings = self.settings(trial.values, f"--output_dir={folder}", "--resume", f"--wandb.name={name}")
        return Job(self.spec.recipe, "train", settings.model_dump(mode="json"), folder / LOG)

    def load(self, identity: str, known: list[dict[str, Any]]) -> None:
        self.identity = identity
        if (self.folder / STATE).is_file():
            state = read_versioned(self.folder / STATE, FORMAT_VERSION)
            if state["identity"] != identity:
                raise UserError(f"{self.folder} holds a sweep with another spec or flags. Use another --output_dir.")
            self.trials = [Trial(**trial) for trial in state["trials"]]
        if self.spec.method != "bayes":
            self.trials += [Trial(number, values) for number, values in enumerate(known)][len(self.trials) :]
        for trial in self.trials:
            if trial.status != "finished":
                trial.status, trial.reason = "waiting", ""

    def save(self, wandb: dict[str, Any]) -> None:
        about: dict[str, Any] = {
            "identity": self.identity,
            "metric": self.spec.metric.name,
            "varied": self.varied,
            "wandb": wandb,
        }
        about["curves"] = [
            name for goal in self.recipe.settings.GOALS for name in (goal.replace("validation/", "train/"), goal)
        ]
        trials = [asdict(trial) for trial in self.trials]
        write_json(self.folder / STATE, {"format_version": FORMAT_VERSION} | about | {"trials": trials})

    def next_trial(self) -> Trial | None:
        waiting = next((trial for trial in self.trials if trial.status == "waiting"), None)
        if waiting is None and len(self.trials) < search.trial_count(self.spec):
            self.trials.append(waiting := search.suggest(self.spec, self.trials))
        return waiting

    def record(self, trial: Trial, outcome: Outcome) -> None:
        folder, metric = self.folder / trial.folder_name, self.spec.metric.name
        if outcome.status:
            trial.status, trial.reason = "failed", outcome.message.splitlines()[0]
            run_folder.record_end(folder, outcome.status, outcome.message)
            with (folder / LOG).open("a") as log:
                log.write(f"Error: {outcome.message}\n")
            console.say(f"{trial.folder_name} failed: {trial.reason} See {folder / LOG}")
            return
        found = leaderboard.figures(folder)
        if metric not in found:
            raise UserError(f"The sweep's metric is {metric}, but trials report only: {', '.join(found)}.")
        trial.status, trial.result = "finished", found[metric]

    def status_table(self, pool: Pool) -> Any:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in self.trials).items())
        rows = []
        for slot in pool.slots:
            if trial := slot.trial:
                rows.append((slot.name, trial.folder_name, self.label(trial.values), self._last_line(trial)))
        return console.table([counts, "trial", "settings", "latest"], rows)

    def _last_line(self, trial: Trial) -> str:
        with (self.folder / trial.folder_name / LOG).open("ab+") as log:
            log.seek(max(0, log.tell() - 300))
            return (log.read().decode(errors="replace").strip().splitlines() or [""])[-1][:70]

    def run(self, pool: Pool, wandb: dict[str, Any]) -> None:
        screen = console.console()
        with Live(console=screen, transient=True, auto_refresh=False) as live:
            while True:
                while (slot := pool.free()) and (trial := self.next_trial()):
                    trial.status = "running"
                    self.save(wandb)
                    pool.start(slot, trial, self.job(trial))
                    console.say(f"{trial.folder_name} started on {slot.name}: {self.label(trial.values)}")
                if not pool.busy():
                    return
                if screen.is_terminal:
                    live.update(self.status_table(pool), refresh=True)
                for trial, outcome in pool.finished(timeout=1):
                    self.record(trial, outcome)
                    self.save(wandb)
                    if trial.result is not None:
                        console.say(f"{trial.folder_name} finished: {self.spec.metric.name} {trial.result:.4g}")

    def conclude(self, launch_flags: list[str]) -> None:
        finished = {self.folder / trial.folder_name: trial for trial in self.trials if trial.status == "finished"}
        if finished:
            entries = leaderboard.rank(list(finished), self.spec.metric)
            headers, rows = leaderboard.as_table(entries, self.spec.metric)
            console.show_table(headers, rows)
            leaderboard.write_csv(self.folder / "leaderboard.csv", headers, rows)
            flags = [*launch_flags, *self.trial_flags(finished[entries[0].folders[0]].values)]
            console.say(f"Leaderboard: {self.folder / 'leaderboard.csv'}")
            console.say(f"Repeat the best: {invocation(self.spec.recipe)} {shlex.join(flags)}")
        if any(self.folder.glob("trial-*/wandb/offline-*")):
            console.say(f"Upload to wandb: wandb sync {shlex.quote(str(self.folder))}/trial-*/wandb/offline-*")
        if failed := [trial for trial in self.trials if trial.status == "failed"]:
            console.show_table(
                ["failed", "settings", "reason"], [(t.folder_name, self.label(t.values), t.reason) for t in failed]
            )
            raise Stop(f"{len(failed)} of {len(self.trials)} trials failed. The same command tries them again.")


def _arguments(argv: list[str]) -> tuple[Path, argparse.Namespace, list[str]]:
    parser = Parser(
        prog="scripts/sweep.sh",
        usage="%(prog)s [SPEC.yaml] [flags]",
        description="Run a wandb sweep spec here; by default a small shipped one. Other flags apply to every trial.",
        allow_abbrev=False,
    )
    parser.add_argument("--output_dir", type=Path, help="the sweep's folder (default: one under runs/, by the spec)")
    parser.add_argument("--gpu_ids", help="the pool: 0,1,2,3 or all or auto:4 (default: the config's, or one GPU)")
    parser.add_argument("--gpus_per_trial", type=int, help="default: the config's process count, or 1")
    parser.add_argument("--dry_run", action="store_true", help="validate and list the trials")
    has_spec = bool(argv) and not argv[0].startswith("-")
    own, flags = parser.parse_known_args(argv[has_spec:])
    if own.gpus_per_trial is not None and own.gpus_per_trial < 1:
        parser.error("--gpus_per_trial must be at least 1")
    if not (path := Path(argv[0]) if has_spec else load_recipe(default_program()).sweep):
        parser.error("name a spec")
    return path, own, flags


def _interrupt(number: int, _: object) -> None:
    raise Stop("The sweep was interrupted. The same command continues it.", 128 + number)


def main(argv: list[str]) -> None:
    path, own, flags = _arguments(argv)
    spec = load_spec(path)
    named = {flag[2:].partition("=")[0] for flag in flags if flag.startswith("--")}
    # A flag after the spec wins; a parameter that it overrides is no longer swept.
    spec = spec.model_copy(update={"parameters": {n: p for n, p in spec.parameters.items() if n not in named}})
    flags = [flag for flag in flags if flag != "--resume"]
    identity = digest(spec.model_dump(exclude={"run_cap", "metric"}), flags)
    sweep = Sweep(spec, flags, (own.output_dir or Path("runs", f"sweep-{path.stem}-{identity[:6]}")).absolute())
    known = list(search.known_in_advance(spec))
    first = [sweep.settings(values) for values in known][0]
    if spec.method == "bayes":
        optional_import("optuna", "optuna")

    environment = {name: value for name, value in os.environ.items() if name not in ("WANDB_RUN_ID", "WANDB_SWEEP_ID")}
    configured = (
        make_plan(first, Outer(environment)) if first.config and not (own.gpu_ids and own.gpus_per_trial) else None
    )
    per_trial = own.gpus_per_trial or (configured.processes if configured else 1)
    ids = own.gpu_ids or (f"auto:{per_trial}" if per_trial > 1 and not first.config else None)
    whole = make_plan(sweep.settings(known[0], *([f"--gpu_ids={ids}"] if ids else [])), Outer(environment))
    plans = divide(whole, per_trial, named=bool(ids) or whole.processes > 1)
    place = "GPU(s)" if whole.gpus else "CPU rank(s)"
    console.say(f"{search.trial_count(spec)} trials on {len(plans)} slot(s) of {per_trial} {place}, in {sweep.folder}")
    if own.dry_run:
        console.say("\n".join(sweep.label(values) for values in known if spec.method != "bayes"))
        return

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with run_folder.lock(sweep.folder), Pool(plans, environment) as pool:
        sweep.load(identity, known)
        sweep.run(pool, first.wandb.model_dump(include={"project", "entity", "group"}))
    sweep.conclude([f"--gpu_ids=auto:{per_trial}"] if per_trial > 1 else [])
