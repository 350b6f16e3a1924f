"""One wandb run per launch. It never prompts, never ends a run, and sends no text of the user's."""

import netrc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from launcher import console
from launcher.errors import first_line
from launcher.settings.base import DEFAULT_PROJECT, RunSettings, flatten


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    with suppress(OSError, netrc.NetrcParseError):
        host = urlparse(wandb.setup().settings.base_url).netloc
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    return False


class Tracker:
    def __init__(self) -> None:
        self.run: Any = None
        self.mode = "disabled"

    def start(self, settings: RunSettings, folder: Path, run_id: str) -> None:
        chosen = settings.wandb
        mode = os.environ.get("WANDB_MODE", "auto") if chosen.mode == "auto" else chosen.mode
        if mode == "disabled":
            return
        with self._harmless():
            import wandb

            self.mode = "online" if mode in ("auto", "online") and _logged_in() else "offline"
            if mode == "online" != self.mode:
                console.say("wandb: not logged in, so logging offline. Run `wandb login` to change that.")
            config = {
                name: value
                for name, value in flatten(settings.experiment()).items()
                if name not in settings.PRIVATE and not name.startswith("wandb.")
            }
            arguments = {
                "id": run_id,
                "dir": folder,
                "project": chosen.project or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
                "entity": chosen.entity,
                "group": chosen.group,
                "name": chosen.name or os.environ.get("WANDB_NAME", folder.name),
                "tags": chosen.tags or None,
                "config": config,
                # The console, the command line and a git diff can all hold users' text.
                "settings": wandb.Settings(
                    console="off", x_disable_meta=True, disable_git=True, save_code=False, silent=True, init_timeout=30
                ),
            }
            if self.mode == "online":
                try:
                    self.run = wandb.init(mode="online", resume="allow", **arguments)
                    console.say(f"wandb: {self.run.url}")
                except wandb.Error as error:
                    console.say(f"wandb: cannot reach the service ({first_line(error)}), so logging offline.")
                    self.mode = "offline"
            if self.mode == "offline":
                self.run = wandb.init(mode="offline", **arguments)
            # Our own axis: after a resume wandb would drop rows below its last step.
            self.run.define_metric("*", step_metric="step")
            self.run.define_metric("fit/*", step_metric="fit/l2")

    def log(self, row: dict[str, Any]) -> None:
        if self.run:
            with self._harmless():
                self.run.log(row)

    def upload_page(self, path: Path) -> None:
        if self.run:
            with self._harmless():
                import wandb

                self.run.log({"report": wandb.Html(path.read_text(encoding="utf-8"), inject=False)})

    def finish(self, summary: dict[str, Any], *, failed: bool) -> None:
        if self.run:
            with self._harmless():
                self.run.summary.update(summary)
                self.run.finish(exit_code=int(failed))
        self.run = None

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run, self.mode = None, "disabled"
            console.say(f"wandb failed ({first_line(error)}). The run goes on; its figures are in metrics.jsonl.")
