"""Telling the user what became of their rows."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from launcher import console
from recipes.common.data.rows import SkippedRow

ENCODING_NAMES = frozendict(cp1252="Windows-1252 (cp1252)", utf_16="UTF-16")


def show_encodings(encodings: dict[str, str]) -> None:
    for encoding, count in Counter(encodings.values()).items():
        names = ", ".join([name for name in encodings if encodings[name] == encoding][:5])
        console.say(f"  {count:,} file(s) read as {ENCODING_NAMES.get(encoding, encoding)}, not as UTF-8: {names}")


def show_skipped(rows: Sequence[SkippedRow]) -> None:
    for reason, count in Counter(row.reason for row in rows).items():
        console.say(f"  skipped {count:,} ({reason}):")
        for row in [row for row in rows if row.reason == reason][:5]:
            console.say(f"    {row.file}, line {row.line}{': ' + row.detail if row.detail else ''}")


def show_unused_fields(fields: Sequence[str]) -> None:
    if fields:
        console.say(f"Message fields not used: {', '.join(ascii(field)[1:-1] for field in fields[:30])}")


def write_skipped(folder: Path, rows: Sequence[SkippedRow]) -> None:
    if rows:
        (folder / "skipped.jsonl").write_text("".join(json.dumps(asdict(row)) + "\n" for row in rows))


def quoted(text: str, length: int = 600) -> str:
    """Users' text for a terminal: shortened in the middle, with control characters escaped."""
    return repr(text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}")
