"""Writing rows in the format that the output's suffix names. A value that a table has no cell for becomes JSON."""

import gzip
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

lazy import openpyxl
lazy import pyarrow
lazy import pyarrow.parquet
lazy from openpyxl.cell.cell import WriteOnlyCell

from launcher.errors import UserError
from launcher.storage import atomic, finite, write_csv
from recipes.common.data.sources import suffix_of
from recipes.common.data.spool import Spool

type Values = dict[str, Any]
type Rows = Iterable[Values]  # may be read more than once
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
XLSX_CHARACTERS, XLSX_ROWS = 32_767, 1_048_575
ROWS_PER_GROUP = 8192


def _json(value: Any) -> str:
    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _cell(value: Any) -> Any:
    value = finite(value)
    if isinstance(value, dict | list) or (isinstance(value, int) and abs(value) >= 10**15):  # a sheet would round it
        value = _json(value)
    return value if isinstance(value, int | float | None) else str(value).encode(errors="backslashreplace").decode()


def check_writable(path: Path | None, rows: Iterable[Values]) -> int:
    """Refuse what the format cannot hold, before any work is spent on it. Returns the number of rows."""
    suffix, count = suffix_of(path) if path else "", 0
    if path and (suffix in (".xls", ".ods", ".numbers") or path.name.lower().endswith((".xlsx.gz", ".parquet.gz"))):
        raise UserError(f"Cannot write {path}. End the name with .jsonl, .json, .csv, .tsv, .parquet or .xlsx.")
    for count, row in enumerate(rows, 1):
        if suffix == ".xlsx" and (count > XLSX_ROWS or any(len(str(_cell(v))) > XLSX_CHARACTERS for v in row.values())):
            raise UserError(
                f"Row {count:,} does not fit {path}: a sheet holds {XLSX_ROWS:,} rows, and a cell "
                f"{XLSX_CHARACTERS:,} characters. Write .csv, .parquet or .jsonl instead."
            )
    return count


@contextmanager
def row_writer(path: Path | None, fallback: IO[str] | None = None) -> Iterator[Callable[[Values], object]]:
    """Yields a function that takes each row. With no path, JSON Lines go to `fallback`, or standard output."""
    if path is None:
        yield lambda row: print(_json(row), file=fallback or sys.stdout)
        return
    suffix = suffix_of(path)
    with atomic(path) as draft, (gzip.open if path.suffix.lower() == ".gz" else open)(draft, "wb") as file:
        if suffix not in WHOLE_FILE_WRITERS:
            yield lambda row: file.write(f"{_json(row)}\n".encode(errors="backslashreplace"))
            return
        # A table's columns are known only after its last row.
        with Spool[Values]() as spool:
            yield spool.append
            WHOLE_FILE_WRITERS[suffix](file, spool)


def _table(rows: Rows) -> Iterator[list[Any]]:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    yield [_cell(name) for name in columns]
    yield from ([_cell(row.get(name)) for name in columns] for row in rows)


def _write_json(file: IO[bytes], rows: Rows) -> None:
    file.write(b"[")
    for number, row in enumerate(rows):
        file.write(f"{',' * bool(number)}\n{_json(row)}".encode(errors="backslashreplace"))
    file.write(b"\n]\n")


def _write_delimited(file: IO[bytes], rows: Rows, delimiter: str) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
    write_csv(text, _table(rows), delimiter)
    text.detach()


def _write_xlsx(file: IO[bytes], rows: Rows) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        cell.data_type = "s"  # never a formula or an error code
        return cell

    for cells in _table(rows):
        sheet.append([text_cell(cell) if isinstance(cell, str) else cell for cell in cells])
    book.save(file)


def _write_parquet(file: IO[bytes], rows: Rows) -> None:
    fields: dict[str, Any] = {}  # None for a column whose values have no common type
    for group in itertools.batched(rows, ROWS_PER_GROUP, strict=False):
        for name in dict.fromkeys(name for row in group for name in row):
            try:
                found = pyarrow.schema([(name, pyarrow.array([row.get(name) for row in group]).type)])
                if fields.setdefault(name, found):
                    fields[name] = pyarrow.unify_schemas([fields[name], found], promote_options="permissive")
                if "struct<>" in str(fields[name]):  # Parquet has no empty record
                    fields[name] = None
            except pyarrow.ArrowException, OverflowError, UnicodeError:
                fields[name] = None
    schema = pyarrow.schema([found[0] if found else (name, pyarrow.string()) for name, found in fields.items()])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in itertools.batched(rows, ROWS_PER_GROUP, strict=False):
            typed = [{n: v if fields[n] or v is None else str(_cell(v)) for n, v in row.items()} for row in group]
            writer.write_table(pyarrow.Table.from_pylist(typed, schema))


WHOLE_FILE_WRITERS: frozendict[str, Callable[[Any, Rows], None]] = frozendict(
    {
        ".json": _write_json,
        ".csv": partial(_write_delimited, delimiter=","),
        ".tsv": partial(_write_delimited, delimiter="\t"),
        ".xlsx": _write_xlsx,
        ".parquet": _write_parquet,
    }
)
