"""Documents as one cached, memory-mapped array of tokens, with a flag on each token that is a target.

A text document is stored as start token, text, end token. The start token is the only one that is no target: it is
there so that the text's first token can be predicted too. A conversation is stored as one document per branch.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from launcher import console
from launcher.errors import UserError
from launcher.runtime.workers import in_workers
from launcher.storage import digest
from recipes.causal_lm.data.answers import AnswerFinder, Branch
from recipes.causal_lm.data.chunks import Chunk, bare_pieces, chunks, tokenize_chunks
from recipes.causal_lm.data.documents import Document, DocumentReader, pieces_of
from recipes.causal_lm.settings import DocumentSettings
from recipes.common.data.arrays import Arrays, ArrayWriter, cached_arrays
from recipes.common.data.rows import BrokenRow, Row, SkippedRow, as_text
from recipes.common.data.sources import Source, unusual_encodings
from recipes.common.generation.prompts import start_id
from recipes.common.packing.trees import common_length
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat
from recipes.common.text.rendered import RenderedForm
from recipes.common.text.template import SEAM

CACHE_VERSION = 3
BATCH_CHARACTERS = 2**21
CHATS_PER_BATCH = 64
COLUMNS: frozendict[str, DTypeLike] = frozendict(
    {
        "tokens": np.int32,
        "is_target": np.bool_,
        **dict.fromkeys(("length", "targets", "bytes"), np.int64),  # per document
        **dict.fromkeys(("source", "line"), np.int32),
        **dict.fromkeys(("is_chat", "continues"), np.bool_),  # the second: a further branch of the same conversation
        **dict.fromkeys(("opening", "shared"), np.int32),  # tokens before the first question; as in the last branch
    }
)


@dataclass(frozen=True)
class CorpusFacts:
    names: list[str]
    skipped: list[SkippedRow]
    unused_columns: list[str]
    encodings: dict[str, str]
    unused_fields: list[str]
    spelled_tokens: int  # special tokens that a text spelled, and that stayed text


type Corpus = Arrays[CorpusFacts]


def prepare_corpus(
    sources: Sequence[Source] | str, settings: DocumentSettings, encoder: Encoder, cache_dir: Path
) -> Corpus:
    """A string is the text itself."""
    if isinstance(sources, str):
        content: Any = sources
        description = "--data.text"
    else:
        content, description = [(s.name, s.fingerprint) for s in sources], ", ".join(s.name for s in sources[:3])
    reading = {name: getattr(settings, name) for name in DocumentSettings.model_fields}
    key = digest("causal_lm", CACHE_VERSION, content, reading, encoder.fingerprint)
    return cached_arrays(
        cache_dir, key, description, COLUMNS, CorpusFacts, lambda out: _Builder(settings, encoder, out).build(sources)
    )


class _Builder:
    def __init__(self, settings: DocumentSettings, encoder: Encoder, writer: ArrayWriter) -> None:
        self.settings, self.encoder, self.writer, self.reader = settings, encoder, writer, DocumentReader(settings)
        self.answers = AnswerFinder(encoder)
        self.names: dict[str, int] = {}
        # Chunks wait here, so that many are tokenised at once; a document's last chunk comes with its origin.
        self.waiting: list[tuple[Chunk, Row | None]] = []
        self.waiting_characters = self.open_length = self.open_bytes = self.spelled_tokens = 0

    def build(self, sources: Sequence[Source] | str) -> CorpusFacts:
        documents: Iterator[Document]
        if isinstance(sources, str):
            documents = iter([Document(Row("--data.text", 1), sources)])
        else:
            documents = itertools.chain.from_iterable(map(self.reader.read, sources))
        with console.Bar("Tokenising", None) as self.bar:
            wanted = itertools.islice(documents, self.settings.max_rows)
            for are_chats, run in itertools.groupby(wanted, lambda document: isinstance(document.content, Chat)):
                (self._add_conversations if are_chats else self._add_texts)(run)
        if not self.writer.lengths["length"]:
            name = "--data.text" if isinstance(sources, str) else sources[0].name
            if any(row.reason == "disliked" for row in self.reader.skipped.rows):
                raise UserError(f"{name} holds no liked answer. Name another, or pass --data.keep_disliked.")
            raise UserError(f"{name} is empty: it holds no text, or no answer, to learn from. Name another.")
        encodings = {} if isinstance(sources, str) else unusual_encodings(sources, self.settings.encoding)
        columns = sorted(self.reader.unused_columns)
        fields = self.encoder.template.unused(self.reader.message_fields - {"assistant.weight"})
        skipped = sorted(self.reader.skipped.rows)
        return CorpusFacts(list(self.names), skipped, columns, encodings, fields, self.spelled_tokens)

    @cached_property
    def form(self) -> RenderedForm:
        return RenderedForm(self.encoder)

    def _add_texts(self, documents: Iterable[Document]) -> None:
        for document in documents:
            try:
                self._add_text(cast(Iterable[str], document.content), document.origin)
            except BrokenRow as error:
                self.reader.skipped.broken(document.origin, error)
        self._flush()

    def _add_text(self, text: Iterable[str] | str, origin: Row) -> None:
        """Only a rendered conversation keeps the special tokens that it spells."""
        rest = iter(pieces_of(as_text(text, "text")) if isinstance(text, str) else text)
        pieces = itertools.chain([first := next(rest, "")], rest)
        opening = text if isinstance(text, str) else first
        is_rendered = self.encoder.template.spelled.search(opening) and self.form.matches(opening)
        parts = chunks(pieces if is_rendered else bare_pieces(pieces, self.encoder), self.encoder)
        current = next(parts)
        for following in parts:
            self._queue(current, None)
            current = following
        if current.anchor or current.text.strip():
            self._queue(current, origin)
        else:
            self.reader.skipped.add(origin, "empty")

    def _queue(self, chunk: Chunk, closes: Row | None) -> None:
        self.waiting.append((chunk, closes))
        self.waiting_characters += len(chunk.text) + 100
        if self.waiting_characters > BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        waiting, self.waiting, self.waiting_characters = self.waiting, [], 0
        start, end, before = start_id(self.encoder), self.encoder.end_id, self.writer.lengths["tokens"]
        for (chunk, closes), ids in zip(waiting, tokenize_chunks([c for c, _ in waiting], self.encoder), strict=True):
            if closes and ids[-1] != end:
                ids = np.append(ids, np.int32(end))
            if not self.open_length:
                self.writer.append(tokens=start, is_target=False)
                ids = ids[1:] if len(ids) > 1 and ids[0] == start else ids
            self.writer.append(tokens=ids, is_target=np.ones(len(ids), bool))
            self.open_length += len(ids)
            self.open_bytes += len(chunk.text.replace(SEAM, "").encode())
            self.spelled_tokens += chunk.text.count(SEAM)
            if closes:
                self._close(closes, self.open_length + 1, self.open_length, self.open_bytes)
                self.open_length = self.open_bytes = 0
        self.bar.advance(self.writer.lengths["tokens"] - before)

    def _add_conversations(self, documents: Iterable[Document]) -> None:
        batches = itertools.batched(documents, CHATS_PER_BATCH, strict=False)
        tasks = ((batch, [cast(Chat, document.content) for document in batch]) for batch in batches)
        for batch, found in in_workers(lambda chats: [*map(self._trained_branches, chats)], tasks):
            for document, branches in zip(batch, found, strict=True):
                if isinstance(branches, BrokenRow):
                    self.reader.skipped.broken(document.origin, branches)
                else:
                    self._add_branches(branches, document.origin)

    def _trained_branches(self, chat: Chat) -> list[Branch] | BrokenRow:
        try:
            return [branch for branch in self.answers.branches(chat) if branch.is_target.any()]
        except BrokenRow as error:
            return error

    def _add_branches(self, branches: list[Branch], origin: Row) -> None:
        if not branches:
            self.reader.skipped.add(origin, "no answer")
        for before, branch in zip([None, *branches], branches, strict=False):
            shared = common_length(before.ids, branch.ids) if before else 0
            self.writer.append(tokens=branch.ids, is_target=branch.is_target)
            own = {"is_chat": True, "continues": bool(before), "opening": branch.opening, "shared": shared}
            self._close(origin, len(branch.ids), int(branch.is_target.sum()), branch.size, **own)
            self.bar.advance(len(branch.ids) - shared)

    def _close(self, origin: Row, length: int, targets: int, size: int, **of_chat: int) -> None:
        source = self.names.setdefault(origin.source, len(self.names))
        self.writer.append(length=length, targets=targets, bytes=size, source=source, line=origin.line)
        self.writer.append(**dict.fromkeys(("is_chat", "continues", "opening", "shared"), 0) | of_chat)
