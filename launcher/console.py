"""What the user sees: lines, tables and progress. Markup is off, so users' text stays text."""

import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

PLAIN_LINE_SECONDS = 10
silent = False  # set on every rank but the first


def console() -> Console:
    screen = Console(markup=False, highlight=False, emoji=False, quiet=silent, force_jupyter=False)
    if not screen.is_terminal:
        screen.width = 200
    return screen


def say(text: str) -> None:
    if not silent:
        print(text, flush=True)


def warn(text: str) -> None:
    """From any rank, and never among a command's results."""
    print(text, file=sys.stderr, flush=True)


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        built.add_column(header, overflow="fold")
    for row in rows:
        built.add_row(*map(number, row))
    return built


def show_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    console().print(table(headers, rows))


def rows_with_intervals(metrics: dict[str, float]) -> list[tuple[str, str]]:
    rows = []
    for name, value in metrics.items():
        if not name.endswith(("_low", "_high")):
            low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
            rows.append((name, number(value) + ("" if low is None else f"  (95%: {low:.3f} to {high:.3f})")))
    return rows


class Bar:
    """A progress bar on a terminal, and a plain line every few seconds anywhere else."""

    def __init__(self, title: str, total: int | None, unit: str = "tokens") -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = 0
        self.started = self.printed = time.monotonic()
        screen = console()
        columns = [TextColumn(title, markup=False), BarColumn(20), TaskProgressColumn()]
        columns.append(TextColumn("{task.description}", markup=False))
        self.live = Progress(*columns, console=screen, transient=True, disable=silent or not screen.is_terminal)
        self.line = self.live.add_task("", total=total)

    def __enter__(self) -> Self:
        self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.live.disable:
            self.live.stop()

    def advance(self, amount: int, note: str = "", *, force: bool = False) -> None:
        self.done += amount
        now = time.monotonic()
        rate = self.done / max(now - self.started, 1e-9)
        parts = [note, f"{rate:,.0f} {self.unit}/s"]
        if self.total and rate:
            parts.append(f"{timedelta(seconds=round(max(self.total - self.done, 0) / rate))} left")
        status = ", ".join(filter(None, parts))
        self.live.update(self.line, completed=self.done, description=status)
        if self.live.disable and (force or now - self.printed > PLAIN_LINE_SECONDS):
            self.printed = now
            share = f"{min(self.done / self.total, 1):.0%}" if self.total else f"{self.done:,} {self.unit}"
            say(f"{self.title} {share}: {status}")
