"""Finding a row's texts. Training and scoring both read them here; labels are the business of layouts.py."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from recipes.common.data.columns import CONVERSATION_ROLES
from recipes.common.data.rows import BrokenRow, as_list, as_text, excerpt, mended, without_nulls
from recipes.common.feedback.records import Steps, Text
from recipes.common.text.messages import (
    Chat,
    answer_of,
    as_messages,
    chat_of,
    is_message,
    join,
    message,
    prompt_of,
    required_messages,
    without_answer,
)
from recipes.common.text.spelling import Cells, Spelling, is_open_transcript, transcript

MAX_ANSWERS = 1024
ANSWER = r"(?:response|output|answer|completion|prediction|candidate|summary)_?(\d+|[a-h])"
TEXT_ROLES = CONVERSATION_ROLES | {
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "first": ("first",),
    "second": ("second",),
    "answers": ("answers", "responses", "completions", "outputs", "candidates", "steps"),
    "input_ids": ("input_ids",),
    "attention_mask": ("attention_mask",),
    **{
        f"{side}_{part}": (f"{side}_{part}", f"{part}_{side}", f"{side}_{part.removeprefix('input_')}")
        for side in ("chosen", "rejected")
        for part in ("input_ids", "attention_mask")
    },
}


def numbered(roles: Iterable[str], pattern: str = ANSWER) -> dict[str, str]:
    """Suffix to role, in order, for columns such as response_a and response_b."""
    found = {match[1]: role for role in roles if (match := re.fullmatch(pattern, role))}
    return {suffix: found[suffix] for suffix in sorted(found, key=lambda suffix: (len(suffix), suffix))}


def answer_roles(roles: Iterable[str]) -> list[str]:
    return ["first", "second"] if {"first", "second"} <= set(roles) else list(numbered(roles).values())


def with_prompt(cells: Cells, answers: list[tuple[str, Any]]) -> list[Text]:
    """Each (name, answer) after the row's prompt."""
    if len(answers) > MAX_ANSWERS:
        raise BrokenRow(f"it has {len(answers):,} answers, and the limit is {MAX_ANSWERS:,}")
    if not (prompt := prompt_of(cells)):
        found = [(as_messages(value, name), name, value) for name, value in answers]
        return [chat_of(cells, turns) if turns else as_text(value, name) for turns, name, value in found]
    turns_of = [answer_of(value, name) for name, value in answers]
    return [chat_of(cells, join(without_answer(prompt, turns_of), turns)) for turns in turns_of]


def spelling_of(early: list[Cells], is_table: bool) -> Spelling:
    """How a file whose first rows have these cells spells its conversations."""
    roles = dict.fromkeys(role for cells in early for role in cells)
    answers = ["chosen", "rejected"] if "chosen" in side_roles(roles) else answer_roles(roles)
    if len(answers) < 2:
        answers = ["completion"] if "completion" in roles else ["text"] * bool(roles.keys() & {"prompt", "input"})
    return Spelling(early, answers, is_table)


def token_ids(cells: Cells, side: str = "") -> np.ndarray:
    ids = as_list(cells[f"{side}input_ids"], f"{side}input_ids")
    if not all(type(id_) is int and 0 <= id_ < 2**31 for id_ in ids):
        raise BrokenRow(f"`{side}input_ids` should be token ids, not {excerpt(ids)}")
    mask = cells.get(f"{side}attention_mask")
    mask = [1] * len(ids) if mask is None else as_list(mask, "attention_mask")
    real = np.flatnonzero([value == 1 for value in mask])
    if len(mask) != len(ids) or not len(real) or real[-1] - real[0] + 1 != len(real):
        raise BrokenRow("`attention_mask` should be as long as `input_ids`, with one unbroken run of ones")
    return np.array(ids, np.int32)[real]


def _several(value: Any) -> list[Any]:
    """A side of a comparison: one answer, or a list of them. A list of messages is one answer."""
    return value if isinstance(value, list) and value and not is_message(value[0]) else [value]


def sides(cells: Cells) -> tuple[list[Text], int]:
    """The chosen answers and then the rejected ones, and how many are chosen."""
    if "chosen" not in cells:
        return [token_ids(cells, "chosen_"), token_ids(cells, "rejected_")], 1
    answers = [(side, value) for side in ("chosen", "rejected") for value in _several(cells[side])]
    return with_prompt(cells, answers), len(_several(cells["chosen"]))


def columns_of_answers(cells: Cells) -> list[Text]:
    return with_prompt(cells, [(role, cells[role]) for role in answer_roles(cells)])


def list_of_answers(cells: Cells) -> list[Text]:
    answers = []
    for item in as_list(cells["answers"], "answers"):
        if isinstance(item, dict) and not is_message(item):
            item = next((item[key] for key in (*TEXT_ROLES["completion"], "text", "content") if key in item), item)
        answers.append(("answers", item))
    return with_prompt(cells, answers)


def steps(cells: Cells) -> list[Text]:
    prompt: Chat = chat_of(cells, prompt_of(cells) or [message("user", "")])
    return [Steps(prompt, [as_text(step, "completions") for step in as_list(cells["answers"], "completions")])]


def single_text_role(roles: Iterable[str]) -> str | None:
    return next((role for role in ("completion", "messages", "input_ids", "text") if role in roles), None)


def side_roles(roles: Iterable[str]) -> set[str]:
    """The roles that hold a chosen and a rejected side, if there are both."""
    if {"chosen", "rejected"} <= set(roles):
        return {"chosen", "rejected"}
    ids = {role for role in roles if role.endswith(("_input_ids", "_attention_mask"))}
    return ids if {"chosen_input_ids", "rejected_input_ids"} <= ids else set()


def single_text(cells: Cells) -> list[Text]:
    if "completion" in cells:
        return with_prompt(cells, [("completion", cells["completion"])])
    if "messages" in cells:
        prompt = prompt_of(cells) if cells.get("prompt") is not None else []
        return [chat_of(cells, join(prompt, required_messages(cells["messages"], "messages")))]
    if "input_ids" in cells:
        return [token_ids(cells)]
    return with_prompt(cells, [("text", cells["text"])]) if prompt_of(cells) else [as_text(cells["text"], "text")]


def exchange(prompt: Any, answer: Any) -> Text:
    """A prompt and its answer, as the Python API takes them. An answer that is a string is one turn, whole."""
    turns, cued = answer_of(mended(answer), "completion"), is_open_transcript(prompt)
    if cued:  # the space after "Assistant:" belongs to the transcript
        turns[0]["content"] = turns[0]["content"].removeprefix(" ")
    return Chat(join(prompt_of({"prompt": transcript(prompt) if cued else without_nulls(prompt)}), turns))
