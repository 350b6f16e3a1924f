"""The DPO recipe's task for the loop."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from launcher.runtime.passes import PassRunner
from launcher.training.task import Sums, Task
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.model.backbone import Backbone
from recipes.common.model.saved import LanguageRecord
from recipes.common.packing.tree_layout import to_device
from recipes.common.rewards.answers import AnswerBatch, Answers
from recipes.common.rewards.likelihoods import AnsweredTexts
from recipes.common.rewards.losses import Targets, credits
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.passes import outputs_in_order, workload
from recipes.dpo.losses import DirectObjective
from recipes.dpo.settings import DpoLossSettings

CPU = torch.device("cpu")
type Reference = Callable[[AnsweredTexts], np.ndarray]  # log-likelihoods under the model that training began as


@dataclass(frozen=True)
class DpoRecord(LanguageRecord):
    RECIPE = "dpo"
    loss: dict[str, str | float | bool]
    started_from: str | None  # the run whose weights, on the base model, were the reference
    start_fingerprint: str | None
    ratings: list[list[float]]  # each attribute's mean and spread in training

    @classmethod
    def describes(cls, content: dict[str, object]) -> bool:
        return content["recipe"] == cls.RECIPE


def answered(examples: Examples, answers: Answers) -> AnsweredTexts:
    return AnsweredTexts(examples.texts(), answers.starts(examples), examples.text_examples)


def answer_tokens(examples: Examples, answers: Answers) -> np.ndarray:
    texts = zip(examples.texts(), answers.starts(examples), strict=True)
    return np.array([len(answers.positions(ids, start)) for ids, start in texts])


def judgement(examples: Examples, answers: Answers, log_ratios_R: np.ndarray, settings: DpoLossSettings) -> Judgement:
    """As if the implicit rewards were a reward model's."""
    objective, tokens_R = DirectObjective(settings, CPU), torch.from_numpy(answer_tokens(examples, answers))
    rewards_R = objective.rewards(torch.from_numpy(log_ratios_R), tokens_R, Targets.of(examples))
    return Judgement(examples, rewards_R[:, None], objective.on_rewards)


def preferred(examples: Examples) -> np.ndarray:
    """Per text, whether it is among its row's best."""
    marks = (
        np.array([labels[0], 1 - labels[0]]) if kind == Kind.PAIR else labels
        for kind, labels in zip(examples.column("kind"), examples.labels(), strict=True)
    )
    return np.concatenate([row == row.max() if len(row) > 1 else row > 0.5 for row in marks])


class DpoTask(Task):
    metrics = ("loss", "accuracy", "preferred_reward", "other_reward")
    autocast, pretrained = False, True
    passes: PassRunner

    def __init__(
        self, train: Examples, answers: Answers, settings: DpoLossSettings, backbone: Backbone, passes: PassRunner
    ) -> None:
        self.model = self.backbone = backbone
        self.examples, self.answers, self.passes, self.validation = train, answers, passes, train[:0]
        self.objective, sizes = DirectObjective(settings, backbone.device), workload(train, backbone.spec.pad_to)
        self.costs, self.loads, self.counts = sizes.tokens, sizes.loads(backbone.fitter.footprint), train.weights
        self.related = sizes.related(backbone.fitter.footprint)
        self.references: dict[str, np.ndarray] = {}  # for each set of arrays, per text
        self.thumbs = np.flatnonzero(train.column("kind") == Kind.THUMBS)
        self.unrelated_references = np.full(len(train), np.nan)
        self.latest: Judgement | None = None
        self.divergence = self.likelihood_weight = 0.0  # of the present step

    def take_references(self, reference: Reference, trained: np.ndarray, validation: Examples, test: Examples) -> None:
        """Before any weight has changed. `trained` are the examples that the run will reach."""
        self.validation = validation
        for examples in filter(len, (self.examples[trained], validation, test)):
            known = self.references.setdefault(
                examples.arrays.key, np.full(len(examples.arrays["length"]), np.nan, np.float32)
            )
            known[examples.text_rows] = reference(answered(examples, self.answers))
        if len(thumbs := np.intersect1d(trained, self.thumbs)):
            self.unrelated_references[thumbs] = reference(self._unrelated(thumbs))

    def _unrelated(self, thumbs: np.ndarray) -> AnsweredTexts:
        """For KTO: each prompt with the answer of the thumbs row before it."""
        before = self.thumbs[self.thumbs.searchsorted(thumbs) - 1]
        own, other = (answered(self.examples[rows], self.answers) for rows in (thumbs, before))
        parts = zip(own.ids, own.starts, other.ids, other.starts, strict=True)
        limit = self.answers.rows.max_length
        texts = [np.concatenate([a[:stop], b[start:]])[:limit] for a, stop, b, start in parts]
        return AnsweredTexts(texts, own.starts, own.rows)

    def begin_step(self, indices: np.ndarray) -> None:
        """Both figures are of the whole step, so that neither ranks nor micro-batches change them."""
        if weight := self.objective.settings.likelihood:
            examples = self.examples[indices]
            counts = preferred(examples) * examples.weights[examples.text_examples]
            tokens = counts @ answer_tokens(examples, self.answers)
            self.likelihood_weight = float(weight * examples.weights.sum() / (tokens or 1))
        if len(thumbs := np.intersect1d(indices, self.thumbs)):
            texts = self._unrelated(thumbs)

            def likelihood(chosen: np.ndarray) -> Tensor:
                batch = self.answers.collate(self.backbone, [texts.ids[n] for n in chosen], texts.starts[chosen])
                return batch.log_likelihoods(self.backbone).double().sum()

            parts = self.passes.map(likelihood, np.arange(len(thumbs)), np.array([len(ids) for ids in texts.ids]))
            moved = sum(float(total) for _, total in parts) - self.unrelated_references[thumbs].sum()
            self.divergence = max(moved / len(thumbs), 0.0)

    def _inputs(self, examples: Examples) -> tuple[AnswerBatch, Tensor]:
        batch = self.answers.collate(self.backbone, examples.texts(), self.answers.starts(examples))
        return batch, to_device(self.references[examples.arrays.key][examples.text_rows], self.backbone.device)

    def collate(self, indices: np.ndarray) -> tuple[AnswerBatch, Tensor, Targets, Tensor]:
        examples, device = self.examples[indices], self.backbone.device
        return *self._inputs(examples), Targets.of(examples, device), to_device(preferred(examples), device)

    def loss(self, batch: tuple[AnswerBatch, Tensor, Targets, Tensor]) -> Sums:
        answers, references_R, targets, preferred_R = batch
        likelihoods_R, weights = answers.log_likelihoods(self.backbone), targets.weights
        rewards_R = self.objective.rewards(likelihoods_R - references_R, answers.tokens_R, targets)
        loss = (self.objective.losses(rewards_R, targets, self.divergence) * weights).sum()
        loss = loss - self.likelihood_weight * (likelihoods_R * preferred_R * weights[targets.read_example]).sum()
        right, judged = credits(rewards_R.detach(), targets)
        return {
            "loss": (loss, weights.sum()),
            "accuracy": ((right * weights).sum(), (judged * weights).sum()),
            "preferred_reward": ((rewards_R * preferred_R).sum(), preferred_R.sum()),
            "other_reward": ((rewards_R * ~preferred_R).sum(), (~preferred_R).sum()),
        }

    def judge(self, examples: Examples, title: str) -> Judgement:
        def log_ratios(part: Examples) -> Tensor:
            answers, references_R = self._inputs(part)
            return answers.log_likelihoods(self.backbone) - references_R

        found = outputs_in_order(examples, log_ratios, self.backbone.packed, self.passes, title)
        return judgement(examples, self.answers, found.numpy(), self.objective.settings)

    def evaluate(self) -> dict[str, float]:
        self.latest = self.judge(self.validation, "Validating") if len(self.validation) else None
        return self.latest.metrics("validation/") if self.latest else {}
