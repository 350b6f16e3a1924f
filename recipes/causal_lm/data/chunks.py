"""Tokenising a long text in chunks, with the tokens that the whole text would give.

A chunk is tokenised behind an anchor, the last characters of the chunk before, whose own tokens are then dropped. That
spares it the leading space that some tokenizers add. A cut is made only where trying shows that no token spans it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from recipes.common.text.encoder import Encoder

CHUNK_CHARACTERS = 2**16
CONTEXT = 256
WORD_GAP = re.compile(r"(?<=\S) (?=\S)")


@dataclass(frozen=True)
class Chunk:
    anchor: str
    text: str


def _is_seam(encoder: Encoder, text: str, cut: int) -> bool:
    alone, joined = encoder.tokenize([text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]])
    return np.array_equal(alone, joined[: len(alone)])


def _find_seam(encoder: Encoder, text: str) -> int | None:
    last = len(text) - CONTEXT
    first = max(CONTEXT, last - 4 * CONTEXT)
    gaps = [gap.start() for gap in WORD_GAP.finditer(text, first, last)]
    return next(
        (cut for cut in [*gaps[:8], *range(first, min(first + 64, last))] if _is_seam(encoder, text, cut)), None
    )


def bare_pieces(pieces: Iterable[str], encoder: Encoder) -> Iterator[str]:
    """`Encoder.bare` for a text that comes in pieces. A special token may lie across two of them."""
    held, is_first = "", True
    for piece in pieces:
        held += piece
        if len(held) > 3 * CONTEXT:
            held = held.removeprefix(encoder.start_text) if is_first else held
            cut = len(held) - 2 * CONTEXT
            cut = next((t.end() for t in encoder.template.spelled.finditer(held) if t.start() < cut < t.end()), cut)
            yield encoder.defuse(held[:cut])
            held, is_first = held[cut:], False
    yield encoder.bare(held, at_start=is_first)


def chunks(pieces: Iterable[str], encoder: Encoder, size: int = CHUNK_CHARACTERS) -> Iterator[Chunk]:
    anchor, text, enough = "", "", size
    for piece in pieces:
        text += piece
        if len(text) > enough:
            if cut := _find_seam(encoder, text):
                yield Chunk(anchor, text[:cut])
                anchor, text = text[cut - CONTEXT : cut], text[cut:]
            enough = size if cut else 2 * len(text)
    yield Chunk(anchor, text)


def tokenize_chunks(batch: list[Chunk], encoder: Encoder) -> list[np.ndarray]:
    anchors = iter(encoder.tokenize([chunk.anchor for chunk in batch if chunk.anchor]))
    anchored = encoder.tokenize([chunk.anchor + chunk.text for chunk in batch])
    return [ids[len(next(anchors)) :] if chunk.anchor else ids for chunk, ids in zip(batch, anchored, strict=True)]
