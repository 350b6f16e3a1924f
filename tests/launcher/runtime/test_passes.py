"""Rows with the same prompt share a pass, wherever they stand in the file."""

import random

import numpy as np
import pytest
import torch
from helpers import REWARD, WORDS, assert_same_weights, here, sentence, train, write_rows

from launcher.errors import UserError
from launcher.runtime.passes import PassRunner
from recipes.common.model.backbone import Backbone
from recipes.reward import RewardModel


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
    here(REWARD, "evaluate", tmp_path / "packed", data, "--cache_dir", tmp_path / "empty")
    assert 0 < sum(computed) < 0.35 * one_by_one
    run("small", "--train.micro_batch_tokens", 200)
    assert max(computed) <= 200 and sum(computed) < 0.6 * one_by_one
    run("two", ranks=two_ranks)
    assert_same_weights(tmp_path / "padded", tmp_path / "packed", 1e-3)
    assert_same_weights(tmp_path / "padded", tmp_path / "two", 1e-3)


def map_one_group(worker, cost, memory):
    def compute(indices):
        if cost * len(indices) > memory:
            raise torch.OutOfMemoryError
        return torch.from_numpy(indices)

    everything = np.arange(20)
    parts = worker.map(compute, everything, np.full(20, cost), grouping=lambda *_: ([everything], np.array([900])))
    return torch.cat([result for _, result in parts]).tolist()


@pytest.mark.parametrize("cost", [100, 5000])
def test_a_group_is_split_when_memory_runs_short(cost):
    worker = PassRunner(torch.device("cpu"))
    with pytest.raises(UserError, match="one example"):
        map_one_group(worker, cost, memory=cost - 1)
    assert vars(worker) == vars(PassRunner(torch.device("cpu")))
    assert map_one_group(worker, cost, memory=cost) == list(range(20))


def test_the_python_api_computes_a_prompt_once(llama, pairs, tmp_path, computed):
    train(REWARD, tmp_path / "run", "--model.name", llama, "--data.train", pairs)
    model, rng = RewardModel.load(tmp_path / "run"), random.Random(0)
    prompt, *answers = (" ".join(rng.choices(WORDS, k=30)) for _ in range(9))
    computed.clear()
    model.score(prompt, answers)
    assert len(computed) == 1
