"""The cache folder: prepared tokens and frozen features, one folder per key."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from launcher import console
from launcher.storage import remove, remove_drafts

KINDS = ("tokens", "features")
ABOUT = "about.json"


def _lock(entry: Path) -> FileLock:
    entry.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(entry.with_suffix(".lock"))


@contextmanager
def building(entry: Path) -> Iterator[None]:
    """Let one process at a time fill an entry; the others wait and then find it there."""
    lock = _lock(entry)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        console.say(f"Waiting for another process that is computing the same {entry.parent.name}.")
        lock.acquire()
    try:
        remove_drafts(entry.parent, entry.name)
        yield
    finally:
        lock.release()


def entries(cache_dir: Path) -> list[Path]:
    return [about.parent for kind in KINDS for about in sorted((cache_dir / kind).glob(f"[!.]*/{ABOUT}"))]


def show(cache_dir: Path) -> None:
    rows = [
        (
            entry.parent.name,
            entry.name[:12],
            sum(path.stat().st_size for path in entry.rglob("*")) / 1e6,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.stat().st_mtime)),
            json.loads((entry / ABOUT).read_text())["description"],
        )
        for entry in entries(cache_dir)
    ]
    console.show_table(["kind", "key", "MB", "written", "content"], rows)
    console.say(f"{len(rows)} entries, {sum(row[2] for row in rows):,.1f} MB in {cache_dir}")


def clear(cache_dir: Path, key: str = "") -> None:
    removed = 0
    for entry in entries(cache_dir):
        if entry.name.startswith(key):
            try:
                with _lock(entry).acquire(timeout=0):
                    remove(entry)
                    removed += 1
            except Timeout:
                console.say(f"Kept {entry.name[:12]}: a run is using it.")
    console.say(f"Removed {removed} entries from {cache_dir}")
