"""Which of a conversation's tokens the model would have written itself, found by rendering.

An answer is what the template adds to the prompt for it, up to the token that ends it. Where a template renders a turn
differently once others follow, as by dropping its reasoning, that turn gets a branch of its own.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from launcher.errors import UserError
from recipes.common.data.rows import BrokenRow
from recipes.common.text.abilities import ANSWER, QUESTION, result_turn
from recipes.common.text.encoder import Encoder, common_prefix
from recipes.common.text.fitting import CLOSE, OPEN, reasoning_of
from recipes.common.text.messages import Chat
from recipes.common.text.template import PROBE, SEAM
from recipes.common.text.turns import REASONING_FIELDS, Message, message

OPENED = re.compile(rf"{OPEN}\s*({CLOSE}\s*)?$")
FEW_ANSWERS = 6  # up to here, two renderings of each whole context cost less than three of a short one


@dataclass
class Text:
    text: str
    answers: list[tuple[int, int]] = field(default_factory=list)  # where the trained ones lie


@dataclass(frozen=True)
class Branch:
    ids: np.ndarray
    is_target: np.ndarray
    opening: int  # tokens before the first question
    size: int  # the answers' bytes


def _is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


class AnswerFinder:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.template = encoder, encoder.template
        self.last_opening = "", ""

    def branches(self, chat: Chat) -> list[Branch]:
        """Each trained answer is a target in exactly one."""
        return self.template.using(chat, self._branches)

    def _branches(self, chat: Chat) -> list[Branch]:
        trained = [number for number, turn in enumerate(chat.messages) if _is_trained(turn)]
        if not trained:
            return []
        single = self._as_one_text(chat, trained[-1]) if len(trained) > FEW_ANSWERS else None
        probe = self._before_any_question(chat)
        return [self._tokenized(text, probe) for text in ([single] if single else self._turn_by_turn(chat, trained))]

    def _before_any_question(self, chat: Chat) -> str:
        """Most conversations open as the one before them did."""
        system = [*itertools.takewhile(lambda turn: turn["role"] == "system", chat.messages)]
        if (key := repr((system, chat.tools))) != self.last_opening[0]:
            self.last_opening = key, self.template.can.text(*system, message("user", PROBE), tools=chat.tools)
        return self.last_opening[1]

    def _tokenized(self, text: Text, opening: str) -> Branch:
        ids, ends = self.encoder.token_ends(text.text)
        is_target, size = np.zeros(len(ids), bool), 0
        for start, stop in text.answers:
            low, high = np.searchsorted(ends, [start, stop], "right").tolist()
            if low < high and ids[low] in self.encoder.special and text.text[start : ends[low]].isspace():
                low += 1  # the header's last token has swallowed the space that the answer begins with
            is_target[max(low, 1) : high] = True
            size += len(text.text[ends[low - 1] if low else 0 : ends[max(high - 2, 0)]].replace(SEAM, "").encode())
        before_question = int(np.searchsorted(ends, len(common_prefix(opening, text.text)), "right"))
        return Branch(ids, is_target, before_question, size)

    def _turn_by_turn(self, chat: Chat, trained: list[int]) -> list[Text]:
        texts: list[Text] = []
        for number in reversed(trained):
            text, start = self._as_written(chat.messages[: number + 1], chat, number)
            if not texts or not texts[-1].text.startswith(text):
                texts.append(Text(text))
            texts[-1].answers.append((start, len(text)))
        return texts[::-1]

    def _as_one_text(self, chat: Chat, last: int) -> Text | None:
        """In linear time, where each answer stays as it was written. Each is rendered behind only the one before."""
        turns = chat.messages
        whole = Text(self._as_written(turns[: last + 1], chat, last)[0])
        answers = [number for number in range(last + 1) if turns[number]["role"] == "assistant"]
        place = 0
        try:
            for previous, number in zip([None, *answers], answers, strict=False):
                opening = turns[: answers[0]]
                before = "" if previous is None else self._closed([*opening, turns[previous]], chat, previous)
                text, start = self._as_written([*opening, *turns[previous or answers[0] : number + 1]], chat, number)
                if not text.startswith(before) or not whole.text.startswith(text[len(before) :], place):
                    return None
                start, place = place + start - len(before), place + len(text) - len(before)
                whole.answers += [(start, place)] * _is_trained(turns[number])
        except BrokenRow:  # the template may refuse the shortened conversation
            return None
        return whole if place == len(whole.text) else None

    def _as_written(self, turns: list[Message], chat: Chat, number: int) -> tuple[str, int]:
        """The prompt for the last of these turns and that turn, and where it starts. It is `chat`'s turn `number`."""
        *earlier, answer = turns
        prompt = self.template.can.text(*earlier, tools=chat.tools, for_answer=True) if earlier else ""
        for context in self._contexts(earlier) if prompt else ():
            text = self._closed([*context, answer], chat, number)
            own = prompt if context is earlier else self.template.can.text(*context, tools=chat.tools, for_answer=True)
            start = len(common_prefix(own, text))
            if own and len(own) - start <= self._cue[0]:
                start = min(start, self._reasoning_start(own)) if self._reasons(answer) else start
                prompt = prompt[: len(prompt) - len(own) + start]
                return prompt + text[start:], len(prompt)
        text = self._closed(turns, chat, number)
        probe = self.template.write(Chat([*earlier, message("assistant", PROBE)], chat.tools))
        return text, len(common_prefix(probe, text))

    def _contexts(self, earlier: list[Message]) -> Iterator[list[Message]]:
        """A prompt may hold reasoning that the template drops as soon as the answer is there."""
        yield earlier
        yield [self._without_reasoning(turn) if turn["role"] == "assistant" else turn for turn in earlier]

    def _without_reasoning(self, turn: Message) -> Message:
        content = "" if "tool_calls" in turn else turn["content"].rpartition(CLOSE)[2]
        return {key: turn[key] for key in turn if key not in REASONING_FIELDS} | {"content": content}

    def _reasons(self, answer: Message) -> bool:
        return bool(reasoning_of(answer)) or CLOSE in answer["content"]

    def _reasoning_start(self, prompt: str) -> int:
        """A prompt may end with the tag that opens the reasoning, which is trained all the same."""
        start = len(prompt.removesuffix(self._cue[1]))
        opened = OPENED.search(prompt, max(len(prompt) - 32, 0))
        return min(start, opened.start()) if opened else start

    @cached_property
    def _cue(self) -> tuple[int, str]:
        """The length of what asks for an answer, and the part of it that earlier answers are rendered without."""
        text = self.template.can.text
        prompt = text(QUESTION, for_answer=True)
        asked, answered = (len(common_prefix(prompt, text(QUESTION, *more))) for more in ([], [ANSWER, QUESTION]))
        return len(prompt) - asked, prompt[max(asked, answered) :]

    def _closed(self, turns: list[Message], chat: Chat, number: int) -> str:
        """The text up to and with the token that ends the last of these turns."""
        text = self.template.write(Chat(turns, chat.tools))
        closer, behind = self._ending
        if behind is not None:
            return text.removesuffix(behind) if text.endswith(closer + behind) else text.rstrip()
        # The template writes no end token, so the model ends its turn by opening the next.
        following = [turn["role"] for turn in chat.messages[number + 1 : number + 2]]
        awaits_result = following == ["tool"] or (not following and "tool_calls" in turns[-1])
        return text + (self._result_opener if awaits_result else closer)

    @cached_property
    def _ending(self) -> tuple[str, str | None]:
        """The token that ends an answer, and what the template writes behind it; None if it does not write it."""
        if (end_id := self.encoder.end_of_turn_id) is None:
            raise UserError("The chat template closes answers with no end token. Pass --model.chat_template plain.")
        ending = self.template.can.text(QUESTION, message("assistant", PROBE)).partition(PROBE)[2]
        _, found, behind = ending.partition(closer := self.encoder.decode([end_id]))
        return closer, behind if found else None

    @cached_property
    def _result_opener(self) -> str:
        text = self.template.can.text(QUESTION, message("assistant", PROBE), result_turn()).partition(PROBE)[2]
        marker = self.encoder.first_marker(text)
        return self._ending[0] if marker is None else self.encoder.decode([marker])
