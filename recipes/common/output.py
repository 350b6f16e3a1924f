"""What the commands that write rows have in common."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from launcher.runtime.world import World
from recipes.common.data.writers import row_writer

type Writer = AbstractContextManager[Callable[[dict[str, Any]], object]]


@contextmanager
def rows_output(path: Path | None, world: World) -> Iterator[Callable[[], Writer]]:
    """Yields what opens the output. Where that is standard output, messages go to standard error meanwhile."""
    standard_output = sys.stdout
    with redirect_stdout(sys.stdout if path else sys.stderr):
        yield lambda: row_writer(path, standard_output) if world.is_main else nullcontext(lambda _: None)


def with_columns(values: dict[str, Any], added: dict[str, Any], displaced: Iterable[str] = ()) -> dict[str, Any]:
    """A column of the user's that is displaced, or has an added one's name, is kept as input_NAME."""
    row, leaving = dict(values), {*added, *displaced}
    for name in filter(leaving.__contains__, values):
        kept = f"input_{name}"
        while kept in row:
            kept = f"input_{kept}"
        row[kept] = row.pop(name)
    return row | added
