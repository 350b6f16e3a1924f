"""Answers' log-likelihoods under a model that no longer changes. They are cached by text, as frozen features are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from recipes.common.feedback.overlap.hashes import token_hash
from recipes.common.model.backbone import Backbone
from recipes.common.model.loading import BackboneSpec
from recipes.common.rewards.answers import Answers
from recipes.common.rewards.features import Extraction, Extractor, Features, Texts, fill
from recipes.common.rewards.readout import Readout
from recipes.common.rewards.store import FeatureStore


@dataclass(frozen=True)
class AnsweredTexts:
    ids: list[np.ndarray]
    starts: np.ndarray  # of the answers
    rows: np.ndarray  # texts of one row share a pass


def cached_likelihoods(
    texts: AnsweredTexts,
    answers: Answers,
    spec: BackboneSpec,
    trained: str | None,
    load: Callable[[], tuple[Backbone, PassRunner]],
    cache_dir: Path,
    world: World,
) -> tuple[np.ndarray, Extraction]:
    """`trained` fingerprints what a run has put on the base model. `load` is called only for what the cache lacks."""
    store = FeatureStore(spec, f"likelihoods {trained} {answers.header} {answers.closers}", cache_dir)
    store.description, readout = f"log-likelihoods under {spec.base.name}", Readout((spec.base.layers,))
    reads = list(texts.starts[:, None])
    hashes = np.array([token_hash(ids, start) for ids, start in zip(texts.ids, reads, strict=True)], np.uint64)

    def extractor() -> tuple[Extractor, PassRunner]:
        backbone, passes = load()

        def extract(_: Readout, ids: Sequence[np.ndarray], starts: Sequence[np.ndarray]) -> Tensor:
            return answers.collate(backbone, ids, np.concatenate(starts)).log_likelihoods(backbone)[:, None, None]

        return extract, passes

    done = fill(store, Texts(texts.ids, reads, hashes, texts.rows), readout, extractor, world)
    return Features.of(store, readout.channels, hashes)[np.arange(len(hashes))][:, 0].numpy(), done
