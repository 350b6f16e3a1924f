"""Telling the user what became of their rows."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from launcher import console


def show_skipped(rows: list[dict[str, Any]]) -> None:
    for reason, count in Counter(row["reason"] for row in rows).items():
        console.say(f"  skipped {count:,} ({reason}):")
        for row in [row for row in rows if row["reason"] == reason][:5]:
            console.say(f"    {row['file']}, line {row['line']}{': ' + row['detail'] if row['detail'] else ''}")


def write_skipped(folder: Path, rows: list[dict[str, Any]]) -> None:
    if rows:
        (folder / "skipped.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def quoted(text: str, length: int = 600) -> str:
    """Users' text for a terminal: shortened in the middle, with control characters escaped."""
    return repr(text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}")
