"""The features that a training run starts from."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.runtime.cuda import release_memory
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from recipes.common.feedback.examples import Examples
from recipes.common.model.backbone import training_backbone
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import SavedModel, trained_fingerprint
from recipes.common.rewards.features import Extraction, Extractor, Texts, fill
from recipes.common.rewards.readout import Readout
from recipes.common.rewards.store import FeatureStore
from recipes.reward.network import RewardRecord
from recipes.reward.settings import RewardSettings


def frozen_features(
    parts: Sequence[Examples],
    spec: BackboneSpec,
    readout: Readout,
    earlier: SavedModel[RewardRecord] | None,
    settings: RewardSettings,
    world: World,
) -> tuple[FeatureStore, Extraction]:
    """Of the base model, with whatever an earlier run trained in it. It is loaded only if the cache lacks something."""
    has_adapter = earlier and earlier.record.backbone.tuning == "lora"
    spec = replace(spec, tuning="lora" if has_adapter else "frozen", layers=max(readout.layers))
    store = FeatureStore(spec, trained_fingerprint(earlier, spec) if earlier else None, settings.cache_dir)

    def load() -> tuple[Extractor, PassRunner]:
        backbone, passes = training_backbone(spec, settings, world, earlier.weights() if earlier else None)
        return lambda readout, texts, reads: readout.features(backbone, texts, reads), passes

    done = fill(store, Texts.of(*parts), readout, load, world)
    if done.texts_computed:
        release_memory()
    return store, done
