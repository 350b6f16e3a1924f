"""What the server's clients send to be scored: strings, token ids or messages."""

import functools
import itertools
from typing import Any

import numpy as np

from recipes.common.data.rows import BrokenRow, as_text
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.records import Text
from recipes.common.text.messages import chat_of, required_messages


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)  # True is no token id


def strings(value: Any, name: str) -> list[Text]:
    values = [value] if isinstance(value, str) else value
    if not _is_list_of(values, str):
        raise BrokenRow(f"`{name}` should be a string or a list of strings")
    return [as_text(item, name) for item in values]


def vllm_texts(body: dict[str, Any]) -> list[Text]:
    messages, given = body.get("messages"), body.get("input")
    if messages is not None:
        if given is not None:
            raise BrokenRow("send `input` or `messages`, not both")
        if not messages or not _is_list_of(messages, dict):  # a string is never searched for turns
            raise BrokenRow("`messages` should be a list of objects with `role` and `content`")
        return [chat_of({"tools": body.get("tools")}, required_messages(messages, "messages"))]
    if isinstance(given, str) or _is_list_of(given, str):
        return strings(given, "input")
    lists: Any = given if _is_list_of(given, list) else [given]
    if not all(ids and _is_list_of(ids, int) and 0 <= min(ids) <= max(ids) < 2**31 for ids in lists):
        raise BrokenRow("`input` should be a string, a list of token ids, or a list of either; or send `messages`")
    return [np.array(ids, np.int32) for ids in lists]


class Rollouts:
    """Token ids that are a rendered conversation become its text, and so get the reward of its messages."""

    def __init__(self, rows: RowEncoder) -> None:
        self.encoder, self.form = rows.encoder, rows.form
        self.known = self.encoder.backend.get_vocab_size()  # decoding would drop any other id
        self.special = np.array([*self.encoder.special, self.encoder.end_id])
        # SentencePiece may put a space after each special token, which decoding keeps and encoding would add again.
        end = self.encoder.decode([self.encoder.end_id])
        self.space = " " if self.encoder.decode(self.encoder.tokenize([f"{end}a"])[0]) == f"{end} a" else ""

    def resolved(self, text: Text) -> Text:
        if not isinstance(text, np.ndarray) or text.max() >= self.known:
            return text
        starts = np.flatnonzero(np.isin(text, self.special))
        decoded = functools.cache(self._special_and_text)  # padding repeats one piece thousands of times
        pieces = (decoded(text[a:b].tobytes()) for a, b in itertools.pairwise(np.append(starts, len(text))))
        whole = self.encoder.defuse(self.encoder.decode(text[: starts[0]] if len(starts) else text)) + "".join(pieces)
        return whole if self.form.matches(whole) else text

    def _special_and_text(self, piece: bytes) -> str:
        """A special token that a policy only spelled, with ordinary tokens, stays ordinary text."""
        ids = np.frombuffer(piece, np.int32)
        special = self.encoder.decode(ids[:1])
        rest = self.encoder.decode(ids).removeprefix(special).removeprefix(self.space)
        return special + str(self.encoder.defuse(rest))
