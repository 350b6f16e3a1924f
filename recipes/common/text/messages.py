"""Conversations, from a row's typed cells: a string is text, and a list is messages."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recipes.common.data.rows import BrokenRow, as_list, as_text, excerpt, without_nulls
from recipes.common.text.turns import REASONING, Message, is_message, message, read_turn, read_turns

ALWAYS_RENDERED = frozendict(assistant=(REASONING, "tool_calls"), tool=("tool_call_id", "name"))


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    def own_fields(self) -> Iterator[str]:
        """The fields that only a template could use, each as role.field."""
        for turn in self.messages:
            known = ("role", "content", *ALWAYS_RENDERED.get(turn["role"], ()))
            yield from (f"{turn['role']}.{field}" for field in turn if field not in known)


def as_messages(value: Any, name: str) -> list[Message] | None:
    """The messages that a cell holds, or None if it is text."""
    if is_message(value):
        return [read_turn(value, name)]
    return read_turns(as_list(value, name), name) if isinstance(value, list) else None


def required_messages(value: Any, name: str) -> list[Message]:
    if (messages := as_messages(value, name)) is None:
        raise BrokenRow(f"`{name}` should be a list of messages, not {excerpt(value)}")
    return messages


def _is_given(value: Any) -> bool:
    return value == value and value not in (None, "", [], "[]")  # pandas writes NaN for a missing cell


def prompt_of(cells: dict[str, Any]) -> list[Message]:
    """What precedes the answer: Alpaca's history, instruction and input, or the prompt's own messages."""
    roles = [role for role in ("prompt", "messages", "input") if role in cells]
    if not roles:
        return []
    role = next((role for role in roles if cells[role] is not None), roles[0])
    messages = required_messages(cells[role], role) if role == "messages" else as_messages(cells[role], role)
    messages = messages or [message("user", as_text(cells[role], role))]
    if messages[-1] == message("assistant", ""):
        messages.pop()
    if role != "input" and _is_given(cells.get("input")) and messages:
        messages[-1]["content"] += "\n\n" + as_text(cells["input"], "input")
    earlier: list[Message] = []
    for turn in as_list(cells["history"], "history") if _is_given(cells.get("history")) else []:
        if isinstance(turn, list) and len(turn) == 2:
            earlier += [message("user", as_text(turn[0], "history")), message("assistant", as_text(turn[1], "history"))]
        else:
            earlier.append(read_turn(turn, "history"))
    return _system(messages) + earlier + messages[len(_system(messages)) :]


def _system(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda turn: turn["role"] == "system", messages))


def _spoken(messages: list[Message]) -> list[Message]:
    return messages[len(_system(messages)) :]


def answer_of(value: Any, name: str) -> list[Message]:
    return as_messages(value, name) or [message("assistant", as_text(value, name))]


def without_answer(prompt: list[Message], answers: list[list[Message]]) -> list[Message]:
    """A `messages` column often holds one of the answers too."""
    return prompt[:-1] if prompt and any(answer[-1] == prompt[-1] for answer in answers) else prompt


def join(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Prompt and answer, with the prompt once even where the answer repeats it."""
    system, asked, answered = _system(answer) or _system(prompt), _spoken(prompt), _spoken(answer)
    if not asked or not answered or answered[0]["role"] != "user":
        return system + asked + answered
    # The answer may repeat all of the prompt, or only its last turns.
    overlap = next((n for n in range(len(asked)) if asked[n:] == answered[: len(asked) - n]), None)
    if overlap is None:  # two questions in a row are one question, spelled twice
        overlap = 0 if asked[-1]["role"] == "user" or asked[0] == answered[0] else len(asked)
    return system + asked[:overlap] + answered


def _tool(value: Any) -> Any:
    """Templates expect a function's definition inside a wrapper, which the older layouts do not have."""
    is_bare = isinstance(value, dict) and "name" in value and value.get("type", "function") == "function"
    if not is_bare or "function" in value:
        return value
    return {"type": "function", "function": {key: item for key, item in value.items() if key != "type"}}


def chat_of(cells: dict[str, Any], messages: list[Message]) -> Chat:
    """Add the row's system prompt and tools."""
    if _is_given(cells.get("system")) and messages[0]["role"] != "system":
        messages = [message("system", as_text(cells["system"], "system")), *messages]
    given = [(without_nulls(cells[role]), role) for role in ("tools", "functions") if _is_given(cells.get(role))]
    return Chat(messages, [_tool(tool) for tools, role in given for tool in as_list(tools, role)] or None)
