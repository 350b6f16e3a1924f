"""Rows from CSV, TSV and xlsx. No cell is converted, so the answers NA and 007 stay what they are."""

import csv
import datetime
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

lazy import openpyxl

from launcher.errors import UserError
from recipes.common.data.json_rows import too_long
from recipes.common.data.rows import Row, plain_name

HEADER_SEARCH_ROWS = 30
TOTALS, FIGURE = re.compile(r"(grand )?totals?:?", re.IGNORECASE), re.compile(r"-?[\d.,]+")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
NEEDS_QUOTES = re.compile(r'[",;]|^\s|\s$|^$')  # what makes a spreadsheet quote a cell
Known = Callable[[str], bool]
Cells = tuple[int, Sequence[Any]]  # the line, and its cells


def _header_strength(cells: Sequence[Any], known: Known) -> tuple[int, int]:
    names = [plain_name(cell) for cell in cells if isinstance(cell, str) and cell.strip()]
    return sum(map(known, set(names))), len(names)


def _is_totals(cells: Sequence[Any]) -> bool:
    label, *others = (text for cell in cells if (text := str(cell).strip()))
    return bool(TOTALS.fullmatch(label) and others and all(map(FIGURE.fullmatch, others)))


def _rows_under_header(lines: Iterable[Cells], name: str, known: Known, limit: int) -> Iterator[Row]:
    """The header is the early row with the most known names; what stands above it is a title."""
    filled = ((line, cells) for line, cells in lines if any(str(cell).strip() for cell in cells))
    early = list(itertools.islice(filled, HEADER_SEARCH_ROWS))
    if not early:
        return
    header_at = max(range(len(early)), key=lambda index: _header_strength(early[index][1], known))
    strengths = [_header_strength(cells, known) for _, cells in early]
    if strengths[header_at][0] < 2:  # one known word is no proof: a data row may hold it
        header_at = next(index for index, (_, names) in enumerate(strengths) if names >= strengths[header_at][1])
    header = [str(cell).strip() for cell in early[header_at][1]]
    names = [plain_name(column) for column in header if column]
    if repeated := [column for column in names if names.count(column) > 1 and known(column)]:
        raise UserError(f"{name} has two columns called {repeated[0]}. Rename one.")
    width = max(index + 1 for index, column in enumerate(header) if column)
    for line, cells in itertools.chain(early[header_at + 1 :], filled):
        if len(cells) < width or any(str(cell).strip() for cell in cells[width:]):
            problem = f"it has {len(cells)} cells and the header has {width}; quote text that holds the separator"
            yield Row(name, line, problem=problem)
        elif sum(len(str(cell)) for cell in cells) > limit:
            yield Row(name, line, problem=too_long(limit))
        elif _is_totals(cells):
            yield Row(name, line, problem="it looks like a row of totals, not like data; delete it")
        elif [str(cell).strip() for cell in cells] != header:  # exports joined end to end repeat it
            yield Row(name, line, {column: cell for column, cell in zip(header, cells, strict=False) if column})


def _quotes_are_text(file: IO[str], header: str, limit: int) -> bool:
    """Many tools write tabs with no quoting at all. The whole file is looked at, since one late cell may tell."""
    if QUOTED.match(header):
        return False
    start, tabs = file.tell(), header.count("\t")
    lines = (line.removesuffix("\n") for line in iter(lambda: file.readline(limit), ""))
    ragged = stray = needed = 0
    for line in itertools.dropwhile(lambda line: line != header, lines):
        if line.count("\t") != tabs:  # as are the parts of a row with a line break or a tab in a quoted cell
            ragged += bool(line.strip())
        elif '"' in line:
            for cell in (cell for cell in line.split("\t") if cell.startswith('"')):
                if QUOTED.fullmatch(cell):
                    needed += bool(NEEDS_QUOTES.search(cell[1:-1]))
                else:
                    stray += 1
    file.seek(start)
    return stray > 2 * ragged or not (ragged or needed)


def csv_rows(file: IO[str], name: str, known: Known, limit: int) -> Iterator[Row]:
    csv.field_size_limit(limit)
    start = file.tell()
    early = file.read(2**16).split("\n")[:HEADER_SEARCH_ROWS]
    file.seek(start)
    delimiter = max(
        ",;\t|", key=lambda mark: max(_header_strength(line.replace('"', "").split(mark), known) for line in early)
    )
    header = max(early, key=lambda line: _header_strength(line.replace('"', "").split(delimiter), known))
    spaced = header.count(delimiter) == header.count(f"{delimiter} ") > 0
    quote = None if delimiter == "\t" and _quotes_are_text(file, header, limit) else '"'
    reader = csv.reader(file, delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)

    def lines() -> Iterator[Cells]:
        line = 1
        try:
            for cells in reader:
                # In a file that was not meant to be quoted, two stray quotes can swallow the rows between them.
                tabs = [part.count("\t") for part in "\t".join(cells).split("\n")] if delimiter == "\t" else []
                if len(tabs) > 1 and set(tabs) == {header.count("\t")} != {0}:
                    raise csv.Error(f"a quote joins {len(tabs)} lines that each look like a whole row")
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{name}, line {line}: {error}. Put a cell that holds a quote in quotes, double the quotes inside it, "
                f"and keep rows under {limit:,} characters."
            ) from error

    yield from _rows_under_header(lines(), name, known, limit)


def _cell(stored: Any, written: Any) -> Any:
    """One cell as its last result, and as it was entered."""
    value = stored.value
    if value is None and written.data_type == "f" and stored.data_type != "str":
        raise UserError(
            f"Cell {written.coordinate} of the sheet {written.parent.title} holds a formula with no stored result. "
            "Open and save the workbook in a spreadsheet program; if it is text that begins with =, save as CSV."
        )
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return "" if value is None else value


def xlsx_rows(path: Path, known: Known, limit: int) -> Iterator[Row]:
    """Every sheet that has a known column; the first sheet if none has."""
    try:
        with (
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            yield from _sheet_rows(book, formulas, path, known, limit)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:  # XML errors are SyntaxErrors
        raise UserError(f"{path} is not an xlsx workbook, or is damaged ({error}). Save it again.") from error


def _sheet_lines(sheet: Any, formulas: Any, width: int) -> Iterator[Cells]:
    formulas.reset_dimensions()
    as_written = enumerate(formulas.rows, 1)
    for line, cells in enumerate(sheet.rows, 1):
        written = cells
        if any(cell.value is None for cell in cells):  # only then must the sheet be parsed a second time, up to here
            written = next(row for number, row in as_written if number == line)
        yield line, [*map(_cell, cells, written, strict=False), *[""] * (width - len(cells))]


def _sheet_rows(book: Any, formulas: Any, path: Path, known: Known, limit: int) -> Iterator[Row]:
    widths = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers state a wrong size, which would hide rows
        early = list(sheet.iter_rows(max_row=HEADER_SEARCH_ROWS, values_only=True))
        widths[sheet] = max(map(len, early), default=0), any(_header_strength(cells, known)[0] for cells in early)
    for sheet in [sheet for sheet, (_, has_known) in widths.items() if has_known] or book.worksheets[:1]:
        lines = _sheet_lines(sheet, formulas[sheet.title], widths[sheet][0])
        yield from _rows_under_header(lines, f"{path} [{sheet.title}]", known, limit)
