"""Rows that a caller holds in memory, as a file that ranks can read. Equal rows get the same path."""

import datetime
import decimal
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher import cache
from launcher.errors import UserError
from launcher.storage import PARTIAL, file_digest, write_json

SHAPES = "Give a path, a list of dicts, a datasets.Dataset or a DataFrame."


def holds_rows(value: Any) -> bool:
    """Rather than a setting's plain value, or a list of sources."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) and not hasattr(item, "column_names") for item in value)
    is_table = hasattr(value, "columns") or hasattr(value, "column_names")
    return is_table or isinstance(value, Iterator)


def plain(value: Any) -> Any:
    """The value in JSON's types. NaN, which is how tables spell a missing cell, becomes null."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return None if value != value else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return plain(value.tolist())
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike | decimal.Decimal | uuid.UUID | datetime.timedelta):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is no text, number, list or dict")


def _records(rows: Any, name: str) -> Iterable[Any]:
    if isinstance(rows, Mapping):
        raise UserError(f"{name} has the splits {', '.join(rows)}. Give one of them, as in data[{next(iter(rows))!r}].")
    if not hasattr(rows, "itertuples"):
        return rows
    frame = rows.reset_index(allow_duplicates=True) if any(rows.index.names) else rows
    if not frame.columns.is_unique:
        raise UserError(f"{name} has two columns called {frame.columns[frame.columns.duplicated()][0]}. Rename one.")
    return (dict(zip(frame.columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def store(rows: Any, name: str, cache_dir: Path, user: object) -> Path:
    """`cache clear` leaves the file alone while `user` lives. A row's line in the file is its number."""
    home, count = cache_dir / "given", 0
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", home) as scratch:
        draft = Path(scratch, "rows")
        with draft.open("w") as file:
            for count, row in enumerate(_records(rows, name), 1):
                if not isinstance(row, Mapping):
                    raise UserError(f"Row {count:,} of {name} is a {type(row).__name__}, not a dict. {SHAPES}")
                try:
                    file.write(f"{',' if count > 1 else '['}{json.dumps(plain(row))}\n")
                except TypeError as error:
                    raise UserError(f"Row {count:,} of {name}: {error}. Convert or drop that column.") from error
            file.write("]\n")
        if not count:
            raise UserError(f"{name} has no rows. {SHAPES}")
        entry = home / file_digest(draft)
        cache.keep_while_alive(entry, user)
        write_json(entry / cache.ABOUT, {"description": f"{count:,} rows given from Python"})
        return draft.replace(entry / f"rows-{entry.name[:8]}.json")
