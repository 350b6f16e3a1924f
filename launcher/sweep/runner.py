"""A sweep at work: each trial's settings, keeping the pool full, and the results."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from rich.live import Live

from launcher import console, run_folder
from launcher.errors import Stop, UserError
from launcher.launch.group import Job, Outcome
from launcher.recipe import invocation, load_recipe
from launcher.settings.base import RunSettings, flatten, without_folders
from launcher.sweep import leaderboard, page, ranking, search
from launcher.sweep.pool import Pool
from launcher.sweep.spec import Spec
from launcher.sweep.state import LOG, State, Trial

OWN = ("output_dir", "resume", "overwrite", "dry_run")  # the sweep sets these itself
SHARED = ("config", "gpu_ids")  # the pool is made once
LEADERBOARD, BEST = "leaderboard.csv", "best"


class Sweep:
    def __init__(self, spec: Spec, flags: list[str], folder: Path) -> None:
        """Validates every trial that is known in advance, and writes nothing."""
        self.spec, self.flags, self.folder, self.command = spec, flags, folder, spec.agent_command()
        self.recipe = load_recipe(self.command.recipe)
        self.swept = [name for name, parameter in spec.parameters.items() if len(parameter.choices or "..") > 1]
        if own := {*OWN} & {*spec.parameters}:
            raise UserError(f"The sweep sets {min(own)} for each trial. Take it out of the spec's parameters.")
        self.known = list(search.known_in_advance(spec))
        self.first = self.settings(self.known[0])
        declared, first = self.recipe.settings, flatten(self.first.model_dump(mode="json"))
        changed: set[str] = set()
        for values in self.known[1:]:
            other = flatten(self.settings(values).model_dump(mode="json"))
            changed |= {name for name in first if other[name] != first[name]}
        if fixed := {*SHARED, *declared.SAME_IN_SWEEP} & changed:
            raise UserError(f"{min(fixed)} cannot be swept. Give it once, as a flag after the spec.")
        for name in self.swept:
            if name in first and name not in changed and any(v[name] != self.known[0][name] for v in self.known):
                console.say(f"Every trial gets the same {name}. Does a flag in `command` override it?")
        logged = flatten(self.first.experiment()).keys() - declared.PRIVATE
        varied = [name for name in first if name in changed & logged and not name.startswith("wandb.")]
        where = self.first.wandb.model_dump(include={"project", "entity", "group"})
        self.state = State(spec.identity(flags), spec.metric.name, varied, where, spec.metric.goal, {**declared.AXES})

    @property
    def trials(self) -> list[Trial]:
        return self.state.trials

    def having(self, status: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == status]

    def trial_flags(self, values: dict[str, Any]) -> list[str]:
        return [*self.command.flags(self.spec.config(values)), *self.flags]

    def label(self, values: dict[str, Any]) -> str:
        shown = flatten({name: values[name] for name in self.swept})  # a value may be a whole section
        shown = {name: value for name, value in shown.items() if not name.startswith(self.recipe.settings.PRIVATE)}
        return ",".join(f"{name.rpartition('.')[2]}={without_folders(value)}" for name, value in shown.items())

    def settings(self, values: dict[str, Any], *own: str) -> RunSettings:
        where = [f"--wandb.{key}={value}" for key in ("project", "entity") if (value := getattr(self.spec, key))]
        flags = [*where, f"--wandb.group={self.folder.name}", *self.trial_flags(values), *own]
        try:
            settings = self.recipe.parse(flags, self.command.recipe)[1]
        except UserError as error:
            raise UserError(f"The trial {self.label(values)} would fail, so none was started: {error}") from error
        assert isinstance(settings, RunSettings)
        return settings

    def job(self, trial: Trial) -> Job:
        folder = self.folder / trial.folder_name
        folder.mkdir(exist_ok=True)
        name = self.label(trial.values) or trial.folder_name
        own = (f"--output_dir={folder}", "--resume", "--overwrite=false", f"--wandb.name={name}")
        settings = self.settings(trial.values, *own)
        return Job(self.command.recipe, "train", settings.model_dump(mode="json"), folder / LOG)

    def load(self) -> None:
        """Take up the folder's trials. Their results are read again, since the metric may have changed."""
        earlier = State.read(self.folder)
        if earlier and earlier.identity != self.state.identity:
            raise UserError(f"{self.folder} holds a sweep with another spec or flags. Use another --output_dir.")
        if not earlier and (taken := [*self.folder.glob("trial-[0-9]*"), *self.folder.glob(LEADERBOARD)]):
            raise UserError(f"{self.folder} is not a sweep, but holds {taken[0].name}. Use another --output_dir.")
        self.state.trials = earlier.trials if earlier else []
        if self.spec.method != "bayes":
            self.state.trials += [Trial(number, values) for number, values in enumerate(self.known)][len(self.trials) :]
        for trial in self.trials:
            self._read_result(trial)
        self.state.write(self.folder)

    def _read_result(self, trial: Trial) -> None:
        found, metric = ranking.figures(self.folder / trial.folder_name), self.spec.metric.name
        trial.status, trial.reason, trial.result = "finished" if found else "waiting", "", found.get(metric)
        if found and trial.result is None:
            if not ranking.reports(self.folder / trial.folder_name, metric):
                raise UserError(f"The sweep's metric is {metric}, but trials report only: {', '.join(found)}.")
            trial.status, trial.reason = "failed", f"Its {metric} is not finite."

    def target_is_reached(self) -> bool:
        return any(self.spec.metric.is_reached_by(trial.result) for trial in self.trials)

    def next_trial(self) -> Trial | None:
        if self.target_is_reached():
            return None
        count = search.trial_count(self.spec)
        waiting = next((trial for trial in self.trials[:count] if trial.status == "waiting"), None)
        if waiting is None and len(self.trials) < count:
            self.trials.append(waiting := search.suggest(self.spec, self.trials))
        return waiting

    def record(self, trial: Trial, outcome: Outcome) -> None:
        folder = self.folder / trial.folder_name
        if outcome.status:
            trial.status, trial.reason = "failed", outcome.message.splitlines()[0]
            run_folder.record_end(folder, outcome.status, outcome.message)
            with (folder / LOG).open("a") as log:
                log.write(f"Error: {outcome.message}\n")
        else:
            self._read_result(trial)
            if trial.status == "waiting":
                trial.status, trial.reason = "failed", "It ended without any result."
        self.state.write(self.folder)
        if trial.result is None:
            console.say(f"{trial.folder_name} failed: {trial.reason} See {folder / LOG}")
        else:
            console.say(f"{trial.folder_name} finished: {self.spec.metric.name} {trial.result:.4g}")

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

    def run(self, pool: Pool) -> None:
        screen = console.console()
        with Live(console=screen, transient=True, auto_refresh=False) as live:
            while True:
                while (slot := pool.free()) and (trial := self.next_trial()):
                    trial.status = "running"
                    self.state.write(self.folder)
                    pool.start(slot, trial, self.job(trial))
                    console.say(f"{trial.folder_name} started on {slot.name}: {self.label(trial.values)}")
                if not pool.busy():
                    return
                if screen.is_terminal:
                    live.update(self.status_table(pool), refresh=True)
                for trial, outcome in pool.finished(timeout=1):
                    self.record(trial, outcome)

    def conclude(self, launch_flags: list[str]) -> None:
        metric, failed = self.spec.metric, self.having("failed")
        failures = [(trial.folder_name, self.label(trial.values), trial.reason) for trial in failed]
        if self.target_is_reached():
            console.say(f"{metric.name} reached its target of {metric.target:g}, so no more trials are started.")
        if finished := {self.folder / trial.folder_name: trial for trial in self.having("finished")}:
            entries = ranking.rank(list(finished), metric)
            headers, rows = leaderboard.as_table(entries, metric)
            console.show_table(headers, rows)
            leaderboard.write_csv(self.folder / LEADERBOARD, headers, rows)
            console.say(f"Leaderboard: {self.folder / LEADERBOARD}")
            labels = {folder: self.label(finished[folder].values) for entry in entries for folder in entry.folders}
            page.write(self.folder, self.state, [headers, *rows], labels, failures)
            best = finished[entries[0].folders[0]]
            self._link_best(best)
            flags = shlex.join([*launch_flags, *self.trial_flags(best.values)])
            console.say(f"Repeat the best: {invocation(self.command.recipe)} {flags}")
        if any(self.folder.glob("trial-*/wandb/offline-*")):
            console.say(f"Upload to wandb: wandb sync {shlex.quote(str(self.folder))}/trial-*/wandb/offline-*")
        if failed:
            console.show_table(["failed", "settings", "reason"], failures)
            again = "" if self.target_is_reached() else " The same command tries them again."
            raise Stop(f"{len(failed)} of {len(failed) + len(finished)} trials failed.{again}")

    def _link_best(self, trial: Trial) -> None:
        link = self.folder / BEST
        if link.is_symlink() and str(link.readlink()).startswith("trial-"):
            link.unlink()
        try:
            link.symlink_to(trial.folder_name)  # relative, so the folder can be moved
            console.say(f"Best run: {link} -> {trial.folder_name}")
        except OSError as error:  # the name is the user's, or the file system has no links
            console.say(f"Best run: {self.folder / trial.folder_name} (no link {BEST}: {error.strerror})")
