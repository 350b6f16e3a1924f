"""Whatever a user's own task does, its ranks train one model."""

import pytest
from helpers import read_rows, train
from safetensors.torch import load_file

RECIPE = """
import numpy as np, torch
from safetensors.torch import save_file
from launcher.recipe import Recipe
from launcher.settings.base import RunSettings
from launcher.training.loop import train
from launcher.training.run import Run
from launcher.training.task import Task

class Careless(Task):
    def __init__(self, world):
        self.x, self.costs = torch.randn(20, 3), np.ones(20, int)
        torch.manual_seed(world.rank)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 1))
        self.model.register_buffer("shift", torch.randn(3))
        self.metrics = ("one", "two", "loss")[:: -1 if world.rank else 1]

    def collate(self, indices):
        return self.x[indices]

    def loss(self, x):
        self.model.zero_grad(set_to_none=len(x) % 2 == 0)
        count = torch.tensor(float(len(x)))
        loss = (self.model(x + self.model.shift) - 1).square().sum()
        return {"two": (2 * count, count), "loss": (loss, count), "one": (count, count)}

def run(settings, world):
    with Run(settings, world) as run:
        task = Careless(world)
        run.finish(train(task, run))
        save_file(task.model.state_dict(), settings.output_dir / f"{world.rank}.safetensors")

RECIPE = Recipe("careless", RunSettings, run)
"""


def test_unequal_starts_metric_orders_and_zero_grad_change_nothing(tmp_path, two_ranks):
    (recipe := tmp_path / "careless.py").write_text(RECIPE)
    flags = ["--train.max_steps", 20, "--train.learning_rate", 0.05, "--train.batch_size", 20]
    train(str(recipe), tmp_path / "one", *flags)
    train(str(recipe), tmp_path / "two", *flags, "--train.micro_batch_tokens", 3, ranks=two_ranks)
    rows = read_rows(tmp_path / "two/metrics.jsonl")
    assert {(row["train/one"], row["train/two"]) for row in rows} == {(1, 2)}
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] / 2
    for rank in (0, 1):
        for name, value in load_file(tmp_path / f"two/{rank}.safetensors").items():
            assert value == pytest.approx(load_file(tmp_path / "one/0.safetensors")[name], abs=1e-4)
