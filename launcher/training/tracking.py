"""One run per launch in each of accelerate's trackers. None prompts, ends a run, or gets a text or a folder."""

import netrc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse

import yaml
from accelerate import Accelerator
from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker
lazy import mlflow
lazy import wandb

from launcher import console
from launcher.errors import first_line
from launcher.run_folder import MLFLOW, TENSORBOARD, WANDB
from launcher.settings.base import DEFAULT_PROJECT, RunSettings, flatten, without_folders


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        host = urlparse(wandb.setup().settings.base_url).netloc
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    return False


def choose_mode(asked: str) -> str:
    """Under `auto`, wandb's variables and settings files decide, as `wandb offline` and `wandb disabled` write them."""
    mode = asked
    if asked == "auto":
        if os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes", "on"):
            return "disabled"
        mode = os.environ.get("WANDB_MODE") or wandb.setup().settings.mode
    if mode == "disabled":
        return mode
    if mode in ("online", "shared", "run") and _logged_in():
        return "online"
    if "online" in (asked, os.environ.get("WANDB_MODE")) and mode == "online":
        console.say("wandb: not logged in, so logging offline. Run `wandb login` to change that.")
    return "offline"


def _config(settings: RunSettings) -> dict[str, Any]:
    flags = flatten(settings.experiment()).items()
    return dict(without_folders({n: v for n, v in flags if n not in settings.PRIVATE and not n.startswith("wandb.")}))


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name != "step" and isinstance(value, int | float)}


class _Wandb:
    def __init__(self, settings: RunSettings, folder: Path, run_id: str, mode: str) -> None:
        self.mode = mode
        if mode == "online":
            try:
                self._start(settings, folder, id=run_id, resume="allow")
                console.say(f"wandb: {self.tracker.run.url}")
            except wandb.Error as error:
                console.say(f"wandb: cannot reach the service ({first_line(error)}), so logging offline.")
                self.mode = "offline"
        if self.mode == "offline":
            self._start(settings, folder, id=run_id)

    def _start(self, settings: RunSettings, folder: Path, **identity: str) -> None:
        assert settings.output_dir
        chosen = settings.wandb
        arguments = identity | {
            "mode": self.mode,
            "dir": folder,
            "entity": chosen.entity,
            "group": chosen.group,
            "name": chosen.name or os.environ.get("WANDB_NAME", settings.output_dir.name),
            "tags": chosen.tags or None,
            "config": _config(settings),
            # The console, the command line and a git diff can all hold users' text.
            "settings": wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False, silent=True, init_timeout=30
            ),
        }
        self.tracker = WandBTracker(chosen.project or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT), **arguments)
        self.tracker.start()
        # Our own axis: after a resume wandb would drop rows below its last step.
        for pattern, axis in {"*": "step", **settings.AXES}.items():
            self.tracker.run.define_metric(pattern, step_metric=axis)

    def log(self, row: dict[str, Any], step: int) -> None:
        self.tracker.log(row)

    def finish(self, summary: dict[str, Any], step: int, failed: bool) -> None:
        self.tracker.run.summary.update(summary)
        self.tracker.run.finish(exit_code=int(failed))


class _TensorBoard:
    def __init__(self, settings: RunSettings, folder: Path, run_id: str) -> None:
        self.tracker = TensorBoardTracker(TENSORBOARD, folder)
        self.tracker.start()
        self.tracker.log({"settings": f"```\n{yaml.safe_dump(_config(settings), sort_keys=False)}```"}, 0)

    def log(self, row: dict[str, Any], step: int) -> None:
        self.tracker.log(_numbers(row), step)

    def finish(self, summary: dict[str, Any], step: int, failed: bool) -> None:
        self.log(summary, step)
        self.tracker.finish()


class _MLflow:
    def __init__(self, settings: RunSettings, folder: Path, run_id: str) -> None:
        assert settings.output_dir
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own 7 hold a run up for minutes
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        self.server, artifacts = os.environ.get("MLFLOW_TRACKING_URI"), None
        if not self.server:
            (folder / MLFLOW).mkdir(exist_ok=True)
            mlflow.set_tracking_uri(f"sqlite:///{quote(str(folder / MLFLOW / 'mlflow.db'))}")
            artifacts = (settings.output_dir / MLFLOW / "artifacts").as_uri()
        try:
            self._start(settings, settings.output_dir.name, run_id, artifacts)
        except Exception:
            mlflow.set_tracking_uri(self.server)
            raise

    def _start(self, settings: RunSettings, name: str, run_id: str, artifacts: str | None) -> None:
        client, project = mlflow.MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project, artifacts)
        earlier = client.search_runs([experiment], f"tags.launcher_id = '{run_id}'")
        # A run that accelerate made would be tagged with the program's path, the user's name and the git remote.
        run = earlier[0] if earlier else client.create_run(experiment, tags={"launcher_id": run_id}, run_name=name)
        self.tracker = MLflowTracker(project, run_id=run.info.run_id)
        self.tracker.start()
        if not earlier:  # a parameter cannot be changed, and a resumed run may change some
            self.tracker.store_init_configuration(_config(settings))

    def log(self, row: dict[str, Any], step: int) -> None:
        named = {re.sub(r"[^\w.\-/ ]", "_", name): value for name, value in _numbers(row).items()}
        self.tracker.log(named, step, synchronous=False)

    def finish(self, summary: dict[str, Any], step: int, failed: bool) -> None:
        try:
            self.log(summary, step)
            mlflow.flush_async_logging()
        finally:
            mlflow.end_run("FAILED" if failed else "FINISHED")
            mlflow.set_tracking_uri(self.server)  # a sweep's next trial has a folder of its own


class Tracker:
    """Drives accelerate's trackers one by one: its own `log` would let one's failure cost the others their rows, and
    its `end_training` would end the process group, which a sweep's next trial needs.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.step = accelerator, 0
        self.live: dict[str, _Wandb | _TensorBoard | _MLflow] = {}
        self.mode = "disabled"  # wandb's

    def start(self, settings: RunSettings, folder: Path, run_id: str) -> None:
        for name in dict.fromkeys(settings.log_with) if self.accelerator.is_main_process else ():
            with self._harmless(name):
                if name != WANDB:
                    self.live[name] = (_MLflow if name == MLFLOW else _TensorBoard)(settings, folder, run_id)
                elif (mode := choose_mode(settings.wandb.mode)) != "disabled":
                    self.live[name] = started = _Wandb(settings, folder, run_id, mode)
                    self.mode = started.mode

    def log(self, row: dict[str, Any]) -> None:
        self.step = row["step"]
        for name, tracker in list(self.live.items()):
            with self._harmless(name):
                tracker.log(row, self.step)

    def upload_page(self, path: Path) -> None:
        if tracker := self.live.get(WANDB):
            with self._harmless(WANDB):
                tracker.log({"report": wandb.Html(path.read_text(encoding="utf-8"), inject=False)}, self.step)

    def finish(self, summary: dict[str, Any], *, failed: bool) -> None:
        while self.live:
            name, tracker = self.live.popitem()
            with self._harmless(name):
                tracker.finish(summary, self.step, failed)

    @contextmanager
    def _harmless(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tracker := self.live.pop(name, None):
                with suppress(Exception):
                    tracker.finish({}, self.step, True)
            self.mode = "disabled" if name == WANDB else self.mode
            console.say(f"{name} failed ({first_line(error)}). The run goes on; its figures are in metrics.jsonl.")
