"""Conversations, from transcripts, role/content or from/value messages, and prompt columns."""

import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recipes.common.data.rows import BrokenRow, as_list, as_text, excerpt

Message = dict[str, Any]
ROLES = frozendict(
    {
        **dict.fromkeys(("user", "human", "prompter"), "user"),
        **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant"),
        **dict.fromkeys(("system", "developer"), "system"),
        **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    }
)
CALL_ID = "call00000"  # ShareGPT has no ids, and Mistral's templates insist on nine characters
TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
TURN = re.compile(r"\n\n(Human|Assistant): ?")
JSON_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']""")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return as_text(value, name)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise BrokenRow(f"`{name}` has content other than text, which a text model cannot read")
    return "".join(as_text(part.get("text"), name) for part in value)


def _message(value: Any, name: str) -> Message:
    speaker = str(value.get("role", value.get("from"))).lower() if is_message(value) else None
    if speaker not in ROLES:
        raise BrokenRow(f"`{name}` should hold messages from system, user, assistant or tool, not {excerpt(value)}")
    extras = {key: item for key, item in value.items() if key not in ("role", "from", "content", "value") and item}
    content = value.get("content", value.get("value"))
    content = "" if content is None and "tool_calls" in extras else _content(content, f"{name}: content")
    if speaker == "function_call":
        with suppress(ValueError):
            calls = json.loads(content)
            calls = calls if isinstance(calls, list) else [calls]
            content = ""
            extras = {"tool_calls": [{"type": "function", "id": CALL_ID, "function": call} for call in calls]}
    if speaker == "observation":
        extras.setdefault("tool_call_id", CALL_ID)
    if value.get("weight") == 0:
        extras["weight"] = 0
    return message(ROLES[speaker], content) | extras


def _transcript(text: str) -> list[Message]:
    parts = TURN.split("\n\n" + text.lstrip())[1:]
    turns: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:  # an answer that itself wrote "Assistant:"
            turns[-1]["content"] += f"\n\n{speaker}: {content}"
        else:
            turns.append(message(role, content))
    return turns


def as_messages(value: Any, name: str) -> list[Message] | None:
    """The messages that a cell holds, or None if it is ordinary text."""
    if is_message(value):
        return [_message(value, name)]
    if isinstance(value, list) or (isinstance(value, str) and JSON_MESSAGES.match(value)):
        return [_message(item, name) for item in as_list(value, name)]
    text = as_text(value, name)
    return _transcript(text) if TRANSCRIPT.match(text) else None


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
            earlier.append(_message(turn, "history"))
    return _system(messages) + earlier + messages[len(_system(messages)) :]


def _system(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda turn: turn["role"] == "system", messages))


def _spoken(messages: list[Message]) -> list[Message]:
    return messages[len(_system(messages)) :]


def answer_of(prompt: list[Message], value: Any, name: str) -> list[Message]:
    """An answer's turns. A string that merely looks like a dialogue, and does not repeat the prompt, is one answer."""
    if not isinstance(value, str):
        return as_messages(value, name) or [message("assistant", as_text(value, name))]
    with suppress(BrokenRow):
        turns = as_messages(value, name) or []
        opening = _spoken(turns)[:1]
        if opening and (not prompt or opening[0]["role"] == "assistant" or opening == _spoken(prompt)[:1]):
            return turns
    return [message("assistant", as_text(value, name))]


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


def chat_of(cells: dict[str, Any], messages: list[Message]) -> Chat:
    """Add the row's system prompt and tools."""
    if _is_given(cells.get("system")) and messages[0]["role"] != "system":
        messages = [message("system", as_text(cells["system"], "system")), *messages]
    return Chat(messages, as_list(cells["tools"], "tools") if _is_given(cells.get("tools")) else None)
