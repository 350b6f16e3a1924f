"""Bounding the work on a huge text. A cut keeps only tokens near its start, its answer's start and its end."""

from collections.abc import Sequence
from dataclasses import dataclass

from recipes.common.text.encoder import Encoder
from recipes.common.text.template import SEAM

HUGE_CHARACTERS = 2**16
CHARACTERS_PER_TOKEN = (8, 32, 128)  # tried in turn, until each stretch holds enough tokens
SPARE_TOKENS = 64  # since the tokens at a stretch's edge may differ from the whole text's


@dataclass(frozen=True)
class Clip:
    whole: str
    gaps: list[tuple[int, int]]  # what is left out

    @property
    def text(self) -> str:
        edges = [0, *(edge for gap in self.gaps for edge in gap), len(self.whole)]
        return SEAM.join(self.whole[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))

    @property
    def scale(self) -> float:
        return len(self.whole) / self.moved(len(self.whole)) if self.gaps else 1.0

    def moved(self, place: int) -> int:
        """Where a place of the whole text is now."""
        return place - sum(min(stop, place) - start - 1 for start, stop in self.gaps if start < place)


def is_huge(texts: Sequence[str], max_length: int) -> bool:
    return max(map(len, texts)) > max(HUGE_CHARACTERS, 4 * CHARACTERS_PER_TOKEN[0] * max_length)


def clipped(encoder: Encoder, texts: Sequence[str], answers: Sequence[int], max_length: int) -> list[Clip]:
    """All texts get stretches of one length, so that a context which they share is still shared."""
    for characters in CHARACTERS_PER_TOKEN:
        reach = characters * (max_length + SPARE_TOKENS)
        clips = [
            Clip(text, [(a + reach, b - reach) for a, b in ((0, at), (at, len(text))) if b - a > 2 * reach + 1])
            for text, at in zip(texts, answers, strict=True)
        ]
        edges = [(clip.whole, edge) for clip in clips for start, stop in clip.gaps for edge in (start - reach, stop)]
        stretches = (encoder.tokenize([text[edge : edge + reach]])[0] for text, edge in edges)
        if all(len(ids) >= max_length + SPARE_TOKENS for ids in stretches):
            break
    return clips
