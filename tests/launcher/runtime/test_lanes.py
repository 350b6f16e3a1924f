"""Two passes at once give what one at a time gives, and give it every time."""

import time

import numpy as np
import pytest
import torch
from helpers import CAUSAL, REWARD, assert_same_weights, here, losses, read_rows, train
from hypothesis import given
from hypothesis import strategies as st

from launcher.runtime import lanes
from recipes.common.model import backbone

STEPS = ["--train.epochs", 2, "--train.batch_size", 13]


@pytest.fixture
def two_cores():
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 40))
def test_lanes_hold_every_example_once_and_are_nearly_equal(costs, budget):
    costs = np.array(costs, np.int64)
    alone, first, second = lanes.divide(np.arange(len(costs)), costs, budget)
    assert sorted([*alone, *first, *second]) == list(range(len(costs)))
    lighter, heavier = sorted(lanes.effort(costs[lane]).sum() for lane in (first, second))
    assert heavier <= lighter * lanes.MOST_IMBALANCE
    assert (costs[np.r_[first, second]] <= 2 * budget).all()


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (REWARD, []),
        (REWARD, [*STEPS, "--model.head", "lora", "--train.gradient_checkpointing"]),
        (CAUSAL, [*STEPS, "--data.columns", "completion=chosen", "--data.validation", 0.2]),
    ],
)
def test_two_lanes_equal_one_and_repeat_exactly(program, flags, llama, pairs, tmp_path, two_cores, monkeypatch):
    def run(name):
        shared = ["--model.name", llama, "--data.train", pairs, "--cache_dir", tmp_path / f"{name}-cache"]
        train(program, tmp_path / name, *shared, *flags)
        if program == CAUSAL:
            return losses(tmp_path / name)
        here(REWARD, "score", tmp_path / name, pairs, "--output", tmp_path / "scores.jsonl")
        return losses(tmp_path / name) + [row["chosen_score"] for row in read_rows(tmp_path / "scores.jsonl")]

    calls, side_by_side = [], lanes.side_by_side
    monkeypatch.setattr(lanes, "side_by_side", lambda *arguments: calls.append(1) or side_by_side(*arguments))
    one = run("one")
    assert not calls
    monkeypatch.setattr(backbone, "LEAST_LANE_WIDTH", 0)
    slack = 1 if flags else 10  # a fit stops when its loss is flat, which pins its weights less tightly
    assert run("two") == run("again") == pytest.approx(one, abs=1e-3 * slack)
    assert calls
    assert_same_weights(tmp_path / "two", tmp_path / "again", 0)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 2e-3 * slack)


def test_both_lanes_keep_the_callers_autocast_and_no_grad(two_cores):
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        products = lanes.side_by_side(lambda _: weight @ weight, [0], [1])
    assert [(product.dtype, product.requires_grad) for product in products] == [(torch.bfloat16, False)] * 2


@pytest.mark.parametrize("guilty", [0, 1])
def test_an_error_in_either_lane_ends_both(guilty, two_cores):
    done = []

    def work(lane):
        if lane == guilty:
            raise ValueError("broken")
        time.sleep(0.01)
        done.append(lane)

    with pytest.raises(ValueError, match="broken"):
        lanes.side_by_side(work, [0] * 3000, [1] * 3000)
    assert len(done) < 3000
