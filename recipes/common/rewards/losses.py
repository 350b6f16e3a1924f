"""One pure function per loss, and the sum that gives every example a weight of one.

Shapes: R reads, P pairs of reads, A attributes, E examples. Leading dimensions hold several heads at once, as in
cross-validation.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.errors import UserError
from recipes.common.data.arrays import offsets
from recipes.common.data.rows import plain_name
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.feedback.settings import LossSettings
from recipes.common.packing.tree_layout import to_device

CPU = torch.device("cpu")


def binary(logit: Tensor, probability: Tensor, smoothing: float = 0.0) -> Tensor:
    target = probability + smoothing * (1 - 2 * probability)
    return F.softplus(logit) - target * logit


def bradley_terry(first: Tensor, second: Tensor, probability: Tensor, margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """A tie has no winner, so no margin."""
    return binary(first - second - margin * (probability > 0.5), probability, smoothing)


def plackett_luce(rewards_R: Tensor, winner_P: Tensor, gaps_P: Tensor) -> Tensor:
    """Per read, the loss of picking it from among itself and its rivals, each of which is ahead of it by a gap."""
    top_R = torch.zeros_like(rewards_R).scatter_reduce(-1, winner_P.expand_as(gaps_P), gaps_P.detach(), "amax")
    return top_R + (-top_R).expm1().index_add(-1, winner_P, (gaps_P - top_R[..., winner_P]).exp()).log1p()


def regression(outputs_RA: Tensor, ratings_RA: Tensor, spreads_A: Tensor) -> Tensor:
    """Squared error in units of each attribute's spread, averaged over the ratings that are there."""
    present = ~ratings_RA.isnan()
    return (((outputs_RA - ratings_RA.nan_to_num()) / spreads_A).square() * present).sum(-1) / present.sum(-1)


class Comparisons(NamedTuple):
    example: Tensor
    weight: Tensor
    first: Tensor
    second: Tensor
    probability: Tensor
    margin: Tensor
    ranked: Tensor  # taken from a ranking


class Stages(NamedTuple):
    example: Tensor
    weight: Tensor
    winner: Tensor


class Marks(NamedTuple):
    example: Tensor
    weight: Tensor
    read: Tensor
    value: Tensor


def _columns(rows: list[tuple[Any, ...]], types: str, device: torch.device) -> list[Tensor]:
    columns = zip(*rows, strict=True) if rows else [()] * len(types)
    return [to_device(np.array(column, type_), device) for column, type_ in zip(columns, types, strict=True)]


@dataclass(frozen=True)
class Targets:
    """Some examples' labels, as indices into their reads."""

    count: int
    weights: Tensor  # per example, for training
    read_example: Tensor
    relative: Tensor  # per example: only differences between its rewards matter
    comparisons: Comparisons
    stages: Stages
    thumbs: Marks
    ratings: Marks

    @classmethod
    def of(cls, examples: Examples, device: torch.device = CPU) -> Self:
        comparisons: list[tuple[Any, ...]] = []
        stages, thumbs, ratings = [], [], []
        kinds, counts, width = examples.column("kind"), examples.read_counts, len(examples.attributes)
        starts = offsets(counts).tolist()
        for example, (kind, array) in enumerate(zip(kinds.tolist(), examples.labels(), strict=True)):
            start, labels = starts[example], array.tolist()
            if kind == Kind.PAIR:
                comparisons.append((example, 1, start, start + 1, *labels, False))
            elif kind == Kind.RANKING:
                reads = list(enumerate(labels, start))
                below = {read: worse for read, mark in reads if (worse := [r for r, m in reads if m < mark])}
                pairs = sum(map(len, below.values()))
                stages += [(example, 1 / len(below), read) for read in below]
                comparisons += [(example, 1 / pairs, a, b, 1, 0, True) for a, worse in below.items() for b in worse]
            elif kind == Kind.RATING:
                ratings.append((example, 1, start, labels + [np.nan] * (width - len(labels))))
            else:
                thumbs += [(example, 1 / len(labels), read, label) for read, label in enumerate(labels, start)]
        return cls(
            len(examples),
            to_device(examples.weights.astype(np.float32), device),
            to_device(np.repeat(np.arange(len(examples)), counts), device),
            to_device(examples.relative, device),
            Comparisons(*_columns(comparisons, "lfllff?", device)),
            Stages(*_columns(stages, "lfl", device)),
            Marks(*_columns(thumbs, "lflf", device)),
            Marks(*_columns(ratings, "lflf", device)),
        )

    def example_means(self, values_R: Tensor) -> Tensor:
        totals = values_R.new_zeros(*values_R.shape[:-1], self.count).index_add(-1, self.read_example, values_R)
        ones = values_R.new_ones(len(self.read_example))
        return totals / values_R.new_zeros(self.count).index_add(0, self.read_example, ones)


@dataclass(frozen=True)
class Objective:
    weights_A: Tensor  # how the outputs add up to one reward
    spreads_A: Tensor
    settings: LossSettings = LossSettings()

    @classmethod
    def for_data(cls, train: Examples, settings: LossSettings, device: torch.device) -> Self:
        attributes, given = train.attributes, {plain_name(name): value for name, value in settings.weights.items()}
        if unknown := set(given) - set(attributes):
            raise UserError(f"--loss.weights names `{min(unknown)}`; the attributes are: {', '.join(attributes)}.")
        weights = [given.get(name, 0.0) if given else 1 / len(attributes) for name in attributes] or [1.0]
        spreads = [1.0] * len(weights)
        rated = Targets.of(train[train.column("kind") == Kind.RATING]).ratings.value
        for index, column in enumerate(rated.T if len(rated) else []):
            values = column[~column.isnan()]
            if not len(values):
                raise UserError(f"No training row rates `{attributes[index]}`. Leave it out with --data.attributes.")
            spreads[index] = float(values.std(correction=0)) or 1.0
        return cls(torch.tensor(weights, device=device), torch.tensor(spreads, device=device), settings)

    def plain(self) -> Self:
        """Without margins, smoothing or centering, so that any two runs' validation losses compare."""
        return replace(self, settings=LossSettings())

    def rewards(self, outputs_RA: Tensor) -> Tensor:
        return (outputs_RA * self.weights_A.to(outputs_RA)).sum(-1)

    def losses(self, outputs_RA: Tensor, targets: Targets, *, margins: bool = True) -> Tensor:
        """[..., E]"""
        rewards, settings = self.rewards(outputs_RA), self.settings
        pairs, stages, thumbs, ratings = targets.comparisons, targets.stages, targets.thumbs, targets.ratings
        terms: list[tuple[Tensor, Tensor]] = []
        if len(pairs.example):
            first, second, margin = rewards[..., pairs.first], rewards[..., pairs.second], pairs.margin * margins
            loss = bradley_terry(first, second, pairs.probability, margin + settings.margin, settings.label_smoothing)
            terms.append((pairs.example, loss * pairs.weight * (~pairs.ranked | (settings.ranking == "pairs"))))
        if len(stages.example) and settings.ranking == "plackett_luce":
            gaps = (rewards[..., pairs.second] - rewards[..., pairs.first]).masked_fill(~pairs.ranked, -torch.inf)
            loss = plackett_luce(rewards, pairs.first, gaps)[..., stages.winner]
            terms.append((stages.example, loss * stages.weight))
        if len(thumbs.example):
            loss = binary(rewards[..., thumbs.read], thumbs.value, settings.label_smoothing)
            terms.append((thumbs.example, loss * thumbs.weight))
        if len(ratings.example):
            spreads = self.spreads_A.to(outputs_RA)
            terms.append((ratings.example, regression(outputs_RA[..., ratings.read, :], ratings.value, spreads)))
        total = rewards.new_zeros(*rewards.shape[:-1], targets.count)
        if settings.centering:
            total = settings.centering * (2 * targets.example_means(rewards)).square() * targets.relative
        for examples, values in terms:
            total = total.index_add(-1, examples, values)
        return total


def credits(rewards_R: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Per example: the share that the model gets right, a tie counting half, and 1 if there is a right answer."""
    pairs, thumbs = targets.comparisons, targets.thumbs
    agreement = torch.cat(
        [rewards_R[pairs.first] - rewards_R[pairs.second], rewards_R[thumbs.read] * (2 * thumbs.value - 1)]
    )
    weights = torch.cat([pairs.weight * (pairs.probability > 0.5), thumbs.weight])
    examples, zeros = torch.cat([pairs.example, thumbs.example]), weights.new_zeros(targets.count)
    right = zeros.index_add(0, examples, weights * (agreement.sign() + 1) / 2)
    return right, zeros.index_add(0, examples, weights).round()
