"""Losses and metrics against values worked out by hand."""

from math import e, log

import numpy as np
import pytest
import torch
from helpers import write_rows
from tiny_models import build_tokenizer
from torch import tensor

from launcher.statistics import wilson_interval
from recipes.common.data.sources import find_sources
from recipes.common.text.encoder import Encoder
from recipes.reward import losses
from recipes.reward.data.encoding import RowEncoder
from recipes.reward.data.prepare import prepare
from recipes.reward.evaluation import metrics
from recipes.reward.evaluation.benchmarks import benchmark_scores
from recipes.reward.settings import FeedbackSettings, LossSettings


@pytest.fixture
def judge(tmp_path):
    def run(rewards, *files, **loss):
        names = [str(write_rows(tmp_path / f"{n}.jsonl", rows)) for n, rows in enumerate(files)]
        examples = prepare(
            find_sources(names), FeedbackSettings(), RowEncoder(Encoder(build_tokenizer()), 99, 500), tmp_path
        )
        objective = losses.Objective(torch.ones(1), torch.ones(1), LossSettings(**loss))
        return metrics.Judgement(examples, tensor(rewards).float()[:, None], objective)

    return run


def test_the_pure_losses():
    one, zero = tensor(1.0), tensor(0.0)
    assert losses.binary(tensor(log(3)), one) == pytest.approx(log(4 / 3))
    assert losses.binary(tensor(log(3)), one, 0.1) == pytest.approx(0.9 * log(4 / 3) + 0.1 * log(4))
    assert losses.bradley_terry(tensor(3.0), one, one, tensor(2.0)) == pytest.approx(log(2))
    assert losses.bradley_terry(one, zero, tensor(0.5), tensor(9.0)) == pytest.approx(log(1 + e) - 0.5)
    assert losses.plackett_luce(tensor(log(3)), tensor([log(2), 0, 50]), tensor([True, True, False])) == pytest.approx(
        log(2)
    )
    ratings = tensor([[1.0, torch.nan], [0.0, 4.0]])
    assert losses.regression(tensor([[3.0, 9.0], [1.0, 0.0]]), ratings, tensor([1.0, 2.0])).tolist() == [4, 2.5]


def test_mixed_feedback_weighs_each_example_once(judge):
    files = (
        [{"prompt": "q", "chosen": "a", "rejected": "b"}],
        [{"prompt": "q", "answers": ["a", "b", "c"], "ranks": [1, 2, 3]}],
        [{"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}],
        [{"text": "a", "score": 2}],
    )
    rewards = [1, 1, log(3), log(2), 0, 0, log(3), 5]

    def per_example(**loss):
        judgement = judge(rewards, *files, **loss)
        return judgement.objective.losses(judgement.outputs_RA, judgement.targets).tolist()

    assert per_example() == pytest.approx([log(2), (log(2) + log(1.5)) / 2, (log(2) + log(4)) / 2, 9])
    assert per_example(ranking="pairs")[1] == pytest.approx((log(5 / 3) + log(4 / 3) + log(1.5)) / 3)
    assert per_example(centering=0.5, margin=1)[0] == pytest.approx(log(1 + e) + 0.5 * 4)


def test_accuracy_counts_a_tie_half_and_stands_beside_the_length_baseline(judge):
    long, short = (
        {"prompt": "q", "chosen": "a long answer", "rejected": "b"},
        {"prompt": "q", "chosen": "b", "rejected": "a long answer"},
    )
    rows = [long | {"subset": "x"}, long | {"subset": "x"}, long | {"subset": "y"}, short | {"subset": "y"}]
    judgement = judge([log(3), 0, log(3), 0, 0, 0, 0, log(3)], rows)
    found = judgement.metrics()
    expected = {
        "accuracy": 0.625,
        "accuracy/x": 1,
        "accuracy/y": 0.25,
        "length_baseline": 0.75,
        "accuracy_when_shorter": 0,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["calibration_error"] == pytest.approx(0.75 * (0.75 - 2 / 3))
    assert "does not beat" in judgement.verdict()


def test_interval_auc_and_spearman():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert metrics.auc(np.array([1, 2, 2, 3]), np.array([False, False, True, True])) == 0.875
    assert metrics.spearman(np.array([1, 2, 30, 40]), np.array([1, 3, 2, 4])) == pytest.approx(0.8)


def test_rewardbench_rules(judge):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    first = benchmark_scores(
        judge([1, 0, 0, 0, 1, 0], [pair | {"subset": s} for s in ("math-prm", "hep-go", "mt-bench-easy")])
    )
    assert first == pytest.approx({"rewardbench/Reasoning": 6 / 7, "rewardbench/Chat": 1, "rewardbench/score": 13 / 14})
    four = {"prompt": "q", "chosen": ["a"], "rejected": ["b", "c", "d"]}
    second = benchmark_scores(
        judge([2, 2, 0, 0, 1, 0, 0, 2, 1, 0, 0, 0], [four | {"subset": s} for s in ("Math", "Math", "Ties")])
    )
    assert second == {"rewardbench2/Math": 0.25, "rewardbench2/mean_without_ties": 0.25}
