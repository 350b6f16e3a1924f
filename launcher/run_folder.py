"""A run's folder: its names, its lock, and the rule that a run is never overwritten unasked."""

import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from launcher.errors import UserError
from launcher.settings.base import RunSettings
from launcher.storage import read_versioned, remove, write_json

FORMAT_VERSION = 1
SUMMARY, SETTINGS, METRICS, REPORT = "summary.json", "settings.yaml", "metrics.jsonl", "report.html"
MODEL, CHECKPOINTS = "model", "checkpoints"
# The summary goes last: while it stands, the folder is known to be a run.
CONTENTS = (MODEL, CHECKPOINTS, METRICS, SETTINGS, REPORT, "skipped.jsonl", "wandb", SUMMARY)


def new_name(kind: str) -> Path:
    return Path("runs", f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def read_summary(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / SUMMARY, FORMAT_VERSION) if (folder / SUMMARY).is_file() else None


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION} | summary)


def lock(folder: Path) -> FileLock:
    """Take the folder. The operating system frees the lock when its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=1)
    except Timeout:
        raise UserError(f"Another live run is using {folder}. Wait for it, or choose another --output_dir.") from None
    return held


def check_usable(folder: Path, settings: RunSettings) -> None:
    if folder.is_file():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    summary = read_summary(folder)
    if summary is None:
        if taken := [name for name in CONTENTS if (folder / name).exists()]:
            raise UserError(f"{folder} is not a run, but holds {taken[0]}. Choose another --output_dir.")
        return
    left_nothing = summary["status"] == "failed" and not any(folder.glob(f"{CHECKPOINTS}/step-*"))
    if not (settings.resume or settings.overwrite or (left_nothing and not (folder / MODEL).exists())):
        raise UserError(
            f"{folder} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
            "or choose another --output_dir."
        )


def empty(folder: Path) -> None:
    for name in CONTENTS:
        remove(folder / name)


def record_end(folder: Path, status: int, message: str) -> None:
    """Note why a run ended early. The launcher does this, because a killed rank cannot."""
    if not (folder / SUMMARY).is_file():
        return
    with suppress(UserError, OSError), lock(folder) as held:
        summary = read_summary(folder)
        if summary and summary["status"] == "running":
            write_summary(folder, summary | {"status": "interrupted" if status > 128 else "failed", "error": message})
        held.release(force=True)
