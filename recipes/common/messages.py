"""Conversations, from transcripts, role/content or from/value messages, and prompt columns."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recipes.common.rows import BrokenRow, as_list, as_text, excerpt

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
TURN = re.compile(r"\n\n(Human|Assistant): ?")
JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')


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
            content, extras = "", {"tool_calls": [{"type": "function", "function": call} for call in calls]}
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
    return value not in (None, "", [], "[]")


def prompt_of(cells: dict[str, Any]) -> list[Message]:
    """What precedes the answer: Alpaca's history, instruction and input, or the prompt's own messages."""
    if "prompt" not in cells and "messages" in cells:
        return required_messages(cells["messages"], "messages")
    role = "prompt" if "prompt" in cells else "input"
    if role not in cells:
        return []
    if (messages := as_messages(cells[role], role)) is not None:
        return messages[:-1] if messages[-1] == message("assistant", "") else messages
    text = as_text(cells[role], role)
    if role == "prompt" and _is_given(cells.get("input")):
        text += "\n\n" + as_text(cells["input"], "input")
    earlier: list[Message] = []
    for turn in as_list(cells["history"], "history") if _is_given(cells.get("history")) else []:
        if isinstance(turn, list) and len(turn) == 2:
            earlier += [message("user", as_text(turn[0], "history")), message("assistant", as_text(turn[1], "history"))]
        else:
            earlier.append(_message(turn, "history"))
    return [*earlier, message("user", text)]


def join(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Prompt and answer, with the prompt once even where the answer repeats it."""
    spoken = [turn for turn in prompt if turn["role"] != "system"]
    repeats = answer[0]["role"] == "system" or (
        answer[0]["role"] == "user" and (not spoken or spoken[-1]["role"] == "user" or answer[0] == spoken[0])
    )
    if not repeats:
        return prompt + answer
    if answer[0]["role"] == "system":
        return answer
    # The answer may repeat only the prompt's last turn; the earlier turns must survive that.
    overlap = next((n for n in range(len(prompt)) if prompt[n:] == answer[: len(prompt) - n]), None)
    return (prompt[:overlap] if overlap is not None else [t for t in prompt if t["role"] == "system"]) + answer


def chat_of(cells: dict[str, Any], messages: list[Message]) -> Chat:
    """Add the row's system prompt and tools."""
    if _is_given(cells.get("system")) and messages[0]["role"] != "system":
        messages = [message("system", as_text(cells["system"], "system")), *messages]
    return Chat(messages, as_list(cells["tools"], "tools") if _is_given(cells.get("tools")) else None)
