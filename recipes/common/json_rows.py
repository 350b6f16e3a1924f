"""Rows from JSON Lines, a JSON array, or objects one after another, whatever the file is called. Streams."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from launcher.errors import UserError
from recipes.common.rows import Row, SpelledFloat, excerpt

DECODER = json.JSONDecoder(parse_float=SpelledFloat, strict=False)
BETWEEN_ROWS = re.compile(r"[\s,]*")
CHUNK = 2**20
WRAPPERS = ("data", "rows", "train", "examples", "records", "items")


def too_long(limit: int) -> str:
    return f"the row is longer than the limit of {limit:,} characters"


def json_rows(file: IO[str], name: str, limit: int) -> Iterator[Row]:
    start = file.tell()
    opening = file.read(4096).lstrip()
    file.seek(start)
    spans_lines = opening.startswith("[") or re.match(r"\{[ \t]*\n", opening)
    for line, value in (_values if spans_lines else _lines)(file, name, limit):
        if isinstance(value, Row):
            yield value
            continue
        wrapped = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else None
        for item in wrapped if isinstance(wrapped, list) and next(iter(value)) in WRAPPERS else [value]:
            if isinstance(item, dict):
                yield Row(name, line, item)
            else:
                yield Row(name, line, problem=f"a row should be a JSON object, not {excerpt(item)}")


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


def _values(file: IO[str], name: str, limit: int) -> Iterator[tuple[int, Any]]:
    text, position, line, in_array = "", 0, 1, False
    while True:
        start = BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        if text.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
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
