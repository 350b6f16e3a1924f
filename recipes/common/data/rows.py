"""A row of a user's file, and its cells read as text, numbers and truth values."""

import ast
import json
import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from launcher.errors import UserError

TRUE = {"true", "yes", "y", "1", "1.0", "+1", "up", "thumbs_up", "good", "positive", "like", "👍", "wahr", "vrai", "ja"}
FALSE = {"false", "no", "n", "0", "0.0", "-1", "down", "thumbs_down", "bad", "negative", "dislike", "👎"}
TRUE |= {"accept"}
FALSE |= {"falsch", "faux", "nein", "reject"}
NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


class BrokenRow(ValueError):
    """What is wrong with one row. Whoever reads the file adds where it is."""


class NoSignal(Exception):
    """A valid row that teaches nothing. The message is the reason under which it is counted."""


class SpelledFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    line: int  # in formats that have no lines, the row's number
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be parsed

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.line}"


@dataclass(frozen=True, order=True)
class SkippedRow:
    file: str
    line: int
    reason: str
    detail: str


@dataclass
class Skipped:
    """Rows that are left out, each with its place and reason."""

    skip_broken: bool
    rows: list[SkippedRow] = field(default_factory=list)

    def add(self, row: Row, reason: str, detail: str = "") -> None:
        self.rows.append(SkippedRow(row.source, row.line, reason, detail))

    def broken(self, row: Row, error: BrokenRow) -> None:
        if not self.skip_broken:
            raise UserError(f"{row.where}: {error}. Mend the row, or pass --data.skip_broken to skip such rows.")
        self.add(row, "broken", str(error))


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s\-]+", "_", name.strip().lower())


def excerpt(value: Any, length: int = 60) -> str:
    shown = repr(value)
    return shown if len(shown) <= length else f"{shown[:length]}..."


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise BrokenRow(f"`{name}` holds half of a surrogate pair, such as a cut-off emoji")
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BrokenRow(f"`{name}` is missing" if value is None else f"`{name}` should be text, not {excerpt(value)}")


def is_blank(value: Any) -> bool:
    """For labels and numbers only: as an answer, NA is text."""
    return value is None or value != value or (isinstance(value, str) and value.strip().lower() in NO_VALUE)


def as_number(value: Any, name: str) -> float:
    if isinstance(value, str):
        if re.fullmatch(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*", value):
            raise BrokenRow(
                f"`{name}` is {value}, where the comma may mark thousands or decimals; write it without one"
            )
        value = value.replace(",", ".").replace("\u2212", "-")
    try:
        if math.isfinite(number := float(value)) and abs(number) < 1e18:
            return number
    except TypeError, ValueError, OverflowError:
        pass
    raise BrokenRow(f"`{name}` should be a number, not {excerpt(value)}")


def as_truth(value: Any, name: str) -> bool:
    word = str(value).strip().lower().replace(" ", "_")
    word = re.sub(r"^(-?[01])[.,]0+$", r"\1", word)
    if word not in TRUE and word not in FALSE:
        raise BrokenRow(
            f"`{name}` should be true or false (or yes/no, 1/0), not {excerpt(value)}; "
            f"if the column is a rating, pass --data.columns score={name}"
        )
    return word in TRUE


def as_list(value: Any, name: str) -> list[Any]:
    """A list, or the JSON of one, which is how a spreadsheet cell holds it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value, parse_float=SpelledFloat)
        except (ValueError, RecursionError) as error:
            try:
                value = ast.literal_eval(value.strip())  # as pandas writes a list
            except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
                raise BrokenRow(f"`{name}` is not a JSON list ({error})") from error
    if not isinstance(value, list) or not value:
        raise BrokenRow(f"`{name}` should be a list with something in it, not {excerpt(value)}")
    return value


def without_nulls(value: Any) -> Any:
    """Parquet gives every record of a column the keys of all the others, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(item) for item in value]
    return value


def mended(value: Any) -> Any:
    """Each half of a surrogate pair that stands alone, in any string of the value, becomes U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return [mended(item) for item in value] if isinstance(value, list) else value
