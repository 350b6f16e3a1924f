"""sweep.json: a sweep's trials, and what the commands that show a sweep need to know of it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from launcher.settings.base import Goal
from launcher.storage import read_versioned, write_json

FORMAT_VERSION = 1
STATE, LOG = "sweep.json", "log.txt"


@dataclass
class Trial:
    number: int
    values: dict[str, Any]
    units: dict[str, Any] = field(default_factory=dict)  # the point in optuna's search space
    status: str = "waiting"  # running, finished or failed
    reason: str = ""
    result: float | None = None

    @property
    def folder_name(self) -> str:
        return f"trial-{self.number:03d}"


@dataclass
class State:
    identity: str
    metric: str
    varied: list[str]  # the settings that differ between trials, by their keys in wandb's config
    wandb: dict[str, Any]
    goal: Goal | None = None  # the first sweeps stored none
    axes: dict[str, str] = field(default_factory=dict)  # as the recipe declares them
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / STATE).is_file():
            return None
        stored = read_versioned(folder / STATE, FORMAT_VERSION)
        stored["trials"] = [Trial(**trial) for trial in stored["trials"]]
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__ if name in stored})

    def write(self, folder: Path) -> None:
        write_json(folder / STATE, {"format_version": FORMAT_VERSION} | asdict(self))
