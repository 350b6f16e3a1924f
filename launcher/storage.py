"""Writing files so that a crash leaves either the old state or the new one."""

import csv
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from launcher.errors import UserError

PARTIAL = ".partial"
DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
FORMULA = re.compile(r"(?![-+][\d.,]+\Z)[=+\-@\t\r]")


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor, which can be written to but not replaced."""
    return path.absolute().parent in DESCRIPTOR_FOLDERS or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it becomes `target` only once it is whole and on disk.

    What is replaced keeps its permissions, and a link keeps pointing at it.
    """
    if is_stream(target):
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, retired = (target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}") for _ in range(2))
    try:
        if target.is_file():
            draft.touch(0o600)  # the file may be private
        yield draft
        for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        if target.exists():
            with suppress(PermissionError):
                os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, draft)
        if draft.is_dir() and target.is_dir():
            target.rename(retired)
        draft.replace(target)
    finally:
        remove(draft)
        remove(retired)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_drafts(folder: Path, of: str = "*") -> None:
    """Delete what killed writers left. Call it only while holding the folder's lock."""
    for draft in folder.glob(f".{of}.*{PARTIAL}"):
        remove(draft)


def finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot hold, by null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(finite(value), indent=2) + "\n")


def write_csv(file: IO[str], rows: Iterable[Sequence[Any]], delimiter: str = ",") -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    csv.writer(file, delimiter=delimiter).writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in rows
    )


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a backup.") from error
    if content.get("format_version") not in range(1, version + 1):
        raise UserError(
            f"{path} has format {content.get('format_version')}, and this release reads up to {version}. "
            "Upgrade the package."
        )
    return content


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
    return hasher.hexdigest()
