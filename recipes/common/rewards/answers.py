"""Feedback as a language model learns from it: which tokens of a text are the answer, and how likely those are."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recipes.common.data.arrays import offsets
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.model.backbone import Backbone, Batch, DividedBatch
from recipes.common.model.likelihood import token_losses
from recipes.common.packing.tree_layout import to_device
from recipes.common.packing.trees import common_length
from recipes.common.rewards.readout import answer_header, answer_start
from recipes.common.text.encoder import PROBE
from recipes.common.text.messages import Chat, message


@dataclass(frozen=True)
class AnswerBatch:
    batch: Batch | DividedBatch
    targets_T: Tensor
    owners_T: Tensor
    tokens_R: Tensor  # of each text's answer

    def log_likelihoods(self, backbone: Backbone) -> Tensor:
        losses_T = token_losses(backbone, self.batch, self.targets_T)
        return -torch.zeros_like(self.tokens_R).index_add(0, self.owners_T, losses_T)


class Answers:
    def __init__(self, rows: RowEncoder) -> None:
        self.rows, self.header = rows, answer_header(rows)
        self.closers = [rows.encoder.end_id, rows.encoder.end_of_turn_id or rows.encoder.end_id]

    @cached_property
    def _given(self) -> np.ndarray:
        """What a prompt holds after the header, such as a newline. The model does not write it."""
        encoder = self.rows.encoder
        (ids,) = encoder.tokenize(
            [encoder.render(Chat([message("user", PROBE)]), for_answer=True).rpartition(PROBE)[2]]
        )
        return ids[answer_start(np.r_[0, ids, 0], self.header) - 1 :] if self.header else ids[:0]

    def _start_before(self, ids: np.ndarray, place: int) -> int | None:
        """Of the answer that this token is in, if the text has turns."""
        start = answer_start(ids[: place + 1], self.header)
        if not self.header or tuple(ids[max(start - len(self.header), 0) : start]) != self.header:
            return None
        return min(start + common_length(ids[start:], self._given), len(ids) - 1)

    def starts(self, examples: Examples) -> np.ndarray:
        """For each text, where the answer begins in which its row's texts part; for a single text, its last answer."""
        texts, found = examples.texts(), []
        for first, stop in zip(offsets(counts := examples.column("text_count")), offsets(counts)[1:], strict=False):
            row = texts[first:stop]
            parting = min(common_length(row[0], ids[:-1]) for ids in row)
            found += [self._start_before(ids, parting) or max(parting * (len(row) > 1), 1) for ids in row]
        return np.array(found, np.int64)

    def positions(self, ids: np.ndarray, start: int) -> np.ndarray:
        """From the start on, but without the turns of users and tools that stand between answers."""
        kept, stop = np.arange(len(ids)) >= min(start, len(ids) - 1), len(ids) - 1
        while (later := self._start_before(ids, stop)) and later > start:
            stop = answer_start(ids[: stop + 1], self.header) - len(self.header)
            earlier = max(self._start_before(ids, stop) or start, start)
            ends = np.flatnonzero(np.isin(ids[earlier:later], self.closers))
            kept[earlier + ends[0] + 1 if len(ends) else later : later] = False
        return np.flatnonzero(kept)

    def collate(
        self, backbone: Backbone, texts: Sequence[np.ndarray], starts: Sequence[int] | np.ndarray
    ) -> AnswerBatch:
        wanted = [self.positions(ids, int(start)) for ids, start in zip(texts, starts, strict=True)]
        counts = np.array([len(positions) for positions in wanted])
        targets = np.concatenate([ids[positions] for ids, positions in zip(texts, wanted, strict=True)]).astype(
            np.int64
        )
        batch = backbone.collate([ids[: max(len(ids) - 1, 1)] for ids in texts], [np.maximum(p - 1, 0) for p in wanted])
        arrays = targets, np.repeat(np.arange(len(texts)), counts), counts.astype(np.float32)
        return AnswerBatch(batch, *(to_device(array, backbone.device) for array in arrays))


def mean_ratings(examples: Examples) -> np.ndarray:
    """The mean and the spread of each attribute."""
    width, rated = len(examples.attributes), examples[examples.column("kind") == Kind.RATING].labels()
    table = np.ma.masked_invalid([np.r_[row, [np.nan] * (width - len(row))] for row in rated] or np.zeros((1, width)))
    return np.array([table.mean(0).filled(0), table.std(0).filled(1)])


def as_preferences(examples: Examples, ratings: np.ndarray) -> Examples:
    """A rating becomes a thumbs-up if it is above the mean, and steps do if all of them are right."""
    whole = replace(examples, members=np.arange(len(kinds := examples.arrays["kind"])))
    if not np.isin(kinds, (Kind.RATING, Kind.STEPS)).any():
        return examples
    labels = whole.labels()
    for row in np.flatnonzero(np.isin(kinds, (Kind.RATING, Kind.STEPS))):
        given, (means, spreads) = labels[row], ratings[:, : len(labels[row])]
        liked = given.all() if kinds[row] == Kind.STEPS else np.nansum((given - means) / np.maximum(spreads, 1e-9)) > 0
        labels[row] = np.array([liked], np.float32)
    arrays, last_reads = copy.copy(examples.arrays), examples.starts["read_count"][1:] - 1
    arrays.columns = arrays.columns | {name: arrays[name][last_reads] for name in ("reads", "answer_length")}
    arrays.columns |= {"read_count": np.ones(len(last_reads), np.int32), "kind": np.minimum(kinds, Kind.THUMBS)}
    arrays.columns |= {"labels": np.concatenate(labels), "label_count": np.array([len(row) for row in labels])}
    starts = examples.starts | {name: offsets(arrays[name]) for name in ("read_count", "label_count")}
    return replace(examples, arrays=arrays, starts=starts)
