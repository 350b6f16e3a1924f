"""Text and conversations to token ids. Training, scoring and serving all encode here."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
lazy from transformers import AutoTokenizer

from launcher.errors import UserError
from launcher.storage import digest
from recipes.common.model.base_model import BaseModel, hub_errors
from recipes.common.packing.trees import common_length
from recipes.common.settings import ModelSettings
from recipes.common.text.clock import stop_clock
from recipes.common.text.messages import Chat, Message, message
from recipes.common.text.template import PROBE, SEAM, ChatTemplate

# For tokenizers without a template. It is saved with the model, so exports format text the same way.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
BATCH_CHARACTERS = 2**20  # the tokenizer holds over a hundred bytes for each


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 8) > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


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
        self.start_text = self.decode(self.start_ids)
        if not tokenizer.chat_template:
            tokenizer.chat_template = self.start_text + PLAIN_TEMPLATE
        given = tokenizer.chat_template  # one, or several by name
        tokenizer.chat_template = (
            stop_clock(given) if isinstance(given, str) else {n: stop_clock(given[n]) for n in given}
        )
        self.template = ChatTemplate(tokenizer)

    @property
    def special(self) -> dict[int, str]:
        return self.template.special

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.backend.to_str(), self.tokenizer.chat_template, self.tokenizer.special_tokens_map)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return str(self.backend.decode(list(map(int, ids)), skip_special_tokens=False))

    def tokenize(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Exactly these texts; no token is added. A turn that several of them have is tokenised once."""
        pieces = [self._turn_starts.split(text) for text in texts]
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(pieces)))
        encoded = (
            np.array(encoding.ids, np.int32)
            for batch in _batches(distinct)
            for encoding in self.backend.encode_batch_fast(batch, add_special_tokens=False)
        )
        ids = dict(zip(distinct, encoded, strict=True))
        return [np.concatenate([ids[part] for part in parts]) for parts in pieces]

    @cached_property
    def _turn_starts(self) -> re.Pattern[str]:
        """The tokenizer itself cuts a text before a special token, unless that token looks at what precedes it."""
        added = self.tokenizer.added_tokens_decoder.values()
        if any(token.lstrip or token.single_word for token in added):
            return re.compile(SEAM)
        whole = [token.content for token in added if token.special and not token.normalized]
        in_others = "\0".join(token.content[1:] for token in added)
        starts = [word for word in whole if word not in in_others] or [SEAM]
        # Mistral has hundreds of them, which would each be tried at every character.
        initials = re.escape("".join({SEAM, *(word[0] for word in starts)}))
        return re.compile(f"(?=[{initials}])(?:{SEAM}|(?={'|'.join(map(re.escape, starts))}))")

    def token_ends(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """A text's ids, and the place in the text at which each token ends."""
        pieces = text.split(SEAM)
        encoded = self.backend.encode_batch(pieces, add_special_tokens=False)
        starts = itertools.accumulate((len(piece) + 1 for piece in pieces), initial=0)
        ends = [start + end for part, start in zip(encoded, starts, strict=False) for _, end in part.offsets]
        return np.array([id_ for part in encoded for id_ in part.ids], np.int32), np.array(ends, np.int64)

    def bare(self, text: str, *, at_start: bool = True) -> str:
        """A text that is no conversation, without the BOS and end token that it may come framed in, and defused."""
        text = text.removeprefix(self.start_text) if at_start else text
        ending = next((ending for ending in self._endings if text.rstrip().endswith(ending)), None)
        return self.defuse(text.rstrip().removesuffix(ending) if ending else text)

    def frame(self, ids: np.ndarray) -> np.ndarray:
        """A bare text's ids with one BOS, if the model uses one, and one end token."""
        return np.concatenate([self.start_ids, ids, [self.end_id]], dtype=np.int32, casting="unsafe")

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        return self.tokenizer.eos_token, self.decode([self.end_of_turn_id or self.end_id])

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token that ends an answer. Where a template writes none, it is the one that opens the next question."""
        closing = self.closing_id([])
        return self.closing_id([message("user", "B")]) if closing is None else closing

    def closing_id(self, following: list[Message]) -> int | None:
        ending = self.render(Chat([message("user", "A"), message("assistant", PROBE), *following])).partition(PROBE)[2]
        return self.first_marker(ending)

    def first_marker(self, text: str) -> int | None:
        return next((id_ for id_ in self.tokenize([text])[0].tolist() if id_ in self._markers), None)

    @cached_property
    def _markers(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {self.end_id, *(id_ for id_, token in added.items() if token.content.strip())}

    def render(self, chat: Chat, *, for_answer: bool = False) -> str:
        return self.template.using(chat, lambda fitted: self.template.write(fitted, for_answer=for_answer))

    def defuse(self, value: Any) -> Any:
        return self.template.defuse(value)

    def content_place(self, chat: Chat, turn: int, text: str) -> int:
        """Where a turn's content begins in the whole conversation's text."""
        probe = self.render(Chat([*chat.messages[:turn], message(chat.messages[turn]["role"], PROBE)], chat.tools))
        return len(common_prefix(probe, text))
