"""Matching a file's column names to the roles that a recipe reads."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.errors import UserError
from recipes.common.data.rows import BrokenRow, Row, excerpt, plain_name, without_nulls

ROWS_TO_INSPECT = 200
# Role to its usual names, the preferred one first.
CONVERSATION_ROLES = frozendict(
    {
        "prompt": ("prompt", "instruction", "question", "query", "problem", "context"),
        "input": ("input", "context"),
        "history": ("history",),
        "system": ("system", "system_prompt"),
        "tools": ("tools",),
        "functions": ("functions",),
        "messages": ("messages", "conversations", "conversation", "chat"),
        "completion": ("completion", "response", "output", "answer"),
        "text": ("text",),
    }
)
THUMBS = ("label", "labels", "thumbs", "thumbs_up", "liked", "kto_tag")
RIVAL_ROLES = (
    ({"verdict"}, {"label"}, {"first_wins", "second_wins", "tie"}, {"score"}),
    ({"scores"}, {"ranks"}, {"order"}),
    ({"text"}, {"completion", "messages"}, {"input_ids"}),
    ({"chosen", "rejected"}, {"first", "second"}, {"answers"}),
)


def peek(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The sound ones among the first rows, and all the rows again."""
    first = list(itertools.islice(rows, ROWS_TO_INSPECT))
    return [row for row in first if not row.problem], itertools.chain(first, rows)


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))


def dig(value: Any, path: str) -> Any:
    """What a dotted path names, or None. A key whose own name has the dots wins, and a cell may hold JSON."""
    steps = plain_name(path).split(".")
    while steps:
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, dict):
            keys = {plain_name(str(key)): key for key in value}
            count = next((n for n in range(len(steps), 0, -1) if ".".join(steps[:n]) in keys), 0)
            if not count:
                return None
            value, steps = value[keys[".".join(steps[:count])]], steps[count:]
        elif isinstance(value, list) and re.fullmatch(r"_?\d+", steps[0]):  # a plain name has _ for a minus
            index, steps = int(steps[0].replace("_", "-")), steps[1:]
            value = value[index] if -len(value) <= index < len(value) else None
        else:
            return None
    return value


def column_of(path: str, columns: Iterable[str]) -> str | None:
    """The column that a name or a dotted path lies in."""
    holders = (column for column in columns if f"{plain_name(path)}.".startswith(f"{plain_name(column)}."))
    return max(holders, key=len, default=None)


def unused_columns(columns: Sequence[str], used: Iterable[str]) -> list[str]:
    holders = {column_of(path, columns) for path in used}
    return [column for column in columns if column not in holders]


class ColumnNames:
    def __init__(self, roles: Mapping[str, Sequence[str]], renames: dict[str, str], numbered: str = "$^") -> None:
        """`numbered` matches roles that come in any number, which go by their own names."""
        self.roles, self.numbered = roles, re.compile(numbered)
        self.renames = {plain_name(role): plain_name(column) for role, column in renames.items()}
        self.names = {*self.renames.values(), *itertools.chain(*roles.values())}
        if unknown := [role for role in self.renames if role not in roles and not self.numbered.fullmatch(role)]:
            raise UserError(
                f"--data.columns takes role=your_column, and `{unknown[0]}` is no role. Roles: {', '.join(roles)}."
            )

    def known(self, name: str) -> bool:
        return name in self.names or bool(self.numbered.fullmatch(name))

    def match(self, columns: Sequence[str]) -> dict[str, str]:
        """Role to column. A rename whose column this file lacks is for another file of the run."""
        free = {plain_name(column): column for column in columns}
        found = {role: free.get(name, name) for role, name in self.renames.items() if column_of(name, columns)}
        free = {plain_name(column): column for column in unused_columns(columns, found.values())}
        taken = set(found)
        for rivals in RIVAL_ROLES:  # a column that the user named displaces its rivals
            if any(found.keys() & roles for roles in rivals):
                taken.update(*(roles for roles in rivals if not found.keys() & roles))
        for role, names in self.roles.items():
            if role not in taken and (name := next((name for name in names if name in free), None)):
                found[role] = free.pop(name)
        return {name: column for name, column in free.items() if self.numbered.fullmatch(name)} | found

    def check_renames_used(self, columns: Sequence[str]) -> None:
        if missing := [name for name in self.renames.values() if not column_of(name, columns)]:
            raise UserError(
                f"--data.columns names `{min(missing)}`, but the columns are: {', '.join(dict.fromkeys(columns))}."
            )

    def check_paths(self, early: Sequence[Row]) -> None:
        """A misspelt key would otherwise be an empty cell in every row."""
        for path in self.renames.values():
            holders = [(row, column) for row in early if (column := column_of(path, row.values))]
            if holders and plain_name(holders[0][1]) != path and all(dig(row.values, path) is None for row in early):
                row, column = holders[0]
                held = row.values[column]
                held = f"has the keys {', '.join(held)}" if isinstance(held, dict) else f"is {excerpt(held)}"
                raise UserError(f"--data.columns names `{path}`, which no row has. In {row.where}, `{column}` {held}.")


def cells_by_role(row: Row, roles: dict[str, str]) -> dict[str, Any]:
    if row.problem:
        raise BrokenRow(row.problem)
    cells = {plain_name(name): value for name, value in row.values.items()}
    return {
        role: without_nulls(cells.get(name) if (name := plain_name(path)) in cells else dig(row.values, path))
        for role, path in roles.items()
    }
