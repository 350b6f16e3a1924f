"""A conversation beyond the limit, as windows that each hold its opening, recent context and whole answers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """Its inputs are the conversation's first `head` tokens and start:stop - 1, and its targets lie in first:stop."""

    head: int
    start: int
    first: int
    stop: int


def windows(is_target: np.ndarray, opening: int, first: int, length: int) -> Iterator[Window]:
    """For the answers that begin at `first` or later, and at least for the last.

    The oldest context goes first, and a system prompt gives way down to half the limit. An answer that is too long
    alone loses its end, since a quarter of the room stays with what it answers.
    """
    answers = np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2).tolist()
    number = next((n for n, (start, _) in enumerate(answers) if start >= first), len(answers) - 1)
    while number < len(answers):
        begin, stop = answers[number]
        head = min(opening, length // 2, begin - 1)
        room = length + 1 - head
        # More answers join a window only while its first keeps all of its question, and half of the room as context.
        earliest = max(min(answers[number - 1][1] if number else head, begin - room // 2), head)
        while (number := number + 1) < len(answers) and answers[number][1] - earliest <= room:
            stop = answers[number][1]
        start = max(min(stop - room, begin - max(room // 4, 1)), head)
        stop = min(stop, start + room)
        if start <= opening < begin:  # what the question leaves free goes to the system prompt's beginning
            head, start = head + opening - start, opening
        yield Window(0, 0, begin, stop) if start == head else Window(head, start, begin, stop)
