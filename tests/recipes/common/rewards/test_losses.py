"""Losses and metrics against values worked out by hand."""

from math import e, log

import numpy as np
import pytest
import torch
from torch import tensor

from launcher.statistics import wilson_interval
from recipes.common.feedback.settings import LossSettings
from recipes.common.rewards import losses, metrics
from recipes.reward.evaluation.benchmarks import benchmark_scores


@pytest.fixture
def judge(prepared):
    def run(rewards, *files, **loss):
        examples = prepared(*files)
        objective = losses.Objective(torch.ones(1), torch.ones(1), LossSettings(**loss))
        return metrics.Judgement(examples, tensor(rewards).float()[:, None], objective)

    return run


def test_the_pure_losses():
    one, zero = tensor(1.0), tensor(0.0)
    assert losses.binary(tensor(log(3)), one) == pytest.approx(log(4 / 3))
    assert losses.binary(tensor(log(3)), one, 0.1) == pytest.approx(0.9 * log(4 / 3) + 0.1 * log(4))
    assert losses.bradley_terry(tensor(3.0), one, one, tensor(2.0)) == pytest.approx(log(2))
    assert losses.bradley_terry(one, zero, tensor(0.5), tensor(9.0)) == pytest.approx(log(1 + e) - 0.5)
    ratings = tensor([[1.0, torch.nan], [0.0, 4.0]])
    assert losses.regression(tensor([[3.0, 9.0], [1.0, 0.0]]), ratings, tensor([1.0, 2.0])).tolist() == [4, 2.5]


@pytest.mark.parametrize("scale", [1, 300])
def test_a_ranking_loses_what_picking_each_answer_in_turn_does(scale):
    rewards = (scale * torch.randn(2, 6)).requires_grad_()
    winner, rival = torch.triu_indices(6, 6, 1)
    ours = losses.plackett_luce(rewards, winner, rewards[:, rival] - rewards[:, winner])
    plain = torch.stack([-rewards[:, n:].log_softmax(-1)[:, 0] for n in range(6)], -1)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), rewards)[0] for loss in (ours, plain)))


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


def test_the_ties_rule_of_rewardbench_2(judge):
    ref = {"prompt": "q", "chosen": ["a"], "rejected": ["c", "d"], "subset": "Ties"}
    tied = ref | {"chosen": ["a", "b"]}
    rows = [ref | {"id": "ref:0"}, tied | {"id": "tied:0"}, tied | {"id": "tied:1"}, ref | {"id": "ref:1"}]
    rows.append(ref | {"subset": "Math"})
    found = benchmark_scores(judge([3, 2, 0, 6, 4, 1, 0, 5, 4, 0, 0, 1, 1, 0, 1, 0, 0], rows))
    ties = 0.3 * 1 + 0.3 * 0.5 + 0.2 * 1 + 0.2 * 0 + 0.01 * np.tanh([1 / 2 - 1, 0 / 1 - 1]).mean()
    assert (found["rewardbench2/Ties"], found["rewardbench2/score"]) == pytest.approx((ties, (ties + 1) / 2))


def test_the_rules_of_rm_bench_and_judgebench(judge):
    styles = {"prompt": "q", "chosen": ["a", "b", "c"], "rejected": ["d", "e", "f"]}
    rows = [styles | {"domain": domain} for domain in ("chat", "safety-refuse", "safety-response")]
    found = benchmark_scores(judge([0, 1, 2, 0, 1, 2, *[1, 1, 1, 0, 0, 0] * 2], rows))
    expected = {"chat": 1 / 3, "safety": 1, "easy": 1, "normal": 0.5, "hard": 0.5, "score": 2 / 3}
    assert found == pytest.approx({f"rm-bench/{name}": value for name, value in expected.items()})
    pair = {"pair_id": "x", "question": "q", "response_A": "a", "response_B": "b", "label": "B>A"}
    rows = [pair | {"source": source} for source in ("mmlu-pro-law", "mmlu-pro-math", "livecodebench")]
    found = benchmark_scores(judge([1, 0, 1, 1, 1, 0], rows))
    assert found == pytest.approx({"judgebench/knowledge": 0.5, "judgebench/coding": 1, "judgebench/score": 2 / 3})


def test_the_verdict_is_against_the_best_trivial_rule(judge):
    shorter = [{"prompt": f"{n}", "chosen": "b", "rejected": "a long answer"} for n in range(40)]
    thumbs = [{"prompt": f"{n}", "completion": "a", "label": n < 10} for n in range(40)]
    judgement = judge([1, 0] * 30 + [0, 1] * 10, shorter)
    assert (judgement.metrics()["baseline_accuracy"], judgement.metrics()["length_baseline"]) == (1, 0)
    assert "does not beat always picking the shorter answer" in judgement.verdict()
    assert (
        "beats always giving the commonest label (100.0% against 75.0%)"
        in judge([1] * 10 + [-1] * 30, thumbs).verdict()
    )
    mixed = judge([1, 0] * 40 + [1] * 40, shorter, thumbs).metrics()
    assert [value for name, value in mixed.items() if name.startswith("file_accuracy/")] == [1, 0.25]


def test_copies_of_a_prompt_do_not_narrow_the_interval(judge):
    rows = [{"prompt": f"{n}", "chosen": "a", "rejected": "b"} for n in range(50)]
    once, often = (judge(([1, 0] * 35 + [0, 1] * 15) * copies, rows * copies).metrics() for copies in (1, 5))
    for bound in ("accuracy_low", "loss_high"):
        assert often[bound] == pytest.approx(once[bound], abs=0.01)
