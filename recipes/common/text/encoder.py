"""Text and conversations to token ids. Training, scoring and serving all encode here."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
lazy from transformers import AutoTokenizer

from launcher.errors import UserError, first_line
from launcher.storage import digest
from recipes.common.data.rows import BrokenRow, as_text
from recipes.common.model.base_model import BaseModel, hub_errors
from recipes.common.packing.trees import common_length
from recipes.common.settings import ModelSettings
from recipes.common.text.clock import stop_clock
from recipes.common.text.messages import Chat, Message, message

# For tokenizers without a template. It is saved with the model, so exports format text the same way.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
# A Unicode noncharacter. Text is tokenised in pieces around it, so a special token with it inside stays plain text.
SEAM = "\ufdd0"
PROBE = "\ufdd1"


def common_prefix(*texts: str) -> str:
    codes = [np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32) for text in texts]
    return texts[0][: min(common_length(codes[0], other) for other in codes)]


def load_tokenizer(base: BaseModel, settings: ModelSettings) -> Any:
    name, revision = (settings.tokenizer, None) if settings.tokenizer else (base.name, base.revision)
    with hub_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=base.trust_remote_code)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # transformers makes one up when it finds no files
        raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --model.tokenizer.")
    if template := settings.chat_template:
        if os.path.isfile(template):
            template = Path(template).read_text(encoding="utf-8-sig")
        elif template != "plain" and "{" not in template:
            raise UserError(f"--model.chat_template {template} is no file, no Jinja template and not `plain`.")
        tokenizer.chat_template = None if template == "plain" else template
    return tokenizer


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise UserError("This needs a fast tokenizer with an end token. Name one with --model.tokenizer.")
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()  # tokenizer.json can carry both
        self.backend.no_padding()
        self.end_id: int = tokenizer.eos_token_id
        bare, full = (self.backend.encode("a", add_special_tokens=special).ids for special in (False, True))
        self.start_ids: list[int] = full[: full.index(bare[0])] if bare and bare[0] in full else []
        if not tokenizer.chat_template:
            tokenizer.chat_template = self.decode(self.start_ids) + PLAIN_TEMPLATE
        given = tokenizer.chat_template  # one, or several by name
        tokenizer.chat_template = (
            stop_clock(given) if isinstance(given, str) else {n: stop_clock(given[n]) for n in given}
        )
        self.special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        spellings = sorted({*self.special.values(), tokenizer.eos_token}, key=len, reverse=True)
        self.forgery = re.compile("|".join(map(re.escape, spellings)))

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.backend.to_str(), self.tokenizer.chat_template, self.tokenizer.special_tokens_map)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return str(self.backend.decode(list(map(int, ids)), skip_special_tokens=False))

    def tokenize(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Exactly these texts; no token is added."""
        pieces = [text.split(SEAM) for text in texts]
        flat = [piece for parts in pieces for piece in parts]
        encoded = iter(self.backend.encode_batch_fast(flat, add_special_tokens=False))
        return [np.concatenate([np.array(next(encoded).ids, np.int32) for _ in parts]) for parts in pieces]

    def with_start(self, ids: np.ndarray) -> np.ndarray:
        has_start = ids[: len(self.start_ids)].tolist() == self.start_ids
        return ids if has_start else np.concatenate([np.array(self.start_ids, np.int32), ids])

    def frame(self, text: str, ids: np.ndarray) -> np.ndarray:
        """Plain text's ids with one BOS, if the model uses one, and one end token."""
        if not text.rstrip().endswith(self._endings):
            ids = np.append(ids, np.int32(self.end_id))
        return self.with_start(ids)

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        return self.tokenizer.eos_token, self.decode([self.end_of_turn_id or self.end_id])

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token with which the template closes the last answer."""
        return self.closing_id([])

    def closing_id(self, following: list[Message]) -> int | None:
        ending = self.render(Chat([message("user", "A"), message("assistant", PROBE), *following])).partition(PROBE)[2]
        added = self.tokenizer.added_tokens_decoder
        return next((id_ for id_ in self.tokenize([ending])[0].tolist() if id_ in added or id_ == self.end_id), None)

    def render(self, chat: Chat, *, for_answer: bool = False) -> str:
        messages, tools = self._expressible(chat)
        try:
            text = self._apply_template(self.defuse(messages), self.defuse(tools), for_answer)
        except BrokenRow:
            raise
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}. See --model.chat_template.") from error
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BrokenRow(f"the chat template refuses it: {first_line(error)}") from error
        reasoning, closed, _ = messages[-1]["content"].partition("</think>")
        if (
            closed
            and messages[-1]["role"] == "assistant"
            and self.defuse(reasoning.split("<think>")[-1].strip()) not in text
        ):
            raise BrokenRow(
                "the chat template drops the answer's <think> part; pass a --model.chat_template that keeps it"
            )
        return text

    def _apply_template(self, messages: list[Message], tools: Any, for_answer: bool = False) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": for_answer}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def defuse(self, value: Any) -> Any:
        """Make special tokens that are spelled inside users' text plain text, so they cannot forge a turn."""
        if isinstance(value, str):
            return self.forgery.sub(lambda match: match[0][0] + SEAM + match[0][1:], as_text(value, "a message"))
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _template_shows(self) -> set[str]:
        """Many templates drop tools, tool calls, tool results or system prompts without a word."""
        question, answer = message("user", "A"), message("assistant", "B")
        function = {"name": "probe_name", "description": "C", "arguments": {}, "parameters": {"properties": {}}}
        tool = {"type": "function", "id": "123456789", "function": function}
        call = message("assistant", "") | {"tool_calls": [tool]}
        probes = {
            "system": ([message("system", "probe_name"), question, answer], None),
            "tools": ([question, answer], [tool]),
            "tool_calls": ([question, call], None),
            "text beside tool_calls": ([question, call | {"content": "probe_text"}], None),
            "tool": ([question, answer, message("tool", "probe_name") | {"tool_call_id": "123456789"}], None),
        }
        shown = set()
        for feature, (messages, tools) in probes.items():
            try:
                if ("probe_text" if "beside" in feature else "probe_name") in self._apply_template(messages, tools):
                    shown.add(feature)
            except jinja2.TemplateError, TypeError, ValueError:
                pass
        return shown

    def _expressible(self, chat: Chat) -> tuple[list[Message], Any]:
        """Write out as text whatever the template would lose."""
        messages: list[Message] = []
        tools, shows = chat.tools, self._template_shows
        for turn in chat.messages:
            if messages and turn["role"] == messages[-1]["role"] == "system":
                turn = message("system", f"{messages.pop()['content']}\n\n{turn['content']}")
            if "tool_calls" in turn and ("text beside tool_calls" if turn["content"] else "tool_calls") not in shows:
                calls = json.dumps(turn["tool_calls"], ensure_ascii=False, default=str)
                turn = message(turn["role"], f"{turn['content']}\n{calls}".lstrip("\n"))
            messages.append(
                message("user", turn["content"]) if turn["role"] == "tool" and "tool" not in shows else turn
            )
        if tools and "tools" not in shows:
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            listing = f"Tools: {json.dumps(tools, ensure_ascii=False, default=str)}"
            messages, tools = [message("system", "\n\n".join([*system, listing])), *messages], None
        if "system" not in shows and len(messages) > 1 and messages[0]["role"] == "system":
            messages[:2] = [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
        return messages, tools

    def content_start(self, chat: Chat, turn: int, text: str, ids: np.ndarray) -> int:
        """The first token of a turn's content, in the whole conversation's text and ids."""
        probe = self.render(Chat([*chat.messages[:turn], message(chat.messages[turn]["role"], PROBE)], chat.tools))
        return common_length(self.tokenize([common_prefix(probe, text)])[0], ids)
