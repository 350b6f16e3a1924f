"""Matching a file's column names to the roles that a recipe reads."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.errors import UserError
from recipes.common.data.rows import BrokenRow, Row, plain_name

ROWS_TO_INSPECT = 200
# Role to its usual names, the preferred one first.
CONVERSATION_ROLES = frozendict(
    {
        "prompt": ("prompt", "instruction", "question", "query", "problem", "context"),
        "input": ("input", "context"),
        "history": ("history",),
        "system": ("system", "system_prompt"),
        "tools": ("tools",),
        "messages": ("messages", "conversations", "conversation", "chat"),
        "completion": ("completion", "response", "output", "answer"),
        "text": ("text",),
    }
)
RIVAL_ROLES = (
    ({"verdict"}, {"label"}, {"first_wins", "second_wins", "tie"}, {"score"}),
    ({"scores"}, {"ranks"}, {"order"}),
    ({"text"}, {"completion", "messages"}, {"input_ids"}),
    ({"chosen", "rejected"}, {"first", "second"}, {"answers"}),
)


def peek_columns(rows: Iterator[Row]) -> tuple[list[str], Iterator[Row]]:
    """The columns of the first rows, and all the rows again."""
    first = list(itertools.islice(rows, ROWS_TO_INSPECT))
    return list(dict.fromkeys(name for row in first for name in row.values)), itertools.chain(first, rows)


def with_columns(rows: Iterator[Row]) -> Iterator[tuple[Row, tuple[str, ...]]]:
    """Each row with the source's columns, as far as they are known: a late row may bring a new one."""
    early, rows = peek_columns(rows)
    columns = dict.fromkeys(early)
    known = tuple(columns)
    for row in rows:
        if not row.values.keys() <= columns.keys():
            columns |= dict.fromkeys(row.values)
            known = tuple(columns)
        yield row, known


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
        taken = set(found)
        for rivals in RIVAL_ROLES:  # a column that the user named displaces its rivals
            if any(found.keys() & roles for roles in rivals):
                taken.update(*(roles for roles in rivals if not found.keys() & roles))
        for role, names in self.roles.items():
            if role not in taken and (name := next((name for name in names if name in free), None)):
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
