"""A run's folder: its names, its lock, and the rule that a run is never overwritten unasked."""

import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from launcher.errors import UserError
from launcher.settings.base import Goal, RunSettings
from launcher.storage import read_versioned, remove, write_json

FORMAT_VERSION = 1
SUMMARY, SETTINGS, METRICS, REPORT = "summary.json", "settings.yaml", "metrics.jsonl", "report.html"
MODEL, CHECKPOINTS = "model", "checkpoints"
WANDB, TENSORBOARD, MLFLOW = "wandb", "tensorboard", "mlflow"
REPLACEMENT = ".replacement"  # where a run grows until it has finished and can take an earlier one's place
# The first summaries stored no goals, and meant these.
UNDECLARED_GOALS = frozendict({"validation/accuracy": "maximize"}) | dict.fromkeys(
    ("validation/loss", "validation/perplexity", "validation/bits_per_byte"), "minimize"
)
# The summary goes last: while it stands, the folder is known to be a run.
CONTENTS = (
    *(MODEL, CHECKPOINTS, METRICS, SETTINGS, REPORT, "skipped.jsonl", "row_scores.json", "rows"),
    *(WANDB, TENSORBOARD, MLFLOW, SUMMARY),
)


def new_name(kind: str) -> Path:
    return Path("runs", f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def read_summary(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / SUMMARY, FORMAT_VERSION) if (folder / SUMMARY).is_file() else None


def read_goals(folder: Path) -> dict[str, Goal]:
    return dict((read_summary(folder) or {}).get("goals", UNDECLARED_GOALS))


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


def holds_work(folder: Path) -> bool:
    return (folder / MODEL).exists() or any(folder.glob(f"{CHECKPOINTS}/step-*"))


def check_usable(folder: Path, settings: RunSettings) -> None:
    if folder.is_file():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    summary = read_summary(folder)
    if summary is None:
        if taken := [name for name in CONTENTS if (folder / name).exists()]:
            raise UserError(f"{folder} is not a run, but holds {taken[0]}. Choose another --output_dir.")
        return
    if not (settings.resume or settings.overwrite or (summary["status"] == "failed" and not holds_work(folder))):
        raise UserError(
            f"{folder} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
            "or choose another --output_dir."
        )


def workplace(folder: Path, settings: RunSettings) -> Path:
    """Where this run writes, emptied unless it resumes. Call it while holding the folder's lock."""
    promote_replacement(folder)  # in case a kill interrupted that
    check_usable(folder, settings)
    replacement = folder / REPLACEMENT
    if settings.resume:
        return replacement if read_summary(replacement) else folder
    remove(replacement)
    if holds_work(folder):
        return replacement
    for name in CONTENTS:
        remove(folder / name)
    return folder


def promote_replacement(folder: Path) -> None:
    """Put a finished replacement in the earlier run's place. After a kill at any point, it can be called again."""
    replacement = folder / REPLACEMENT
    summary = read_summary(replacement)
    if not summary or summary["status"] != "finished":
        return
    cleared = replacement / ".cleared"
    if not cleared.exists():
        for name in CONTENTS[:-1]:
            remove(folder / name)
        cleared.touch()
    for path in sorted(set(replacement.iterdir()) - {cleared}, key=lambda path: path.name == SUMMARY):
        if path.is_dir():
            remove(folder / path.name)
        path.replace(folder / path.name)
    remove(replacement)


def record_end(folder: Path, status: int, message: str) -> None:
    """Note why a run ended early. The launcher does this, because a killed rank cannot."""
    if not (folder / SUMMARY).is_file():
        return
    with suppress(UserError, OSError), lock(folder) as held:
        ended = folder / REPLACEMENT if (folder / REPLACEMENT).exists() else folder
        summary = read_summary(ended)
        if summary and summary["status"] == "running":
            write_summary(ended, summary | {"status": "interrupted" if status > 128 else "failed", "error": message})
        held.release(force=True)
