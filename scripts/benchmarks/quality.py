"""A finished default run's validation accuracy, beside scikit-learn and TRL's default settings on the same features."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupKFold
from transformers import LlamaConfig, LlamaForSequenceClassification
from trl import RewardConfig, RewardTrainer

from launcher.launch.plan import Plan
from launcher.run_folder import read_summary
from launcher.runtime.world import join
from launcher.settings.parse import parse
from recipes.common.model.saved import SavedModel
from recipes.reward.data.encoding import RowEncoder
from recipes.reward.data.load import load_data
from recipes.reward.evaluation.metrics import wilson_interval
from recipes.reward.linear.features import FeatureCache
from recipes.reward.network import RewardRecord
from recipes.reward.settings import RewardSettings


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
        arguments = RewardConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, **quiet)
        RewardTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    return model.score.weight.detach()[0].numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a linear run on pairs, with a validation file and its features cached")
    run = parser.parse_args().run
    settings, saved = (
        parse(RewardSettings, ["--settings", str(run / "settings.yaml")], ""),
        SavedModel.of(run, RewardRecord),
    )
    spec, encoder = saved.spec(saved.base(settings.cache_dir)), saved.encoder()
    data = load_data(settings, RowEncoder(encoder, saved.details.max_length, spec.base.config.vocab_size))
    world, count, metrics = join(Plan(), settings), len(data.validation), (read_summary(run) or {})["metrics"]

    def features(layer: int) -> list[np.ndarray]:
        caches = (FeatureCache(examples, spec, settings.cache_dir, world) for examples in data.files.values())
        return [cache.read(layer).float().numpy() for cache in caches]

    def accuracy(validation: np.ndarray, weight: np.ndarray) -> float:
        return float(((validation[::2] - validation[1::2]) @ weight > 0).mean())

    show(f"this run, layer {spec.layers}", metrics["validation/accuracy"], count)
    show("the longer answer", metrics["validation/length_baseline"], count)
    train, validation = features(metrics["fit/layer"])
    show("scikit-learn, same layer", accuracy(validation, scikit_learn(train, data.train.column("opening"))), count)
    train, validation = features(spec.base.layers)
    show("TRL's defaults, frozen backbone", accuracy(validation, trl_defaults(train, encoder.tokenizer)), count)
