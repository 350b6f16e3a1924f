"""Matching a file's column names to the roles that a recipe reads."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.errors import UserError
from recipes.common.rows import BrokenRow, Row, plain_name

ROWS_TO_INSPECT = 200
# Role to its usual names, the preferred one first.
CONVERSATION_ROLES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "context"),
    "input": ("input",),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "messages": ("messages", "conversations", "conversation", "chat"),
    "completion": ("completion", "response", "output", "answer"),
    "text": ("text",),
}


def peek_columns(rows: Iterator[Row]) -> tuple[list[str], Iterator[Row]]:
    """The columns of the first rows, and all the rows again."""
    first = list(itertools.islice(rows, ROWS_TO_INSPECT))
    return list(dict.fromkeys(name for row in first for name in row.values)), itertools.chain(first, rows)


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
        found = {role: free[name] for role, name in self.renames.items() if name in free}
        free = {name: column for name, column in free.items() if column not in found.values()}
        for role, names in self.roles.items():
            if role not in found and (name := next((name for name in names if name in free), None)):
                found[role] = free.pop(name)
        return {name: column for name, column in free.items() if self.numbered.fullmatch(name)} | found

    def check_renames_used(self, columns: Sequence[str]) -> None:
        if missing := set(self.renames.values()) - set(map(plain_name, columns)):
            raise UserError(
                f"--data.columns names `{min(missing)}`, but the columns are: {', '.join(dict.fromkeys(columns))}."
            )


def cells_by_role(row: Row, roles: dict[str, str]) -> dict[str, Any]:
    if row.problem:
        raise BrokenRow(row.problem)
    cells = {plain_name(name): value for name, value in row.values.items()}
    return {role: cells.get(plain_name(column)) for role, column in roles.items()}
