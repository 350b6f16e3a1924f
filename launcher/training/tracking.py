"""One wandb run per launch, through accelerate. It never prompts, never ends a run, and sends no text or path."""

import netrc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from accelerate import Accelerator
lazy import wandb

from launcher import console
from launcher.errors import first_line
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


class Tracker:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.mode = accelerator, "disabled"

    @property
    def run(self) -> Any:
        return self.accelerator.get_tracker("wandb", unwrap=True) if self.accelerator.trackers else None

    def start(self, settings: RunSettings, folder: Path, run_id: str) -> None:
        with self._harmless():
            self.mode = choose_mode(settings.wandb.mode)
            if self.mode == "online":
                try:
                    self._start(settings, folder, id=run_id, resume="allow")
                    console.say(f"wandb: {self.run.url}")
                except wandb.Error as error:
                    console.say(f"wandb: cannot reach the service ({first_line(error)}), so logging offline.")
                    self.mode = "offline"
            if self.mode == "offline":
                self._start(settings, folder, id=run_id)

    def _start(self, settings: RunSettings, folder: Path, **identity: str) -> None:
        assert settings.output_dir
        chosen, flags = settings.wandb, flatten(settings.experiment())
        config = {
            name: v for name, v in flags.items() if name not in settings.PRIVATE and not name.startswith("wandb.")
        }
        arguments = identity | {
            "mode": self.mode,
            "dir": folder,
            "entity": chosen.entity,
            "group": chosen.group,
            "name": chosen.name or os.environ.get("WANDB_NAME", settings.output_dir.name),
            "tags": chosen.tags or None,
            "config": without_folders(config),
            # The console, the command line and a git diff can all hold users' text.
            "settings": wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False, silent=True, init_timeout=30
            ),
        }
        self.accelerator.log_with, self.accelerator.trackers = ["wandb"], []
        project = chosen.project or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT)
        self.accelerator.init_trackers(project, init_kwargs={"wandb": arguments})
        # Our own axis: after a resume wandb would drop rows below its last step.
        for pattern, axis in {"*": "step", **settings.AXES}.items():
            self.run.define_metric(pattern, step_metric=axis)

    def log(self, row: dict[str, Any]) -> None:
        with self._harmless():
            self.accelerator.log(row)

    def upload_page(self, path: Path) -> None:
        if self.run:
            self.log({"report": wandb.Html(path.read_text(encoding="utf-8"), inject=False)})

    def finish(self, summary: dict[str, Any], *, failed: bool) -> None:
        """accelerate's `end_training` would also end the process group, which a sweep's next trial needs."""
        if self.run:
            with self._harmless():
                self.run.summary.update(summary)
                self.run.finish(exit_code=int(failed))
        self.accelerator.trackers = []

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.accelerator.trackers, self.mode = [], "disabled"
            console.say(f"wandb failed ({first_line(error)}). The run goes on; its figures are in metrics.jsonl.")
