"""Conversations that a file spells out in strings. How it does so is decided once, from its first rows.

A single cell that looks like JSON messages or a transcript proves nothing: a model may have written it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from recipes.common.data.rows import BrokenRow, NoSignal, as_list, as_text, mended
from recipes.common.text.turns import ROLES, Message, message

Cells = dict[str, Any]
TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
TURN = re.compile(r"\n\n(Human|Assistant): ?")
ANSWER_CUE = "\n\nAssistant:"
JSON_MESSAGES = re.compile(
    rf"""\s*(\[\s*)?\{{(?=\s*["']).*?["'](role|from)["']\s*:\s*["'](?i:{"|".join(ROLES)})["']""", re.DOTALL
)
JSON_TEXTS = re.compile(r'\[\s*("|null)')
STEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")  # in HelpSteer's prompts
SPEAKERS = ("user", "assistant")


def transcript(text: str) -> list[Message]:
    parts = TURN.split("\n\n" + text.lstrip())[1:]
    turns: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = SPEAKERS[speaker == "Assistant"]
        if turns and turns[-1]["role"] == role:  # an answer that itself wrote "Assistant:"
            turns[-1]["content"] += f"\n\n{speaker}: {content}"
        else:
            turns.append(message(role, content))
    return turns


def _looks(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and bool(pattern.match(value))


def is_open_transcript(prompt: Any) -> bool:
    return _looks(TRANSCRIPT, prompt) and prompt.endswith(ANSWER_CUE)


def _parsed(value: Any, name: str) -> Any:
    if _looks(JSON_MESSAGES, value):
        return as_list(value if value.lstrip().startswith("[") else f"[{value}]", name)
    return transcript(as_text(value, name)) if _looks(TRANSCRIPT, value) else value


def _is_spelled(value: Any) -> bool:
    return _looks(JSON_MESSAGES, value) or _looks(TRANSCRIPT, value)


def _most(truths: Iterable[bool]) -> bool:
    found = list(truths)
    return 2 * sum(found) > len(found)


def _repeats(prompt: Any, answer: Any) -> bool:
    """Whether the answer is a whole text, prompt and all, rather than "Hi there" in reply to "Hi"."""
    if not prompt or not isinstance(prompt, str) or not isinstance(answer, str) or not answer.startswith(prompt):
        return False
    following = answer[len(prompt) : len(prompt) + 1]
    return following == "\n" or not prompt[-1].isalnum() or (following == " " and " " in prompt)


def _holds_prompt(prompt: Any, answer: str) -> bool:
    """Whether a spelled conversation asks the row's question."""
    try:
        turns = _parsed(answer, "answer")
    except BrokenRow:
        return False
    asked = (turn.get("content", turn.get("value")) for turn in turns[:-1] if isinstance(turn, dict))
    return isinstance(prompt, str) and any(isinstance(text, str) and text.strip() == prompt.strip() for text in asked)


class Spelling:
    def __init__(self, early: Sequence[Cells], answers: Sequence[str], is_table: bool) -> None:
        """`early` are the first rows' cells, and `answers` the roles that a model may have written."""
        self.answers = answers
        self.prompt = next((r for r in ("prompt", "messages", "input") if any(r in row for row in early)), None)

        def strings(*roles: str | None) -> list[tuple[Any, str]]:
            cells = ((row.get(self.prompt or ""), row.get(role or "")) for row in early for role in roles)
            return [(prompt, value) for prompt, value in cells if isinstance(value, str) and value]

        def most_rows(test: Callable[[Cells], bool]) -> bool:
            return len(answers) > 1 and _most(map(test, early))

        self.by_turns = most_rows(lambda row: all(_looks(JSON_TEXTS, row.get(r)) for r in ("prompt", *answers)))
        self.repeat_prompt = most_rows(self._all_repeat)
        self.spelled = {"messages"} | {r for r in ("prompt", "input") if _most(_is_spelled(v) for _, v in strings(r))}
        written = strings(*answers)
        if not any(row.get(self.prompt or "") for row in early):  # then an answer has to hold its own question
            self.spelled |= {role for role in answers if _most(_is_spelled(value) for _, value in strings(role))}
        elif len(answers) > 1 and all(_is_spelled(v) for _, v in written) and _most(_holds_prompt(*w) for w in written):
            self.spelled |= set(answers)
        elif is_table or _most(_is_spelled(value) for _, value in strings(self.prompt)):
            forms = [JSON_MESSAGES] + [TRANSCRIPT] * _most(_looks(TRANSCRIPT, v) for _, v in strings(self.prompt))
            for role in answers:
                if strings(role) and any(all(_looks(form, value) for _, value in strings(role)) for form in forms):
                    self.spelled.add(role)

    def _all_repeat(self, cells: Cells) -> bool:
        return all(_repeats(cells.get("prompt"), cells.get(role)) for role in self.answers)

    def typed(self, cells: Cells) -> Cells:
        """From here on, a string is text."""
        if self.by_turns:
            others = {role: value for role, value in cells.items() if role != "prompt"}
            return others | {role: _interleaved(cells, role) for role in self.answers}
        prompt, typed = cells.get("prompt"), dict(cells)
        repeats = self.repeat_prompt and self._all_repeat(cells)
        for role, value in cells.items():
            if not isinstance(value, str):
                continue
            if role in self.spelled and _is_spelled(value):
                typed[role] = _parsed(value, role)
            elif role in self.answers and repeats:
                typed[role] = value[len(cells["prompt"]) :].lstrip()
            elif role in self.answers and "prompt" in self.spelled and is_open_transcript(prompt):
                typed[role] = value.removeprefix(" ")
            elif role == "prompt" and len(parts := STEER_TURN.split(value)) > 2 and parts[1] == "Assistant":
                typed[role] = list(map(message, ["user", *map(str.lower, parts[1::2])], parts[::2], strict=True))
        return typed


def _interleaved(cells: Cells, role: str) -> list[Message]:
    """Chatbot Arena's tables: the prompt and each answer are JSON lists, with one item per turn."""
    questions, replies = (mended(as_list(cells.get(name), name)) for name in ("prompt", role))
    if len(replies) != len(questions):
        raise BrokenRow(f"it has {len(questions)} questions and {len(replies)} replies")
    if None in replies or None in questions:
        raise NoSignal("a turn is missing")
    texts = (text for exchange in zip(questions, replies, strict=True) for text in exchange)
    return [message(SPEAKERS[number % 2], as_text(text, role)) for number, text in enumerate(texts)]
