"""Conversations that arrive already rendered, as RL trainers send them.

A rollout stops at the end-of-turn token, or before it, while training read the reward after whatever the template puts
behind that token. So such a text is first brought to exactly what the template would have given for its messages.
"""

import re

from recipes.common.text.clock import date_patterns
from recipes.common.text.encoder import Encoder, common_prefix
from recipes.common.text.messages import Chat, Message, message
from recipes.common.text.template import PROBE
from recipes.common.text.turns import REASONING


def _common_suffix(*texts: str) -> str:
    return common_prefix(*(text[::-1] for text in texts))[::-1]


class RenderedForm:
    """What a template writes around the turns, found by rendering."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, question, answer = encoder, message("user", PROBE), message("assistant", PROBE)

        def render(*turns: Message, for_answer: bool = False) -> list[str]:
            return encoder.render(Chat([*turns]), for_answer=for_answer).split(PROBE)

        opening, self.bridge, self.ending = ["", "", *render(question, answer)][-3:]
        with_system = render(message("system", "A"), question, answer)[0]
        # Many templates add more for the last answer than for earlier ones, or for one that is yet to be written.
        self.asking = render(question, for_answer=True)[-1]
        self.answer_header = common_prefix(self.bridge, self.asking).rstrip()
        with_reasoning = render(question, answer | {REASONING: PROBE})
        self.reasoning_end = with_reasoning[-2].strip() if len(with_reasoning) == 4 else None
        later = render(message("user", "A"), message("assistant", "B"), question, answer)[0]
        self.question_header = _common_suffix(opening, later)
        self.trims = render(question, message("assistant", f"{PROBE} "))[-1] == self.ending
        self.any_start = encoder.start_text or encoder.tokenizer.bos_token or ""
        self.start = self.any_start if opening.startswith(self.any_start) else ""
        heads = (text.removeprefix(self.start).lstrip() for text in (opening, with_system, self.question_header))
        self.first_words = tuple(encoder.decode(ids[:1]) for ids in encoder.tokenize([*filter(None, heads)]))
        closers = (
            encoder.end_id,
            encoder.end_of_turn_id,
            encoder.closing_id([question]),
            encoder.tokenizer.pad_token_id,
        )
        self.closers = tuple(encoder.decode([id_]) for id_ in closers if id_ is not None)
        self.dates = date_patterns(str(encoder.tokenizer.chat_template), opening)

    def _without_start(self, text: str) -> str:
        """A trainer's tokenizer may have added a BOS, to a template's own or without one."""
        return re.sub(f"^({re.escape(self.any_start)})+", "", text) if self.any_start else text

    def matches(self, text: str) -> bool:
        has_answer = bool(self.answer_header) and self.answer_header in text
        return has_answer and self._without_start(text).lstrip().startswith((*self.first_words, self.answer_header))

    def awaits_answer(self, text: str) -> bool:
        """Whether it is a rendered prompt, to which a policy's text is appended."""
        return self.matches(text) and not any(
            closer in text.rpartition(self.answer_header)[2] for closer in self.closers
        )

    def _with_the_answers_opening(self, body: str) -> str:
        """Templates for reasoning open an answer that is asked for otherwise than one that holds no reasoning."""
        before, found, written = body.rpartition(self.asking)
        marks = (*self.encoder.special.values(), self.answer_header, self.reasoning_end or self.answer_header)
        if not found or self.asking.strip() == self.bridge.strip() or any(mark in written for mark in marks):
            return body
        return before + self.bridge + written

    def completed(self, text: str) -> str:
        text = self.start + self._without_start(text)
        for pattern, date in self.dates:
            text = pattern.sub(date, text, 1)
        end = len(text)
        while closer := next((c for c in self.closers if text.endswith(c, 0, _before_space(text, end))), None):
            end = _before_space(text, end) - len(closer)
        last = text[max(_before_space(text, end) - 100, 0) : _before_space(text, end)]
        if (
            end == len(text)
            and last.endswith(tuple(self.encoder.special.values()))
            and not last.endswith(self.answer_header)
        ):
            return text  # the template closes some turns in its own way, such as a tool call
        body = self._with_the_answers_opening(text[:end])
        before_closer = re.match(r"\s*", self.ending)[0]  # type: ignore[index]
        if self.trims and not body.endswith(self.bridge):
            body = body.rstrip()
        elif end < len(text):
            body = body.removesuffix(before_closer)
        return body + self.ending

    def places(self, text: str) -> tuple[int, int]:
        """Where the first question and the last answer begin."""
        answer = text.rindex(self.answer_header)
        answer += len(common_prefix(text[answer : answer + len(self.bridge)], self.bridge))
        header = self.question_header.lstrip()
        return min(text.index(header) + len(header) if header in text else 0, answer), answer


def _before_space(text: str, end: int) -> int:
    while end and text[end - 1].isspace():
        end -= 1
    return end
