"""Rows from JSON Lines, a JSON array, or objects one after another, whatever the file is called. Streams."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from launcher.errors import UserError
from recipes.common.data.rows import Row, SpelledFloat, excerpt

DECODER = json.JSONDecoder(parse_float=SpelledFloat, strict=False)
BETWEEN_ROWS = re.compile(r"[\s,]*")
CHUNK = 2**20
WRAPPER = re.compile(r'\{\s*"(data|rows|train|examples|records|items)"\s*:(?=\s*\[\s*\{)')


def too_long(limit: int) -> str:
    return f"the row is longer than the limit of {limit:,} characters"


def json_rows(file: IO[str], name: str, limit: int) -> Iterator[Row]:
    start = file.tell()
    opening = file.read(4096).lstrip()
    file.seek(start)
    wrapped = bool(WRAPPER.match(opening))
    spans_lines = wrapped or opening.startswith("[") or re.match(r"\{[ \t]*\n", opening)
    for line, value in _values(file, name, limit, wrapped) if spans_lines else _lines(file, name, limit):
        if isinstance(value, dict):
            yield Row(name, line, value)
        elif isinstance(value, Row):
            yield value
        else:
            yield Row(name, line, problem=f"a row should be a JSON object, not {excerpt(value)}")


def _lines(file: IO[str], name: str, limit: int) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit and not line.endswith("\n"):
            yield number, Row(name, number, problem=too_long(limit))
            while (rest := file.readline(CHUNK)) and not rest.endswith("\n"):
                pass
        elif line := line.strip().lstrip("\ufeff"):  # files joined with cat keep their BOMs
            try:
                value = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                value = Row(name, number, problem=f"not valid JSON ({str(error).replace('line 1 ', '')})")
            yield number, value


def _values(file: IO[str], name: str, limit: int, wrapped: bool) -> Iterator[tuple[int, Any]]:
    text, position, line, in_array = "", 0, 1, False
    if wrapped:  # {"data": [...]}
        text = file.read(4096)
        position = text.index(":") + 1
        line += text.count("\n", 0, position)
    while True:
        start = BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        if text.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            if wrapped and not in_array:
                if (text[position:] + file.read(CHUNK)).strip() != "}":
                    raise UserError(f"{name}, line {line}: more follows the list of rows. Save that list on its own.")
                return
            continue
        try:
            value, end = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            unread = len(text) - position
            if unread <= limit and (more := file.read(max(CHUNK, unread))):
                text, position = text[position:] + more, 0
                continue
            if not unread and not in_array:
                return
            line += text.count("\n", position, getattr(error, "pos", position))
            cause = getattr(error, "msg", error) if unread else "the closing ] is missing"
            also = f", or {too_long(limit)}" if unread > limit else ""
            raise UserError(f"{name}, line {line}: not valid JSON ({cause}){also}. Mend the file there.") from error
        yield line, value if end - position <= limit else Row(name, line, problem=too_long(limit))
        line += text.count("\n", position, end)
        position = end
