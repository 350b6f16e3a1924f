"""What a declaration says, and how a row is read by it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.common.data.columns import dig
from recipes.common.data.rows import BrokenRow, NoSignal, Row, as_number, excerpt, is_blank

type Values = dict[str, Any]
type Cell = str | Callable[[Values], Any]  # a dotted path, or a function of the row
type Judgements = Iterable[Values | NoSignal]


@dataclass(frozen=True)
class Export:
    name: str
    keys: tuple[str, ...]  # the paths that it reads; a file is recognised by having them all
    texts: Mapping[str, Cell] | Callable[[Values], Values]  # the usual columns that hold the texts
    # The usual columns that hold the label; or a function that gives them for each judgement in the row.
    labels: Mapping[str, Cell] | Callable[[Values], Judgements] = frozendict()
    when: Callable[[Sequence[Values]], bool] = lambda early: True  # what else must hold of the first rows
    also: tuple[str, ...] = ()  # paths that it reads where they are present
    own_names: bool = False  # the columns that it gives were named by the user, and get their roles as any file's do

    def recognises(self, early: Sequence[Row]) -> bool:
        rows = [row.values for row in early]
        has_keys = all(any(dig(values, path) is not None for values in rows) for path in self.keys)
        return bool(rows) and has_keys and self.when(rows)

    def text_columns(self, values: Values) -> Values:
        return self._guarded(lambda: self.texts(values) if callable(self.texts) else _cells(self.texts, values))

    def judgements(self, values: Values) -> list[Values | NoSignal]:
        def read() -> list[Values | NoSignal]:
            return [*self.labels(values)] if callable(self.labels) else [_cells(self.labels, values)]

        return self._guarded(read) or [NoSignal("not labelled")]

    def _guarded[T](self, read: Callable[[], T]) -> T:
        """Declarations take the tool's shape for granted."""
        try:
            return read()
        except (LookupError, TypeError, AttributeError) as error:
            raise BrokenRow(f"it is not shaped like a row of {self.name} ({type(error).__name__}: {error})") from error


def _cells(cells: Mapping[str, Cell], values: Values) -> Values:
    return {name: cell(values) if callable(cell) else dig(values, cell) for name, cell in cells.items()}


def meaning(path: str, words: Mapping[Any, Any], value: Any) -> Any:
    """What a coded value stands for. A NoSignal among the meanings is raised."""
    if is_blank(value):
        raise NoSignal("not labelled")
    found = {str(word): sense for word, sense in words.items()}.get(str(value).strip().lower().removesuffix(".0"))
    if found is None:
        raise BrokenRow(f"`{path}` is {excerpt(value)}, and should be one of {', '.join(map(str, words))}")
    if isinstance(found, NoSignal):
        raise NoSignal(*found.args)
    return found


def coded(path: str, words: Mapping[Any, Any]) -> Cell:
    return lambda values: meaning(path, words, dig(values, path))


def higher(first: str, second: str) -> Cell:
    """The verdict that two scores give."""

    def verdict(values: Values) -> str:
        one, other = (as_number(dig(values, path), path) for path in (first, second))
        return "tie" if one == other else "first" if one > other else "second"

    return verdict


def joined(*paths: str) -> Cell:
    def parts(values: Values) -> Iterator[str]:
        return (str(part) for path in paths if (part := dig(values, path)))

    return lambda values: "\n\n".join(parts(values)) or None
