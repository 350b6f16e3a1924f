"""A row's texts as token ids within the length limit, with the positions at which rewards are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recipes.common.data.rows import BrokenRow
from recipes.common.feedback.records import Steps, Text
from recipes.common.packing.trees import common_length
from recipes.common.settings import Truncation
from recipes.common.text.clipping import clipped, is_huge
from recipes.common.text.encoder import Encoder, common_prefix
from recipes.common.text.fitting import OPEN, with_think_tags
from recipes.common.text.messages import Chat
from recipes.common.text.rendered import RenderedForm
from recipes.common.text.turns import as_json

STEP_END = "\n"


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    reads: np.ndarray
    full_length: int  # before any cut; an estimate for a huge text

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
class Draft:
    """A text, ready to be tokenised."""

    text: Text
    strings: list[str]
    places: tuple[int, int] | None = None  # of its first question and last answer, if it was clipped
    scale: float = 1.0  # how many times longer it was before that


def _groups[T](items: Sequence[T], together: bool) -> list[Sequence[T]]:
    return [items] if together and items else [[item] for item in items]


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
            return [self.form.completed(text) if self.form.matches(text) else self.encoder.bare(text)]
        return [self.encoder.render(text)]

    @cached_property
    def form(self) -> RenderedForm:
        return RenderedForm(self.encoder)

    def _joined(self, text: Text) -> Text:
        """A prompt that is rendered already is not rendered again."""
        if isinstance(text, Chat) and [turn["role"] for turn in text.messages] == ["user", "assistant"]:
            question, answer = text.messages[0]["content"], text.messages[1]
            if self.form.awaits_answer(question):
                written = with_think_tags(answer)
                if question.rstrip().endswith(OPEN):
                    written = written.removeprefix(f"{OPEN}\n")
                calls = f"\n{as_json(answer['tool_calls'])}" if "tool_calls" in answer else ""
                return question + self.encoder.defuse(written + calls)
        return text

    def encode(self, rows: Sequence[Sequence[Text]], *, together: bool) -> list[list[Encoded] | BrokenRow]:
        """With `together`, a row's texts are cut to the same context; otherwise each on its own."""
        rows = [[self._joined(text) for text in texts] for texts in rows]
        drafts: list[list[Draft] | BrokenRow] = []
        for texts in rows:
            try:
                drafts.append([d for group in _groups(texts, together) for d in self._drafts(group)])
            except BrokenRow as error:
                drafts.append(error)
        flat = [string for row in drafts if isinstance(row, list) for draft in row for string in draft.strings]
        pieces = iter(self.encoder.tokenize(flat))
        results: list[list[Encoded] | BrokenRow] = []
        for row in drafts:
            try:
                if isinstance(row, BrokenRow):
                    raise row
                whole = [self._whole(draft.text, [next(pieces) for _ in draft.strings]) for draft in row]
                results.append(self._within_limit(row, whole, together))
            except BrokenRow as error:
                results.append(error)
        return results

    def _drafts(self, texts: Sequence[Text]) -> list[Draft]:
        """Of huge texts, only the stretches that a cut could keep are tokenised."""
        drafts = [Draft(text, self.strings(text)) for text in texts]
        if not all(isinstance(text, Chat | str) for text in texts):
            return drafts
        strings = [draft.strings[0] for draft in drafts]
        if not is_huge(strings, self.max_length):
            return drafts
        places = [self._places(draft) for draft in drafts]
        parting = len(common_prefix(*strings)) if len(strings) > 1 else len(strings[0])
        clips = clipped(self.encoder, strings, [place[1] if place else parting for place in places], self.max_length)
        return [
            Draft(text, [clip.text], place and (clip.moved(place[0]), clip.moved(place[1])), clip.scale)
            for text, clip, place in zip(texts, clips, places, strict=True)
        ]

    def _within_limit(self, drafts: list[Draft], whole: list[Encoded], together: bool) -> list[Encoded]:
        if not all(text.full_length for text in whole):
            raise BrokenRow("the chat template renders it as nothing")
        lengths = [math.ceil(text.full_length * draft.scale) for text, draft in zip(whole, drafts, strict=True)]
        if max(lengths) > self.max_length and self.truncation == "none":
            limit = f"--data.max_length is {self.max_length:,} and --data.truncation is none"
            raise BrokenRow(f"it has {max(lengths):,} tokens, but {limit}")
        results = []
        for group in _groups(list(zip(drafts, whole, strict=True)), together):
            texts = [text for _, text in group]
            if max(text.full_length for text in texts) > self.max_length:
                texts = self._cut(texts, [self._anatomy(draft, text.ids) for draft, text in group])
            results += texts
        return [Encoded(text.ids, text.reads, length) for text, length in zip(results, lengths, strict=True)]

    def _whole(self, text: Text, pieces: list[np.ndarray]) -> Encoded:
        if isinstance(text, Steps):
            ends = np.cumsum([len(piece) for piece in pieces])
            return Encoded(np.concatenate(pieces), ends[1:] - 1, int(ends[-1]))
        ids = text if isinstance(text, np.ndarray) else pieces[0]
        ids = self.encoder.frame(ids) if isinstance(text, str) and not self.form.matches(text) else ids
        return Encoded(ids, np.array([len(ids) - 1]), len(ids))

    @cached_property
    def _template_lengths(self) -> tuple[int, int]:
        """Tokens between a question and its answer, and after the answer."""
        bridge, ending = self.encoder.tokenize([self.form.bridge, self.form.ending])
        return len(bridge), len(ending)

    def _places(self, draft: Draft) -> tuple[int, int] | None:
        """Where the first question and the last answer begin in the first string, if the text has turns."""
        text = draft.text
        if isinstance(text, str | np.ndarray):
            return self.form.places(draft.strings[0]) if isinstance(text, str) and self.form.matches(text) else None
        chat, string = text.prompt if isinstance(text, Steps) else text, draft.strings[0]
        last = len(chat.messages) - 1
        first = next((n for n, turn in enumerate(chat.messages) if turn["role"] != "system"), last)
        answer = len(string) if isinstance(text, Steps) else self.encoder.content_place(chat, last, string)
        return self.encoder.content_place(chat, first, string), answer

    def _anatomy(self, draft: Draft, ids: np.ndarray) -> Anatomy:
        if not (places := draft.places or self._places(draft)):
            start = self.encoder.start_ids
            return Anatomy(len(start) if ids[: len(start)].tolist() == start else 0, len(ids) - 1, 1, has_turns=False)
        heads = self.encoder.tokenize([draft.strings[0][:place] for place in places])
        opening, answer = (common_length(head, ids) for head in heads)
        bridge, ending = self._template_lengths
        return Anatomy(opening, max(opening, answer - bridge), 0 if isinstance(draft.text, Steps) else ending)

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
