"""Rows with the same prompt share a pass, wherever they stand in the file."""

import random

import numpy as np
import pytest
import torch
from helpers import REWARD, WORDS, assert_same_weights, here, sentence, train, write_rows

from launcher.errors import UserError
from launcher.training.passes import Worker
from recipes.common.backbone import Backbone


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass through a backbone."""
    tokens, forward = [], Backbone.forward

    def counting(self, batch, *arguments):
        tokens.append(batch.inputs["input_ids"].numel())
        return forward(self, batch, *arguments)

    monkeypatch.setattr(Backbone, "forward", counting)
    return tokens


def test_scattered_rows_of_one_prompt_compute_it_once(llama, tmp_path, computed, two_ranks):
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=40)) for _ in range(30)]
    rows = [{"prompt": prompt, "completion": sentence(rng, 3), "label": n < 2} for n in range(5) for prompt in prompts]
    data = write_rows(tmp_path / "thumbs.jsonl", rows)

    def run(name, *flags, **options):
        flags = ["--model.name", llama, "--data.train", data, "--cache_dir", tmp_path / f"{name}-cache", *flags]
        computed.clear()
        return train(REWARD, tmp_path / name, *flags, "--train.epochs", 1, "--model.layer", 2, **options)

    run("padded", "--data.padding", "longest", "--train.micro_batch_tokens", 1)
    one_by_one = sum(computed)
    run("packed")
    assert sum(computed) < 0.35 * one_by_one
    computed.clear()
    here(REWARD, "evaluate", tmp_path / "packed", data)
    assert sum(computed) < 0.35 * one_by_one
    run("two", ranks=two_ranks)
    assert_same_weights(tmp_path / "padded", tmp_path / "packed", 1e-3)
    assert_same_weights(tmp_path / "padded", tmp_path / "two", 1e-3)


def map_one_group(cost, memory):
    def compute(indices):
        if cost * len(indices) > memory:
            raise torch.OutOfMemoryError
        return torch.from_numpy(indices)

    everything = np.arange(20)
    parts = Worker("cpu").map(
        compute, everything, np.full(20, cost), grouping=lambda _: ([everything], np.array([900]))
    )
    return torch.cat([result for _, result in parts]).tolist()


@pytest.mark.parametrize("cost", [100, 5000])
def test_a_group_is_split_when_memory_runs_short(cost):
    assert map_one_group(cost, memory=cost) == list(range(20))
    with pytest.raises(UserError, match="one example"):
        map_one_group(cost, memory=cost - 1)
