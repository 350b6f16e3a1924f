"""Frozen features: computed once over all ranks, for the texts that the cache lacks, and read without the backbone."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from launcher import console
from launcher.errors import Stop
from launcher.runtime.batching import micro_batches
from launcher.runtime.passes import PassRunner
from launcher.runtime.signals import deferred_signals, interrupted
from launcher.runtime.world import World
from recipes.common.data.arrays import offsets, ranges
from recipes.common.feedback.examples import Examples
from recipes.common.model.base_model import BaseModel
from recipes.common.packing.trees import related_groups, tree_size
from recipes.common.rewards.readout import Channel, Readout
from recipes.common.rewards.store import FeatureStore, Located

CANDIDATE_DEPTHS = (0.5, 0.6, 0.7, 0.85, 1.0)
PASSES_PER_ROUND = 16
CHUNK_VALUES = 2**25  # features that are worked on at a time: 128 MiB in fp32
# From a readout, texts and their read positions to [reads, channels, width].
type Extractor = Callable[[Readout, Sequence[np.ndarray], Sequence[np.ndarray]], Tensor]


def candidate_layers(base: BaseModel) -> list[int]:
    depths = CANDIDATE_DEPTHS if base.can_be_cut else (1.0,)
    return sorted({max(1, round(depth * base.layers)) for depth in depths})


def with_shallower(readout: Readout, base: BaseModel) -> Readout:
    """Shallower candidates cost no more computing, and may serve a later run."""
    layers = {*readout.layers, *(layer for layer in candidate_layers(base) if layer < max(readout.layers))}
    return replace(readout, layers=tuple(sorted(layers)))


def read_keys(text_hashes: np.ndarray, read_counts: np.ndarray) -> np.ndarray:
    return np.repeat(text_hashes, read_counts) + ranges(np.zeros_like(read_counts), read_counts).astype(np.uint64)


@dataclass(frozen=True)
class Texts:
    ids: list[np.ndarray]
    reads: list[np.ndarray]
    hashes: np.ndarray
    rows: np.ndarray  # the texts of a row follow each other, and share a pass

    @classmethod
    def of(cls, *parts: Examples) -> Self:
        return cls(
            [ids for part in parts for ids in part.texts()],
            [reads for part in parts for reads in part.reads()],
            np.concatenate([part.arrays["token_hash"][part.text_rows] for part in parts]),
            np.repeat(np.arange(sum(map(len, parts))), np.concatenate([part.column("text_count") for part in parts])),
        )

    @cached_property
    def read_counts(self) -> np.ndarray:
        return np.fromiter(map(len, self.reads), np.int64, len(self.reads))

    @cached_property
    def keys(self) -> np.ndarray:
        return read_keys(self.hashes, self.read_counts)


@dataclass(frozen=True)
class Extraction:
    texts_computed: int
    texts_cached: int
    tokens: int = 0
    seconds: float = 0.0

    def counts(self) -> dict[str, int]:
        return {"texts_computed": self.texts_computed, "texts_cached": self.texts_cached}


def fill(
    store: FeatureStore, texts: Texts, readout: Readout, load: Callable[[], tuple[Extractor, PassRunner]], world: World
) -> Extraction:
    """Compute what the store lacks. `load` is called only then."""
    writes, distinct = world.local_rank == 0, np.unique(texts.hashes, return_index=True)[1]
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(store.claimed(texts.keys))
        world.barrier()
        # Machines may each have their own cache, so what any of them lacks is computed.
        lacking = [store.locate(channel, texts.keys, verify=True).files < 0 for channel in readout.channels * writes]
        lacking_R = np.any(world.gather([np.any(lacking, axis=0)] * writes), axis=0)
        missing = np.sort(distinct[np.logical_or.reduceat(lacking_R, offsets(texts.read_counts)[:-1])[distinct]])
        done = Extraction(len(missing), len(distinct) - len(missing))
        if not len(missing):
            console.say(f"Features of {len(distinct):,} texts come from the cache.")
            return done
        if done.texts_cached:
            console.say(f"Continuing the features: {done.texts_cached:,} texts are cached, and {len(missing):,} new.")
        extract, passes = load()
        started = time.monotonic()
        readout = readout if store.trained else with_shallower(readout, store.spec.base)
        tokens = _extract(store, texts, missing, readout, extract, passes, world)
        world.barrier()  # every machine has written its copy
    return replace(done, tokens=tokens, seconds=time.monotonic() - started)


def _extract(
    store: FeatureStore,
    texts: Texts,
    missing: np.ndarray,
    readout: Readout,
    extract: Extractor,
    passes: PassRunner,
    world: World,
) -> int:
    rows = np.split(missing, np.flatnonzero(np.diff(texts.rows[missing])) + 1)
    rows.sort(key=lambda row: texts.ids[row[0]][:512].tobytes())  # so that a prompt's rows meet in one round
    costs = np.array([tree_size([texts.ids[text] for text in row]) for row in rows])

    def texts_of(indices: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[index] for index in indices])

    def compute(indices: np.ndarray) -> Tensor:
        chosen = texts_of(indices)
        return extract(readout, [texts.ids[text] for text in chosen], [texts.reads[text] for text in chosen])

    def related(usual: int, most: int) -> tuple[list[np.ndarray], np.ndarray]:
        groups, together = related_groups([texts.ids[rows[n][0]] for n in indices], costs[indices], usual, most)
        return [indices[group] for group in groups], together

    round_tokens = min(world.gather([passes.budget])) * PASSES_PER_ROUND * world.size
    with deferred_signals() as request, console.Bar("Features", int(costs.sum())) as bar:
        for indices in micro_batches(np.arange(len(rows)), costs, round_tokens):
            parts = passes.map(compute, indices, costs, bar, related if store.spec.packed else None)
            done = texts_of(np.concatenate([batch for batch, _ in parts]))
            features_RCH = torch.cat([features for _, features in parts])
            if not features_RCH.isfinite().all():
                raise Stop(f"The model's activations overflow in {store.spec.precision}. Use --precision bf16 or fp32.")
            keys = read_keys(texts.hashes[done], texts.read_counts[done])
            for position, channel in enumerate(readout.channels) if world.local_rank == 0 else ():
                store.write(channel, keys, features_RCH[:, position])
            if number := max(world.gather([request.number])):
                raise interrupted(number, "The features so far are cached. Run again (training: with --resume).")
        bar.advance(0, force=True)
    return int(costs.sum())


@dataclass(frozen=True)
class Features:
    """Some reads' cached features, with the channels side by side. They stay on disk until they are indexed."""

    located: list[Located]

    @classmethod
    def of(cls, store: FeatureStore, channels: Sequence[Channel], keys: np.ndarray) -> Self:
        return cls([store.locate(channel, keys) for channel in channels])

    @classmethod
    def of_file(cls, store: FeatureStore, channels: Sequence[Channel], examples: Examples) -> Self:
        """To be indexed by the `read_rows` of these examples, or of others from their arrays."""
        return cls.of(store, channels, read_keys(examples.arrays["token_hash"], examples.arrays["read_count"]))

    def __getitem__(self, reads: np.ndarray) -> Tensor:
        return torch.cat([channel.read(reads) for channel in self.located], dim=1)

    def places(self, reads: np.ndarray) -> np.ndarray:
        """In this order, reading takes few files at a time."""
        return self.located[0].files[reads]

    def chunks(self, reads: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """Positions in `reads`."""
        order, size = np.argsort(self.places(reads), kind="stable"), max(CHUNK_VALUES // width, 1)
        return (order[start : start + size] for start in range(0, len(reads), size))

    @torch.no_grad()
    def times(self, reads: np.ndarray, weight_AH: Tensor) -> Tensor:
        """[reads, attributes], on the CPU."""
        outputs_RA = torch.empty(len(reads), len(weight_AH))
        with torch.autocast(weight_AH.device.type, enabled=False):
            for part in self.chunks(reads, weight_AH.shape[1]):
                outputs_RA[part] = (self[reads[part]].to(weight_AH.device).float() @ weight_AH.T).cpu()
        return outputs_RA
