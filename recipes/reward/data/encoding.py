"""A row's texts as token ids within the length limit, with the positions at which rewards are read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recipes.common.data.rows import BrokenRow
from recipes.common.packing.trees import common_length
from recipes.common.settings import Truncation
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat
from recipes.common.text.rendered import RenderedForm
from recipes.reward.data.records import Steps, Text

STEP_END = "\n"


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    reads: np.ndarray
    full_length: int  # before any cut

    @property
    def truncated(self) -> bool:
        return len(self.ids) < self.full_length


@dataclass(frozen=True)
class Anatomy:
    """A text is opening (BOS, system prompt), context, answer and ending."""

    context_start: int
    context_stop: int
    ending: int  # its length
    has_turns: bool = True  # without them, only what texts share is known to be context


@dataclass(frozen=True)
class RowEncoder:
    encoder: Encoder
    max_length: int
    vocabulary: int
    truncation: Truncation = "left"

    def strings(self, text: Text) -> list[str]:
        """What has to be tokenised for a text. Steps are tokenised one by one, so each ends at a known token."""
        if isinstance(text, Steps):
            steps = [self.encoder.defuse(step) + STEP_END for step in text.steps]
            return [self.encoder.render(text.prompt, for_answer=True), *steps]
        if isinstance(text, np.ndarray):
            if text.max() >= self.vocabulary:
                raise BrokenRow(f"token id {text.max()} is beyond the model's {self.vocabulary:,}; check --model.name")
            return []
        if isinstance(text, str):
            return [self.form.completed(text) if self.form.matches(text) else text]
        return [self.encoder.render(text)]

    @cached_property
    def form(self) -> RenderedForm:
        return RenderedForm(self.encoder)

    def _joined(self, text: Text) -> Text:
        """A prompt that is rendered already is not rendered again."""
        if isinstance(text, Chat) and [turn["role"] for turn in text.messages] == ["user", "assistant"]:
            question, answer = (turn["content"] for turn in text.messages)
            if self.form.awaits_answer(question):
                return question + self.encoder.defuse(answer)
        return text

    def encode(self, rows: Sequence[Sequence[Text]], *, together: bool) -> list[list[Encoded] | BrokenRow]:
        """With `together`, a row's texts are cut to the same context; otherwise each on its own."""
        rows = [[self._joined(text) for text in texts] for texts in rows]
        rendered: list[list[list[str]] | BrokenRow] = []
        for texts in rows:
            try:
                rendered.append([self.strings(text) for text in texts])
            except BrokenRow as error:
                rendered.append(error)
        flat = [string for row in rendered if isinstance(row, list) for strings in row for string in strings]
        pieces = iter(self.encoder.tokenize(flat))
        results: list[list[Encoded] | BrokenRow] = []
        for texts, row in zip(rows, rendered, strict=True):
            if isinstance(row, BrokenRow):
                results.append(row)
                continue
            whole = [self._whole(t, s, list(itertools.islice(pieces, len(s)))) for t, s in zip(texts, row, strict=True)]
            longest = max(text.full_length for text in whole)
            if not all(text.full_length for text in whole):
                results.append(BrokenRow("the chat template renders it as nothing"))
            elif longest <= self.max_length:
                results.append(whole)
            elif self.truncation == "none":
                limit = f"--data.max_length is {self.max_length:,} and --data.truncation is none"
                results.append(BrokenRow(f"it has {longest:,} tokens, but {limit}"))
            else:
                parts = [self._anatomy(t, s, e.ids) for t, s, e in zip(texts, row, whole, strict=True)]
                groups = [(whole, parts)] if together else [([e], [p]) for e, p in zip(whole, parts, strict=True)]
                results.append([text for group in groups for text in self._cut(*group)])
        return results

    def _whole(self, text: Text, strings: list[str], pieces: list[np.ndarray]) -> Encoded:
        if isinstance(text, Steps):
            ends = np.cumsum([len(piece) for piece in pieces])
            return Encoded(np.concatenate(pieces), ends[1:] - 1, int(ends[-1]))
        ids = text if isinstance(text, np.ndarray) else pieces[0]
        ids = self.encoder.frame(text, ids) if isinstance(text, str) and not self.form.matches(text) else ids
        return Encoded(ids, np.array([len(ids) - 1]), len(ids))

    @cached_property
    def _template_lengths(self) -> tuple[int, int]:
        """Tokens between a question and its answer, and after the answer."""
        bridge, ending = self.encoder.tokenize([self.form.bridge, self.form.ending])
        return len(bridge), len(ending)

    def _anatomy(self, text: Text, strings: list[str], ids: np.ndarray) -> Anatomy:
        bridge, ending = self._template_lengths
        if isinstance(text, str) and self.form.matches(text):
            heads = self.encoder.tokenize([strings[0][:place] for place in self.form.places(strings[0])])
            opening, answer = (common_length(head, ids) for head in heads)
            return Anatomy(opening, max(opening, answer - bridge), ending)
        if isinstance(text, str | np.ndarray):
            start = self.encoder.start_ids
            return Anatomy(len(start) if ids[: len(start)].tolist() == start else 0, len(ids) - 1, 1, has_turns=False)
        chat = text.prompt if isinstance(text, Steps) else text
        last = len(chat.messages) - 1
        first = next((n for n, turn in enumerate(chat.messages) if turn["role"] != "system"), last)
        opening = self.encoder.content_start(chat, first, strings[0], ids)
        if isinstance(text, Steps):
            answer, ending = len(self.encoder.tokenize(strings[:1])[0]), 0
        else:
            answer = self.encoder.content_start(chat, last, strings[0], ids)
        return Anatomy(opening, max(opening, answer - bridge), ending)

    def _cut(self, texts: list[Encoded], parts: list[Anatomy]) -> list[Encoded]:
        limit, excess = self.max_length, max(text.full_length for text in texts) - self.max_length
        shared = min(common_length(texts[0].ids, text.ids) for text in texts)
        start = min(shared, *(part.context_start for part in parts))
        stop = min(shared, *(part.context_stop for part in parts), start + max(excess, 0))
        if self.truncation == "right":
            stop = start
        elif start > limit // 2:  # a system prompt may not crowd out the answer
            start = max(limit // 2, start - max(excess - (stop - start), 0))
        results = []
        for text, part in zip(texts, parts, strict=True):
            own_stop = stop
            if part.has_turns and self.truncation == "left":  # conversations may part before their last answers
                own_stop = max(stop, min(part.context_stop, start + text.full_length - limit))
            ids, reads = np.delete(text.ids, slice(start, own_stop)), text.reads - (own_stop - start)
            if len(ids) > limit:
                ending = min(part.ending, limit // 2)
                ids = np.delete(ids, slice(limit - ending, len(ids) - ending))
                reads = reads[reads < limit] if reads[0] < limit else np.array([limit - 1])
            results.append(Encoded(ids, reads, text.full_length))
        return results
