"""A trained model's results through the feature cache, so that a command computes only texts that are new to it."""

from dataclasses import dataclass

import numpy as np

from launcher.runtime.world import World
from recipes.common.data.sources import Source
from recipes.common.feedback.account import show_account
from recipes.common.feedback.prepare import prepare
from recipes.common.model.saved import trained_fingerprint
from recipes.common.rewards.features import Extraction, Features, Texts, fill
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.store import FeatureStore
from recipes.reward.evaluation.length import LengthTrend
from recipes.reward.model import RewardModel
from recipes.reward.settings import MeasuringSettings, ScoringSettings


def features_of(
    model: RewardModel, texts: Texts, settings: ScoringSettings, world: World
) -> tuple[Features, Extraction]:
    """To be indexed by the places of the texts' reads."""
    network = model.network
    trained = trained_fingerprint(model.saved, network.spec) if model.saved else None
    store = FeatureStore(network.spec, trained, settings.cache_dir)
    done = fill(store, texts, network.readout, lambda: (network.features, model.passes), world)
    return Features.of(store, network.readout.channels, texts.keys), done


@dataclass(frozen=True)
class Measured:
    judgement: Judgement  # of every row that could be read
    model: RewardModel
    extraction: Extraction

    @property
    def trend(self) -> LengthTrend | None:
        """The length correction, unless it is applied already."""
        return self.model.saved.details.length_trend if self.model.saved and not self.model.correction else None


def measure(settings: MeasuringSettings, sources: list[Source], world: World, title: str = "Data") -> Measured:
    model = RewardModel.for_command(settings, world, lazily=True)
    examples = prepare(sources, settings.data, model.rows, settings.cache_dir, model.attributes)
    show_account(title, examples, model.rows.max_length)
    texts = Texts.of(examples)
    features, done = features_of(model, texts, settings, world)
    outputs_RA = features.times(np.arange(len(texts.keys)), model.network.weight_AH)
    judgement = Judgement(examples, outputs_RA, model.objective)
    return Measured(model.correction.applied(judgement) if model.correction else judgement, model, done)
