"""What generation needs of a reward model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from recipes.common.data.rows import BrokenRow
from recipes.common.text.messages import Chat
from recipes.common.text.turns import message


@dataclass(frozen=True)
class Scores:
    values: list[float]
    truncated: bool  # a text was longer than the judge reads

    @property
    def best(self) -> int:
        return self.values.index(max(self.values))


class Judge(Protocol):
    """Made from (GenerateSettings, World). It checks what --reward names then, and loads weights at its first call."""

    def __call__(self, rows: Sequence[Sequence[Chat]]) -> list[Scores | BrokenRow]:
        """Every rank gives all rows, each a prompt's answered conversations, and gets all results."""


def answered(chat: Chat, answers: Sequence[str]) -> list[Chat]:
    return [Chat([*chat.messages, message("assistant", answer)], chat.tools) for answer in answers]
