"""The one record that every layout of feedback becomes."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from recipes.common.data.rows import NoSignal
from recipes.common.text.messages import Chat


class Kind(IntEnum):
    """Also says what a record's labels are."""

    PAIR = 0  # the probability that the first text is better (at least 0.5), and its margin
    RANKING = 1  # a number per text; higher is better
    THUMBS = 2  # 1 or 0
    RATING = 3  # a number per attribute; NaN where missing
    STEPS = 4  # 1 or 0 per step


@dataclass(frozen=True)
class Steps:
    prompt: Chat
    steps: list[str]


# A string is scored as it stands, plus the end token; an array is token ids.
Text = Chat | Steps | str | np.ndarray


@dataclass(frozen=True)
class Record:
    kind: Kind
    texts: list[Text]
    labels: list[float]
    weight: float = 1.0  # how much the row counts in the loss


def pair(first: Text, second: Text, probability: float = 1.0, margin: float = 0.0) -> Record:
    if probability < 0.5:
        first, second, probability = second, first, 1 - probability
    return Record(Kind.PAIR, [first, second], [probability, margin])


def ranking(texts: list[Text], scores: list[float]) -> Record:
    if len(set(scores)) < 2:
        raise NoSignal("no answer is preferred")
    return Record(Kind.RANKING, texts, scores)
