"""What a finished linear run's cached features say about quality. Loads no backbone.

peers: its accuracy beside scikit-learn and TRL's defaults. audit: how many flipped labels are found.
select: accuracy from labels that `select` picks, against random ones.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
lazy from datasets import Dataset
lazy from sklearn.linear_model import LogisticRegressionCV
lazy from sklearn.model_selection import GroupKFold
lazy from transformers import LlamaConfig, LlamaForSequenceClassification
lazy from trl import RewardConfig, RewardTrainer

from launcher import console
from launcher.launch.plan import Plan
from launcher.run_folder import SETTINGS, read_summary
from launcher.runtime.world import join
from launcher.settings.parse import read_yaml
from launcher.statistics import wilson_interval
from recipes.common.feedback.load import load_data
from recipes.common.feedback.split import prompt_groups, shuffled_places
from recipes.common.model.saved import SavedModel
from recipes.common.rewards.features import Features
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.readout import Readout
from recipes.common.rewards.store import FeatureStore
from recipes.reward.linear.picking import pick
from recipes.reward.linear.selection import HeadChoice
from recipes.reward.linear.suspicion import suspicions_of
from recipes.reward.network import RewardRecord, saved_rows
from recipes.reward.settings import RewardSettings

OBJECTIVE = Objective(torch.ones(1), torch.ones(1))
FLIPPED_SHARE, LABEL_COUNTS = 0.05, (100, 200, 300, 400, 600, 800)


class InMemory:
    def __init__(self, values: np.ndarray) -> None:
        self.values = torch.from_numpy(values)

    def __getitem__(self, reads: np.ndarray) -> torch.Tensor:
        return self.values[reads]

    def places(self, reads: np.ndarray) -> np.ndarray:
        return reads


class Trial:
    def __init__(self, run: Path, cache_dir: Path | None) -> None:
        settings = RewardSettings(**read_yaml(run / SETTINGS), **({"cache_dir": cache_dir} if cache_dir else {}))
        saved = SavedModel.of(run, RewardRecord)
        self.spec, self.world = saved.spec(saved.base(settings.cache_dir)), join(Plan(), settings)
        self.rows, self.store = saved_rows(saved, self.spec), FeatureStore(self.spec, None, settings.cache_dir)
        self.data, self.metrics = load_data(settings, self.rows), (read_summary(run) or {})["metrics"]
        self.layer = self.metrics["fit/layer"]
        self.readout = Readout((self.layer,))
        console.silent = True

    def features(self, layer: int) -> list[np.ndarray]:
        """Of the training rows, and of the validation rows if there are any."""
        channels, parts = Readout((layer,)).channels, (self.data.train, self.data.validation)
        return [Features.of_file(self.store, channels, part)[part.read_rows].float().numpy() for part in parts if part]

    def choice(self, train: np.ndarray, members: np.ndarray, seed: int = 0) -> HeadChoice:
        return HeadChoice(lambda _: InMemory(train), self.data.train[members], OBJECTIVE, self.world, seed)


def accuracy(validation: np.ndarray, weight: np.ndarray) -> float:
    return float(((validation[::2] - validation[1::2]) @ weight > 0).mean())


def show(name: str, accuracy: float, count: int) -> None:
    low, high = wilson_interval(accuracy, count)
    print(f"{name}: {accuracy:.1%} ({low:.1%} to {high:.1%})")


def scikit_learn(train: np.ndarray, groups: np.ndarray) -> np.ndarray:
    differences = train[::2] - train[1::2]
    spread = np.sqrt((differences**2).mean(0))
    x, y = np.concatenate([differences, -differences]) / spread, np.repeat([1, 0], len(differences))
    folds = list(GroupKFold(5).split(x, y, np.tile(groups, 2)))
    options = {"fit_intercept": False, "scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False}
    return (
        LogisticRegressionCV(Cs=np.logspace(-5, -1, 9), cv=folds, max_iter=500, **options).fit(x, y).coef_[0] / spread
    )


def trl_defaults(train: np.ndarray, tokenizer: object) -> np.ndarray:
    """RewardTrainer on a frozen backbone, which is here a table of that backbone's outputs: one token per text."""
    config = LlamaConfig(
        vocab_size=len(train) + 10, hidden_size=train.shape[1], num_hidden_layers=0, num_attention_heads=1, num_labels=1
    )
    model = LlamaForSequenceClassification(config)
    model.model.norm = torch.nn.Identity()
    model.model.embed_tokens.weight.data[10:] = torch.from_numpy(train)
    model.model.requires_grad_(False)
    rows = Dataset.from_list([{"chosen_ids": [10 + n], "rejected_ids": [11 + n]} for n in range(0, len(train), 2)])
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = RewardConfig(folder, use_cpu=True, bf16=False, activation_checkpointing=False, **quiet)
        RewardTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    return model.score.weight.detach()[0].numpy()


def peers(trial: Trial, _: int) -> None:
    count, (train, validation) = len(trial.data.validation), trial.features(trial.layer)
    show(f"this run, layer {trial.layer}", trial.metrics["validation/accuracy"], count)
    show("the longer answer", trial.metrics["validation/length_baseline"], count)
    show("scikit-learn, same layer", accuracy(validation, scikit_learn(train, prompt_groups(trial.data.train))), count)
    train, validation = trial.features(trial.spec.base.layers)
    weight = trl_defaults(train, trial.rows.encoder.tokenizer)
    show("TRL's defaults, frozen backbone", accuracy(validation, weight), count)


def audit(trial: Trial, seeds: int) -> None:
    train, everything = trial.features(trial.layer)[0], np.arange(len(trial.data.train))
    (outputs,) = trial.choice(train, everything).choose(trial.readout).held_out.values()
    right = everything[Judgement(trial.data.train, outputs, OBJECTIVE).right == 1]
    for name, members in (("all rows", everything), ("rows that the model gets right", right)):
        count, found = round(FLIPPED_SHARE * len(members)), []
        for seed in range(seeds):
            flipped, changed = np.random.default_rng(seed).choice(members, count, replace=False), train.copy()
            changed[2 * flipped], changed[2 * flipped + 1] = train[2 * flipped + 1], train[2 * flipped]
            order = members[np.argsort(-suspicions_of(trial.choice(changed, members, seed), trial.readout))]
            found.append([np.isin(flipped, order[: count * times]).mean() for times in (1, 2)])
        top, wider = np.mean(found, axis=0)
        print(f"{name} ({len(members):,}, {count} flipped): {top:.0%} in the top 5%, {wider:.0%} in the top 10%")


def select(trial: Trial, seeds: int) -> None:
    """Each seed holds out another 30% of the prompts to measure on, and starts from the same random labels."""
    train = trial.features(trial.layer)[0]
    differences, prompts = torch.from_numpy(train[::2] - train[1::2]), prompt_groups(trial.data.train)
    results = np.zeros((2, seeds, len(LABEL_COUNTS)))
    for picked, seed in np.ndindex(2, seeds):
        held = shuffled_places(trial.data.train, 100 + seed) < 0.3
        order, validation = np.random.default_rng(seed).permutation(np.flatnonzero(~held)), train[held.repeat(2)]
        for stage, count in enumerate(LABEL_COUNTS):
            head = trial.choice(train, order[:count], seed).choose(trial.readout)
            assert head.weight_AH is not None and head.doubts_KH is not None
            results[picked, seed, stage] = accuracy(validation, head.weight_AH[0].numpy())
            if picked and count < LABEL_COUNTS[-1]:
                pool, wanted = order[count:].copy(), LABEL_COUNTS[stage + 1] - count
                gaps, doubts = differences[pool] @ head.weight_AH[0], differences[pool] @ head.doubts_KH.T
                picks = pick(gaps, doubts, prompts[pool], wanted)
                order[count:] = np.concatenate([pool[picks], np.delete(pool, picks)])
    for count, (random, chosen) in zip(LABEL_COUNTS, results.transpose(2, 0, 1), strict=True):
        error = (chosen - random).std(ddof=1) / seeds**0.5
        print(f"{count} labels: random {random.mean():.1%}, select {chosen.mean():.1%} (standard error {error:.1%})")


if __name__ == "__main__":
    measures = {"peers": peers, "audit": audit, "select": select}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a linear run on pairs, with cached features; for peers, validated")
    parser.add_argument("measure", nargs="?", choices=measures, default="peers")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cache_dir", type=Path)
    arguments = parser.parse_args()
    measures[arguments.measure](Trial(arguments.run, arguments.cache_dir), arguments.seeds)
