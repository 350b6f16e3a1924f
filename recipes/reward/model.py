"""A trained reward model, ready to score."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.errors import UserError
from launcher.launch import gpus
from launcher.launch.plan import Plan
from launcher.runtime.cuda import check_kernels
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from launcher.settings.base import Precision, default_cache_dir
from recipes.common.data.rows import BrokenRow
from recipes.common.feedback import texts as row_texts
from recipes.common.feedback.encoding import Encoded, RowEncoder
from recipes.common.feedback.records import Text
from recipes.common.model.saved import SavedModel, chosen_precision, model_folder
from recipes.common.packing.trees import related_groups
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.readout import Header, answer_header, answer_lengths
from recipes.common.text.messages import Message
from recipes.reward import api
from recipes.reward.classifier import Network, load_classifier
from recipes.reward.evaluation.length import LengthTrend
from recipes.reward.network import DOUBTS, HEAD, HeadOnBackbone, RewardRecord, is_stock_model, saved_rows
from recipes.reward.settings import ScoringSettings

Prompt = str | list[Message]


@dataclass
class RewardModel:
    network: Network
    rows: RowEncoder
    objective: Objective
    device: torch.device
    saved: SavedModel[RewardRecord] | None = None  # a stock classifier has none
    correction: LengthTrend | None = None  # taken out of every output
    world: World | None = None
    budget: int | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # the settings with which a command loads the same model

    @classmethod
    def fit(cls, rows: Any, /, **settings: Any) -> RewardModel:
        """Train on a path, a list of dicts, a Dataset or a DataFrame. Settings have the shape of a settings YAML."""
        return cls.load(*api.train(rows, settings), cache_dir=settings.get("cache_dir"), lazily=True)

    def evaluate(self, rows: Any, /, **settings: Any) -> dict[str, Any]:
        """What `evaluate --output` writes, for labelled rows in any form that `fit` takes."""
        return api.evaluate(self.origin, self.device, rows, settings)

    @classmethod
    def load(
        cls,
        run: str | Path,
        device: str | torch.device | None = None,
        *,
        precision: Precision | None = None,
        max_length: int | None = None,
        correct_length: bool = False,
        base: str | None = None,
        cache_dir: Path | None = None,
        plan: Plan | None = None,
        lazily: bool = False,
    ) -> RewardModel:
        """Load a run, or any one-label classifier. The default device is this rank's GPU, or else the freest."""
        device = torch.device(device or _default_device())
        cache_dir = Path(cache_dir or default_cache_dir()).expanduser()
        if device.type == "cuda":
            check_kernels(device, str(device))
        saved = None if is_stock_model(run) else SavedModel.of(run, RewardRecord)
        correction = saved.details.length_trend if saved and correct_length else None
        if correct_length and not correction:
            raise UserError(f"{run} has no length correction, which training fits. Train it again, or do without.")
        if not saved:
            network, rows = load_classifier(str(run), device, precision or "fp32", max_length, cache_dir)
            objective = Objective(torch.ones(1), torch.ones(1))
        else:
            spec, details = saved.spec(saved.base(cache_dir, base), precision), saved.details
            rows = saved_rows(saved, spec, max_length)
            readout, weight = details.readout(spec.layers or spec.base.layers, rows), saved.tensors(HEAD)["weight"]
            network = HeadOnBackbone(partial(saved.backbone, spec, device, plan), spec, weight.to(device), readout)
            objective = Objective(torch.tensor(details.attribute_weights), torch.tensor(details.attribute_spreads))
        if isinstance(network, HeadOnBackbone) and not lazily:
            network.backbone = network.load()
        origin: dict[str, Any] = {"run": os.path.abspath(run) if os.path.exists(run) else run, "base": base}
        origin |= {"cache_dir": cache_dir, "precision": network.spec.precision}
        origin |= {"max_length": max_length, "correct_length": correct_length}
        return cls(network, rows, objective, device, saved, correction, origin=origin)

    @classmethod
    def for_command(cls, settings: ScoringSettings, world: World, *, lazily: bool = False) -> RewardModel:
        """In the precision that it was trained in, unless the user chose another."""
        model = cls.load(
            settings.run,
            world.device,
            precision=chosen_precision(settings, world) if model_folder(settings.run) else world.precision,
            max_length=settings.max_length,
            correct_length=settings.correct_length,
            base=settings.base,
            cache_dir=settings.cache_dir,
            plan=world.plan,
            lazily=lazily,
        )
        return replace(model, world=world, budget=settings.micro_batch_tokens)

    @cached_property
    def passes(self) -> PassRunner:
        if self.world and isinstance(self.network, HeadOnBackbone):
            return self.network.backbone.pass_runner(self.world, self.budget, chosen=bool(self.budget))
        return PassRunner(self.device, self.world, self.budget)

    @property
    def packs(self) -> bool:
        return self.network.spec.packed

    @property
    def attributes(self) -> list[str]:
        return self.saved.details.attributes if self.saved else []

    @property
    def scores_steps(self) -> bool:
        return bool(self.saved and self.saved.details.steps)

    @property
    def statistics(self) -> tuple[float, float] | None:
        """The training rewards' mean and spread."""
        return (self.saved.details.reward_mean, self.saved.details.reward_std) if self.saved else None

    def doubts(self) -> Tensor | None:
        """[doubts, width]: see `LinearFit.doubts`. Only a head that was fitted has them."""
        if not self.saved or not (self.saved.folder / DOUBTS).is_file():
            return None
        return self.saved.tensors(DOUBTS)["doubts"].to(self.device)

    @cached_property
    def _header(self) -> Header:
        return answer_header(self.rows)

    def corrected(self, outputs_RA: Tensor, texts: Sequence[Encoded]) -> Tensor:
        """Columns beyond the attributes stay as they are."""
        if not self.correction:
            return outputs_RA
        lengths = np.concatenate([answer_lengths(text.ids, text.reads, self._header) for text in texts])
        return self.correction.removed_from(outputs_RA, lengths)

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        (encoded,) = self.rows.encode([texts], together=False) if texts else [[]]
        if isinstance(encoded, BrokenRow):
            raise encoded
        return encoded

    def outputs(self, texts: Sequence[Encoded]) -> list[Tensor]:
        """[reads, attributes] for each text. Texts with a common opening share a pass, wherever they stand."""
        ids, costs = [text.ids for text in texts], np.array([len(text.ids) for text in texts])

        def compute(chosen: np.ndarray) -> Tensor:
            return self.network([ids[index] for index in chosen], [texts[index].reads for index in chosen])

        # Unlike a training run, which has less memory to spare, scoring lets a long prompt's answers pass the budget.
        grouping = (lambda usual, _: related_groups(ids, costs, usual)) if self.packs else None
        results: dict[int, Tensor] = {}
        for chosen, outputs in self.passes.map(compute, np.arange(len(texts)), costs, grouping=grouping):
            counts = [len(texts[index].reads) for index in chosen]
            outputs = self.corrected(outputs, [texts[index] for index in chosen])
            results.update(zip(chosen.tolist(), outputs.split(counts), strict=True))
        return [results[index] for index in range(len(texts))]

    def check_standardize(self, standardize: bool) -> None:
        if standardize and not self.statistics:
            raise UserError("Standardising needs the training rewards, which only a run has. Name one, or drop it.")

    def rewards(self, outputs_RA: Tensor, standardize: bool = False) -> list[float]:
        self.check_standardize(standardize)
        mean, spread = self.statistics if standardize and self.statistics else (0.0, 1.0)
        return ((self.objective.rewards(outputs_RA) - mean) / spread).tolist()

    def score_texts(self, texts: Sequence[Text], *, standardize: bool = False) -> list[float]:
        """A rendered conversation is scored as its messages are; any other string with an end token."""
        encoded = self.encode(texts)
        if cut := sum(text.truncated for text in encoded):
            limit = f"{self.rows.max_length:,} tokens. Raise max_length in RewardModel.load to score them whole"
            warnings.warn(
                f"{cut} of {len(texts)} texts were cut to {limit}.",
                skip_file_prefixes=(os.path.dirname(__file__),),
                stacklevel=2,
            )
        return [self.rewards(outputs, standardize)[-1] for outputs in self.outputs(encoded)]

    def score(self, prompt: Prompt, answers: Sequence[Prompt], *, standardize: bool = False) -> list[float]:
        """One reward per answer, with the prompt computed once."""
        answers = [answers] if isinstance(answers, str) else answers
        return self([prompt] * len(answers), answers, standardize=standardize)

    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[Prompt], *, standardize: bool = False, **_: Any
    ) -> list[float]:
        """The signature of a reward function for TRL's GRPOTrainer."""
        texts = [row_texts.exchange(prompt, answer) for prompt, answer in zip(prompts, completions, strict=True)]
        return self.score_texts(texts, standardize=standardize)

    @cached_property
    def __name__(self) -> str:  # TRL logs a reward function under it
        return api.unused_name(self)


def _default_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if "LOCAL_RANK" in os.environ:
        return f"cuda:{os.environ['LOCAL_RANK']}"
    free = {gpu.uuid.removeprefix("GPU-"): gpu.free for gpu in gpus.inventory()}
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    return f"cuda:{max(range(len(uuids)), key=lambda index: free.get(uuids[index], 0))}"
