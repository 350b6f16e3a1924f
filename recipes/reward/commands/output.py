"""What the commands that write rows have in common."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from launcher.runtime.world import World
from recipes.common.data.rows import BrokenRow
from recipes.common.data.writers import row_writer
from recipes.reward.data.encoding import Encoded, RowEncoder
from recipes.reward.data.unlabelled import Request

type Writer = AbstractContextManager[Callable[[dict[str, Any]], object]]


@contextmanager
def rows_output(path: Path | None, world: World) -> Iterator[Callable[[], Writer]]:
    """Yields what opens the output. Where that is standard output, messages go to standard error meanwhile."""
    standard_output = sys.stdout
    with redirect_stdout(sys.stdout if path else sys.stderr):
        yield lambda: row_writer(path, standard_output) if world.is_main else nullcontext(lambda _: None)


def with_columns(values: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A column of the user's that has an added one's name is kept, as input_NAME."""
    row = dict(values)
    for name in added.keys() & values.keys():
        kept = f"input_{name}"
        while kept in row:
            kept = f"input_{kept}"
        row[kept] = row.pop(name)
    return row | added


def encoded_requests(chunk: Sequence[Request], rows: RowEncoder, *, together: bool) -> list[list[Encoded] | BrokenRow]:
    sound = iter(rows.encode([request.texts for request in chunk if not request.problem], together=together))
    return [request.problem or next(sound) for request in chunk]
