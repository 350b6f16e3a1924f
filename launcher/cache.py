"""The cache folder: one folder per kind of content, and in it one entry per key."""

import fcntl
import json
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from launcher import console
from launcher.storage import remove, remove_drafts

ABOUT = "about.json"


def _claims(entry: Path) -> IO[str]:
    """The file that users of an entry lock together, and that clearing locks alone."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    return entry.with_suffix(".used").open("a+")


def keep_while_alive(entry: Path, user: object) -> None:
    """Protect an entry from `cache clear` until the object, or its process, is gone."""
    claims = _claims(entry)
    with suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(claims, fcntl.LOCK_SH)
    weakref.finalize(user, claims.close)


@contextmanager
def building(entry: Path) -> Iterator[None]:
    """Let one process at a time fill an entry; the others wait and then find it there."""
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        console.say(f"Waiting for another process that is computing the same {entry.parent.name}.")
        lock.acquire()
    try:
        keep_while_alive(entry, lock)
        remove_drafts(entry.parent, entry.name)
        yield
    finally:
        lock.release()


def entries(cache_dir: Path) -> list[Path]:
    """Their names are digests, which tells them from any folder of the user's."""
    return [about.parent for about in sorted(cache_dir.glob(f"*/{'[0-9a-f]' * 32}/{ABOUT}"))]


def _description(entry: Path) -> str:
    with suppress(ValueError, KeyError):
        return str(json.loads((entry / ABOUT).read_text())["description"])
    return "damaged"


def show(cache_dir: Path) -> None:
    rows = [
        (
            entry.parent.name,
            entry.name[:12],
            sum(path.stat().st_size for path in entry.rglob("*")) / 1e6,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.stat().st_mtime)),
            _description(entry),
        )
        for entry in entries(cache_dir)
    ]
    console.show_table(["kind", "key", "MB", "written", "content"], rows)
    console.say(f"{len(rows)} entries, {sum(row[2] for row in rows):,.1f} MB in {cache_dir}")


def clear(cache_dir: Path, key: str = "") -> None:
    removed = 0
    for entry in entries(cache_dir):
        if entry.name.startswith(key):
            with _claims(entry) as claims:
                try:
                    fcntl.flock(claims, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    console.say(f"Kept {entry.name[:12]}: a run is using it.")
                    continue
                remove(entry)
                removed += 1
    console.say(f"Removed {removed} entries from {cache_dir}")
