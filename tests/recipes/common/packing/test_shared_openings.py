"""A training step computes an opening that its rows share once, and gives what the plain model gives."""

import random

import numpy as np
import pytest
from helpers import CAUSAL, REWARD, Ranks, assert_same_weights, losses, sentence, train, write_rows
from hypothesis import given
from hypothesis import strategies as st

from launcher.runtime.batching import related_batches
from recipes.common.model import backbone
from recipes.common.packing.trees import pack, related_groups, tree_size

LORA = [REWARD, "--model.head", "lora", "--model.head_init", "zero"]
FLAGS = ["--train.epochs", 1, "--train.batch_size", 8, "--data.validation", "none"]


@pytest.fixture(scope="module")
def behind_two_system_prompts(tmp_path_factory):
    rng = random.Random(0)
    openings = [" ".join(rng.choices(["time", "water", "music"], k=25)) for _ in range(2)]
    rows = (
        {"system": openings[n % 2], "prompt": f"{n}?", "chosen": f"{sentence(rng, 3)} yes", "rejected": "no"}
        for n in range(16)
    )
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(1, 20)), max_size=20), st.integers(1, 99))
def test_passes_hold_every_example_once_and_keep_to_the_budget(shapes, budget):
    texts = [np.r_[np.full(shared, kind), np.full(own, 9 + n)] for n, (kind, shared, own) in enumerate(shapes)]
    costs = np.array([len(text) for text in texts], np.int64)
    passes = related_batches(
        np.arange(len(texts)), costs, budget, lambda _, *limits: related_groups(texts, costs, *limits)
    )
    assert sorted(index for batch in passes for index in batch) == list(range(len(texts)))
    assert all(len(batch) == 1 or tree_size([texts[n] for n in batch]) <= budget for batch in passes)


@pytest.mark.parametrize("words", [LORA, ["recipes.dpo"], [CAUSAL, "--data.columns", "completion=chosen"]])
def test_a_step_computes_each_opening_once(words, behind_two_system_prompts, llama, tmp_path, monkeypatch):
    program, *flags = *words, *FLAGS, "--model.name", llama, "--data.train", behind_two_system_prompts
    trees, collate = [], backbone.Backbone._collate

    def noting(self, texts, reads, part):
        if backbone.torch.is_grad_enabled():
            trees.append((len(pack(texts).tokens), min(map(len, texts))))
        return collate(self, texts, reads, part)

    train(program, tmp_path / "plain", *flags, "--model.plain")
    monkeypatch.setattr(backbone.Backbone, "_collate", noting)
    train(program, tmp_path / "one", *flags, "--train.micro_batch_tokens", 10_000)
    least, shortest = sum(size for size, _ in trees), min(length for _, length in trees)
    trees.clear()
    # Apart, no more than three rows would fit a pass.
    train(program, tmp_path / "small", *flags, "--train.micro_batch_tokens", int(3.9 * shortest))
    assert sum(size for size, _ in trees) < 1.15 * least
    assert losses(tmp_path / "small") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)
    assert_same_weights(tmp_path / "small", tmp_path / "plain", 2e-3)


def test_sharded_ranks_agree_on_the_number_of_passes(behind_two_system_prompts, llama, tmp_path):
    program, *flags = *LORA, *FLAGS, "--model.name", llama, "--data.train", behind_two_system_prompts
    train(program, tmp_path / "one", *flags)
    with Ranks(processes=2, shard=True) as ranks:
        train(program, tmp_path / "two", *flags, "--train.micro_batch_tokens", 200, ranks=ranks)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
