"""One message, from the spellings that tools use to a single one. Its content is never parsed.

A message has `role` and `content`, and may have `reasoning_content`, `tool_calls`, `tool_call_id`, `name`, a `weight`
of 0 if it is not to be trained on, and any fields of the user's own.
"""

import json
from typing import Any

from recipes.common.data.rows import BrokenRow, as_list, as_text, as_truth, excerpt

Message = dict[str, Any]
REASONING = "reasoning_content"
REASONING_FIELDS = (REASONING, "reasoning", "thinking")
CALLERS = ("function_call", "tool_call")  # speakers whose content is the call, as JSON
ROLES = frozendict(
    {
        **dict.fromkeys(("user", "human", "prompter"), "user"),
        **dict.fromkeys(("assistant", "gpt", "bot", "model", *CALLERS), "assistant"),
        **dict.fromkeys(("system", "developer"), "system"),
        **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool"),
    }
)
# A flag, and its value on a turn that is not trained on.
MASKS = frozendict.fromkeys(("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable"), False)
MASKS |= {"masked": True}
TEXT_PARTS = ("text", "input_text", "output_text")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _decoded(text: Any) -> Any:
    """What a JSON string holds. One that a model got wrong stays as it was written."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a repeated key would lose its first value")
        return found

    try:
        value = json.loads(text, object_pairs_hook=once_each)
        as_json(value).encode()  # an escape may spell half of a surrogate pair
    except TypeError, ValueError, RecursionError:
        return text
    return value if isinstance(value, dict | list) else text


def _is_call(value: Any) -> bool:
    function = value.get("function") or value if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _call(value: Any, name: str) -> dict[str, Any]:
    if not _is_call(value):
        raise BrokenRow(f"`{name}` has a tool call with no function name: {excerpt(value)}")
    function = value.get("function") or value
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
    call = {"type": "function", "function": {"name": function["name"], "arguments": _decoded(arguments)}}
    return call | ({"id": str(value["id"])} if value.get("id") else {})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _content(value: Any, name: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    if not isinstance(value, list):
        return as_text(value, name), ""
    text, reasoning = [], []
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in TEXT_PARTS:
            text.append(as_text(part.get("text"), name))
        elif kind in REASONING_FIELDS:
            reasoning.append(_content(part.get(kind, part.get("text")), name)[0])
        else:
            raise BrokenRow(f"`{name}` has content other than text, which a text model cannot read")
    return "".join(text), "".join(reasoning)


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value, rather than text or parts of text."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content)
    return isinstance(content, dict)


def _is_masked(fields: dict[str, Any], name: str) -> bool:
    """Takes the flags out of the fields."""
    masked = False
    for flag in MASKS.keys() & fields.keys():
        try:
            masked |= as_truth(value := fields.pop(flag), flag) == MASKS[flag]
        except BrokenRow:
            raise BrokenRow(f"`{name}` has a turn whose `{flag}` is {excerpt(value)}, not true or false") from None
    if fields.get("weight") in (0, 1, "0", "1"):
        masked |= not int(fields.pop("weight"))
    return masked


def read_turn(value: Any, name: str) -> Message:
    speaker = str(value.get("role") or value.get("from")).lower() if is_message(value) else None
    if speaker not in ROLES:
        raise BrokenRow(f"`{name}` should hold messages from system, user, assistant or tool, not {excerpt(value)}")
    role, content = ROLES[speaker], value.get("value") if value.get("content") is None else value["content"]
    fields = {
        key: item
        for key, item in value.items()
        if key not in ("role", "from", "content", "value") and item not in (None, "", [], {})
    }
    if not fields and isinstance(content, str) and speaker not in CALLERS:  # nearly every turn
        return message(role, as_text(content, f"{name}: content"))
    calls = [*as_list(fields.pop("tool_calls"), "tool_calls")] if fields.get("tool_calls", "[]") != "[]" else []
    fields.pop("tool_calls", None)
    calls += _listed(_decoded(fields.pop("function_call", [])))
    if speaker in CALLERS and (written := _listed(_decoded(content))) and all(map(_is_call, written)):
        calls, content = calls + written, ""
    thoughts = [as_text(fields.pop(key), f"{name}: {key}") for key in REASONING_FIELDS if key in fields]
    if role == "tool" and _is_data(content):
        content = as_json(content)
    text, in_parts = _content("" if content is None and (calls or thoughts) else content, f"{name}: content")
    if _is_masked(fields, name) and role == "assistant":
        fields["weight"] = 0
    if reasoning := "\n\n".join(dict.fromkeys(filter(None, [*thoughts, in_parts]))):
        fields[REASONING] = reasoning
    return message(role, text) | fields | ({"tool_calls": [_call(call, name) for call in calls]} if calls else {})


def read_turns(values: list[Any], name: str) -> list[Message]:
    """Calls that stand as messages of their own join the answer that they belong to."""
    turns: list[Message] = []
    for value in values:
        turn = read_turn(value, name)
        only_calls = turn.keys() == {"role", "content", "tool_calls"} and not turn["content"]
        if only_calls and turns and turns[-1]["role"] == "assistant" and value.get("role") in CALLERS:
            turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
        else:
            turns.append(turn)
    return turns
