"""The parts of ms-swift's, Prodigy's and Open WebUI's rows that a path cannot reach."""

import html
import re
from collections.abc import Sequence
from typing import Any

from launcher.errors import UserError
from recipes.common.data.columns import dig
from recipes.common.data.rows import BrokenRow, NoSignal, as_list
from recipes.common.feedback.exports.export import Values, meaning
from recipes.common.feedback.texts import TEXT_ROLES
from recipes.common.text.turns import REASONING, Message, message, read_turns

PRODIGY_ANSWERS = frozendict(accept=True, reject=False, ignore=NoSignal("ignored by the annotator"))
SHOWN_REASONING = re.compile(
    r'\s*<details type="reasoning"[^>]*>\s*(?:<summary>.*?</summary>)?(.*?)</details>\s*', re.DOTALL
)


def has_no_chosen(early: Sequence[Values]) -> bool:
    return all(dig(values, name) is None for values in early for name in (*TEXT_ROLES["chosen"], "chosen_messages"))


def _swift_parts(values: Values) -> tuple[list[Message], list[Message]]:
    """The rejected answer stands in for all that follows the last question."""
    turns = read_turns(as_list(dig(values, "messages"), "messages"), "messages")
    asked = max((number + 1 for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    if not 0 < asked < len(turns):
        raise BrokenRow("`messages` should hold a question, and end with the chosen answer")
    return turns[:asked], turns[asked:]


def swift_prompt(values: Values) -> list[Message]:
    return _swift_parts(values)[0]


def swift_answer(values: Values) -> list[Message]:
    return _swift_parts(values)[1]


def is_prodigy(early: Sequence[Values]) -> bool:
    answers = [str(answer).strip().lower() for values in early if (answer := dig(values, "answer"))]
    is_hashed = any(dig(early[0], name) is not None for name in ("_input_hash", "_task_hash"))
    if not answers or not (any if is_hashed else all)(answer in PRODIGY_ANSWERS for answer in answers):
        return False
    if len(labels := sorted({str(label) for values in early if (label := dig(values, "label"))})) > 1:
        if not is_hashed:
            return False
        raise UserError(
            f"This Prodigy export accepts or rejects several labels ({', '.join(labels[:5])}), which need not all mean "
            "good. Export one label, or pass --data.columns label=answer if they do."
        )
    return True


def prodigy_text(values: Values) -> Values:
    prompt = dig(values, "prompt")
    return {"text": dig(values, "text")} | ({} if prompt is None else {"prompt": prompt})


def prodigy_options(values: Values) -> list[Any]:
    return [option["text"] for option in values["options"]]


def prodigy_choices(values: Values) -> list[int]:
    if not meaning("answer", PRODIGY_ANSWERS, values["answer"]):
        raise NoSignal("rejected by the annotator")
    return [int(option["id"] in values["accept"]) for option in values["options"]]


def _webui_turn(stored: Values) -> Message:
    """The page keeps an answer's reasoning as a quotation in a folded block."""
    turn = message(stored["role"], stored["content"])
    if stored["role"] == "assistant" and (shown := SHOWN_REASONING.match(turn["content"])):
        thought = re.sub(r"(?m)^> ?", "", html.unescape(shown[1])).strip()
        return turn | {"content": turn["content"][shown.end() :], REASONING: thought}
    return turn


def webui_conversation(values: Values) -> list[Message]:
    """The rated answer and its ancestors. The snapshot also holds other branches, and what was said later."""
    stored = dict(dig(values, "snapshot.chat.chat.history.messages") or {})
    turns, current = [], dig(values, "meta.message_id")
    if not stored.get(current):
        raise NoSignal("the conversation is not in the export")
    while current:
        turn = stored.pop(current)
        turns.append(_webui_turn(turn))
        current = turn.get("parentId")
    return turns[::-1]
