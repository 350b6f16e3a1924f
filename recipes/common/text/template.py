"""Rendering with a chat template, so that no part of an answer is lost, and no text forges a turn."""

import re
import uuid
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import jinja2

from launcher.errors import UserError, first_line
from recipes.common.data.rows import BrokenRow, as_text
from recipes.common.text.abilities import ANSWER, QUESTION, Abilities
from recipes.common.text.fitting import CLOSE, OPEN, Fitting, reasoning_of
from recipes.common.text.messages import Chat
from recipes.common.text.turns import Message, message

# Unicode noncharacters. Text is tokenised in pieces around a SEAM, so a special token with one inside stays plain text.
SEAM, PROBE = "\ufdd0", "\ufdd1"
OWN_THINK_TAGS = re.compile(rf"({OPEN}\s*)?({CLOSE}\s*)?$")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.can = tokenizer, Abilities(self._apply)

    def _apply(self, messages: list[Message], tools: Any, for_answer: bool) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": for_answer}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}. See --model.chat_template.") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BrokenRow(f"the chat template refuses it: {first_line(error)}") from error

    @cached_property
    def special(self) -> dict[int, str]:
        """The tokens that no text may spell: special ones, and those that mark turns, which DeepSeek's are not."""
        frame = self.can.text(message("system", "C"), QUESTION, ANSWER) + self.can.text(QUESTION, ANSWER, QUESTION)
        return {
            id_: token.content
            for id_, token in self.tokenizer.added_tokens_decoder.items()
            if token.content not in (OPEN, CLOSE)
            and (token.special or (token.content in frame and re.fullmatch(r"[<\[].+[>\]]", token.content)))
        }

    @cached_property
    def spelled(self) -> re.Pattern[str]:
        spellings = sorted({*self.special.values(), self.tokenizer.eos_token}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)))

    def defuse(self, value: Any) -> Any:
        """Make special tokens that are spelled inside users' text plain text, so they cannot forge a turn."""
        if isinstance(value, str):
            return self.spelled.sub(lambda match: match[0][0] + SEAM + match[0][1:], as_text(value, "a message"))
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value

    def using[T](self, chat: Chat, work: Callable[[Chat], T]) -> T:
        """`work` on the chat as fitted to this template. If the template refuses that, it gets plain turns of text."""

        def fitted(plainly: bool) -> Chat:
            result = Fitting(self.can, plainly).fit(chat)
            return Chat(self.defuse(result.messages), self.defuse(result.tools))

        try:
            return work(fitted(plainly=False))
        except BrokenRow:
            return work(fitted(plainly=True))

    def write(self, fitted: Chat, *, for_answer: bool = False) -> str:
        """Templates cut answers up at tags that they know. All since the last question is kept whole even so."""
        turns, text = fitted.messages, self._apply(fitted.messages, fitted.tools, for_answer)
        if for_answer or turns[-1]["role"] != "assistant":
            return text
        last = len(turns) - 1
        since = next((n for n in reversed(range(len(turns))) if turns[n]["role"] == "user"), 0)
        answers = {n: t["content"].strip() for n, t in enumerate(turns) if n >= since and t["role"] == "assistant"}
        at_risk = {n: answer for n, answer in answers.items() if CLOSE in answer or n == last}
        cut = {n: answer for n, answer in at_risk.items() if answer not in text or self._has_own_tags(answer)}
        thought = reasoning_of(turns[-1])
        if thought and self.can.reasoning_frame and "tool_calls" not in turns[-1]:
            cut[last] = thought.join(self.can.reasoning_frame) + answers[last]
        if cut:
            text = self._with_whole(fitted, cut)
        if answers[last] not in text or thought.strip() not in text:
            raise BrokenRow("the chat template leaves out the last answer; see --model.chat_template")
        return text

    def _has_own_tags(self, answer: str) -> bool:
        """Whether the answer's tags take the place of those that the template would put in front of it."""
        return answer.startswith(OPEN) and self.can.knows_think_tags and not self.can.reasoning_field

    def _with_whole(self, fitted: Chat, answers: dict[int, str]) -> str:
        """The template gets a stand-in for each of these answers."""
        turns, mark = list(fitted.messages), uuid.uuid4().hex  # which no text can know beforehand
        for number in answers:
            content = turns[number]["content"]
            turns[number] = turns[number] | {"content": content.replace(content.strip(), f"{mark}{number}{mark}", 1)}
        pieces = self._apply(turns, fitted.tools, False).split(mark)
        for place in range(1, len(pieces), 2):
            pieces[place] = answers[int(pieces[place])]
            if self._has_own_tags(pieces[place]):
                before = pieces[place - 1]
                pieces[place - 1] = before[:-32] + OWN_THINK_TAGS.sub("", before[-32:])
        return "".join(pieces)

    def unused(self, fields: Iterable[str]) -> list[str]:
        return sorted(field for field in fields if not self.can.uses(field))
