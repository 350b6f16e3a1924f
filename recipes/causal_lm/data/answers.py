"""Finding the answers among a conversation's tokens, in time that is linear in its length."""

import bisect
import itertools
from functools import cached_property

import numpy as np

from launcher.errors import UserError
from recipes.causal_lm.data.documents import Conversation
from recipes.common.packing.trees import common_length
from recipes.common.text.encoder import PROBE, Encoder
from recipes.common.text.messages import Chat, message


class AnswerFinder:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    @cached_property
    def closing_ids(self) -> list[int]:
        """A template may close the last answer with another token than earlier ones."""
        last, earlier = self.encoder.end_of_turn_id, self.encoder.closing_id([message("user", "B")])
        if last is None:
            raise UserError("The chat template closes answers with no end token. Pass --model.chat_template plain.")
        return [last] if earlier is None else [last, earlier]

    def mark(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids, which of them are targets (each answer, and the token that closes it), and the answers' bytes."""
        chat = conversation.chat
        turns = [
            number
            for number, turn in enumerate(chat.messages)
            if number >= conversation.first_trained and turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        text = self.encoder.render(chat)
        (ids,) = self.encoder.tokenize([text])
        stops = np.r_[np.flatnonzero(np.isin(ids, self.closing_ids)) + 1, len(ids) + 1]
        is_target = np.zeros(len(ids), bool)
        for start in self._starts(chat, turns, text, ids):
            is_target[max(start, 1) : stops[np.searchsorted(stops, start, "right")]] = True
        return ids, is_target, sum(len(chat.messages[turn]["content"].encode()) for turn in turns)

    def _starts(self, chat: Chat, turns: list[int], text: str, ids: np.ndarray) -> list[int]:
        encoder, marked = self.encoder, list(chat.messages)
        for turn in turns:
            marked[turn] = marked[turn] | {"content": PROBE + marked[turn]["content"]}
        pieces = encoder.render(Chat(marked, chat.tools)).split(PROBE)
        # Special tokens tie the text to its ids, so only the stretch since the last one is tokenised again.
        in_text = [match.start() for match in encoder.forgery.finditer(text)]
        in_ids = np.flatnonzero(np.isin(ids, [*encoder.special, encoder.end_id])).tolist()
        if "".join(pieces) != text or len(pieces) != len(turns) + 1 or len(in_text) != len(in_ids):
            return [encoder.content_start(chat, turn, text, ids) for turn in turns]  # the template rewrites answers
        in_text, in_ids = [0, *in_text], [0, *in_ids]
        places = list(itertools.accumulate(map(len, pieces[:-1])))
        anchors = [max(bisect.bisect_left(in_text, place) - 1, 0) for place in places]
        stretches = encoder.tokenize([text[in_text[a] : place] for a, place in zip(anchors, places, strict=True)])
        return [in_ids[a] + common_length(part, ids[in_ids[a] :]) for a, part in zip(anchors, stretches, strict=True)]
