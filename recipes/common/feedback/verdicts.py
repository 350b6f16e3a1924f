"""Which of two answers a verdict prefers. Never guesses where a guess could flip the labels."""

import re
from typing import Any

from launcher.errors import UserError
from recipes.common.data.rows import BrokenRow, as_number, as_truth, excerpt, plain_name

SIDES = frozendict(first=1.0, second=0.0, tie=0.5)
TIES = {"tie", "tie_(bothbad)", "draw", "equal", "same", "both", "both_bad", "both_good", "neither"}
PLACES = frozendict(left=1.0, right=0.0)
LETTERS = frozendict(a=1.0, b=0.0, model_a=1.0, model_b=0.0)
COMPARISON = re.compile(r"\[*(?P<left>[ab])_?(?P<sign>>>?|<<?|=|~)_?(?P<right>[ab])\]*")  # A>B, or a judge's [[B>>A]]
ANSWER_BY_NAME = re.compile(r"(?:response|answer|output|completion|reply|option)_?(\d+|[ab])(?:_is_better)?")
NAMES_AN_ANSWER = re.compile(r".*(_id|_idx|index)$")
FLAG = "--data.verdicts first=1,second=2,tie=0 with your own values (or probability=first for soft labels)"


def _word(value: Any) -> str:
    whole_number = re.fullmatch(r"\s*\+?(-?\d+)([.,]0+)?\s*", str(value))
    return whole_number[1] if whole_number else plain_name(str(value))


class Verdicts:
    def __init__(self, source: str, column: str, answers: list[str], meanings: dict[str, str]) -> None:
        """`answers` are the two answers' column names; `meanings` is --data.verdicts."""
        self.source, self.column, self.answers = source, column, [plain_name(name) for name in answers]
        self.probability_of = meanings.get("probability")
        if set(meanings) - {*SIDES, "probability"} or self.probability_of not in (None, "first", "second"):
            raise UserError(f"Write {FLAG}.")
        self.given = {
            _word(value): SIDES[side] for side in SIDES.keys() & meanings for value in meanings[side].split("/")
        }
        self.suffixes = [re.sub(r".*?_?(\d+|(?<=_)[a-z])$", r"\1", name) for name in self.answers]
        self.numbers_seen: set[str] = set()

    def probability_of_first(self, value: Any) -> float:
        word = _word(value)
        if self.probability_of:
            share = probability(value, self.column)
            return share if self.probability_of == "first" else 1 - share
        if word in self.given:
            return self.given[word]
        if word in TIES:
            return 0.5
        if self.given:
            raise BrokenRow(f"`{self.column}` is {excerpt(value)}, which --data.verdicts does not name")
        if compared := COMPARISON.fullmatch(word):
            if compared["sign"] in "=~":
                return 0.5
            word = compared["left" if ">" in compared["sign"] else "right"]
        for side, name, suffix in zip(SIDES, self.answers, self.suffixes, strict=False):
            if word in (side, name, f"model_{suffix}") or (word == suffix and not word.isdigit()):
                return SIDES[side]
            if word == suffix:
                self.numbers_seen.add(word)
                return SIDES[side]
        if word in PLACES or (word in LETTERS and all(map(str.isdigit, self.suffixes))):
            return (PLACES | LETTERS)[word]
        if (numbered := ANSWER_BY_NAME.fullmatch(word)) and numbered[1] in self.suffixes:
            return 1.0 - self.suffixes.index(numbered[1])
        if re.fullmatch(r"[-_]?[\d.,]+|true|false|yes|no", word):
            raise self._ambiguous(value)
        raise BrokenRow(f"`{self.column}` is {excerpt(value)}, which names neither answer; see --data.verdicts")

    def check_settled(self) -> None:
        """A 1 can also mean "yes, the first wins", or count from 0. The column's name or a 2 rules that out."""
        column = plain_name(self.column)
        counts_from_zero = self.suffixes == ["0", "1"]
        if counts_from_zero and (NAMES_AN_ANSWER.match(column) or column in ("winner", "choice", "better")):
            return
        if self.numbers_seen and not (self.suffixes == ["1", "2"] and "2" in self.numbers_seen):
            raise self._ambiguous(max(self.numbers_seen))

    def _ambiguous(self, value: Any) -> UserError:
        return UserError(
            f"{self.source}: `{self.column}` holds {value}, which could mean `{self.answers[0]}` or "
            f"`{self.answers[1]}`. Settle it with {FLAG}."
        )


def probability(value: Any, name: str) -> float:
    share = float(as_truth(value, name)) if str(value).lower() in ("true", "false") else as_number(value, name)
    if not 0 <= share <= 1:
        raise BrokenRow(f"`{name}` should lie between 0 and 1, not {excerpt(value)}")
    return share
