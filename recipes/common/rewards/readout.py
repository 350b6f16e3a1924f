"""Which hidden states a head reads: those at the reward's token, and optionally their mean over the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.storage import digest
from recipes.common.data.arrays import offsets
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.model.backbone import Backbone
from recipes.common.packing.tree_layout import to_device

type Header = tuple[int, ...]


def answer_header(rows: RowEncoder) -> Header:
    """The tokens in front of an answer, less those that might merge with the question's last ones."""
    ids = rows.encoder.tokenize([rows.form.answer_header])[0].tolist()
    special = [place for place, id_ in enumerate(ids) if id_ in rows.encoder.special]
    return tuple(ids[special[-1] if special else int(len(ids) > 2) :])


def answer_start(ids: np.ndarray, header: Header) -> int:
    """Where the last answer begins. A text without turns is all answer, but for its first token."""
    for place in np.flatnonzero(ids[: -len(header)] == header[0])[::-1].tolist() if header else ():
        if tuple(ids[place : place + len(header)].tolist()) == header:
            return int(place) + len(header)
    return min(1, len(ids) - 1)


def answer_lengths(ids: np.ndarray, reads: np.ndarray, header: Header) -> np.ndarray:
    """For each read, the tokens of the answer that ends there. For steps, those of its step."""
    return reads - np.concatenate([[min(answer_start(ids, header), reads[0]) - 1], reads[:-1]])


class Channel(NamedTuple):
    """One vector per read."""

    layer: int
    mean_after: Header | None = None

    @property
    def name(self) -> str:
        return f"{'layer' if self.mean_after is None else f'mean{digest(self.mean_after)[:8]}'}-{self.layer}"


@dataclass(frozen=True)
class Readout:
    layers: tuple[int, ...]
    mean_after: Header | None = None  # None reads the reward's token alone

    @property
    def channels(self) -> list[Channel]:
        kinds = [None] if self.mean_after is None else [None, self.mean_after]
        return [Channel(layer, kind) for layer in self.layers for kind in kinds]

    def features(self, backbone: Backbone, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        """[reads, channels, width]"""
        if self.mean_after is None:
            return backbone(backbone.collate(texts, reads), self.layers)
        spans = [answer_lengths(ids, own, self.mean_after) for ids, own in zip(texts, reads, strict=True)]
        answers = [np.arange(own[-1] + 1 - span.sum(), own[-1] + 1) for own, span in zip(reads, spans, strict=True)]
        states_PLH = backbone(backbone.collate(texts, answers), self.layers)
        lengths = np.concatenate(spans)
        arrays = offsets(lengths)[1:] - 1, np.repeat(np.arange(len(lengths)), lengths), lengths.astype(np.float32)
        ends_R, owners_P, lengths_R = (to_device(array, states_PLH.device) for array in arrays)
        channels = []
        for states_PH in states_PLH.unbind(1):
            last_RH = states_PH[ends_R]
            sums_RH = torch.zeros_like(last_RH, dtype=torch.float32).index_add_(0, owners_P, states_PH.float())
            channels += [last_RH, (sums_RH / lengths_R[:, None]).to(last_RH.dtype)]
        return torch.stack(channels, 1)
