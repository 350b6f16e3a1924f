"""The loop: equal results on any number of ranks, sharded or not, and its handling of faults."""

import re
import socket

import numpy as np
import pytest
import torch
from helpers import (
    CAUSAL,
    REWARD,
    ROOT,
    Ranks,
    assert_same_weights,
    command,
    here,
    losses,
    read_rows,
    start,
    summary,
    train,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import Stop, UserError
from launcher.launch.plan import Plan
from launcher.runtime.batching import balance, micro_batches
from launcher.runtime.world import join
from launcher.settings.base import RunSettings, TrainSettings
from launcher.training import loop, step
from launcher.training.run import Run
from launcher.training.schedule import Schedule
from launcher.training.task import Task

STEPS = ["--train.epochs", 2, "--train.batch_size", 13, "--train.micro_batch_tokens", 150]
CASES = {
    "fit": (REWARD, []),
    "linear": (REWARD, STEPS),
    "lora": (REWARD, [*STEPS, "--model.head", "lora", "--train.gradient_checkpointing"]),
    "full": (REWARD, [*STEPS, "--model.head", "full", "--train.learning_rate", 1e-4]),
    "causal-lora": (CAUSAL, [*STEPS, "--data.columns", "completion=chosen", "--data.validation", 0.1]),
    "causal-full": (CAUSAL, [*STEPS, "--data.columns", "completion=chosen", "--model.tuning", "full"]),
}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(1, 20), st.integers(1, 9), st.integers(1, 99))
def test_an_epoch_holds_every_example_once(costs, batch_size, ranks, budget):
    costs, schedule, seen = np.array(costs), Schedule(len(costs), 0, TrainSettings(batch_size=batch_size)), []
    for number in range(schedule.steps_per_epoch):
        shares = balance(schedule.batch(number), costs, ranks)
        assert np.ptp([costs[share].sum() for share in shares]) <= costs.max()
        for batch in (batch for share in shares for batch in micro_batches(share, costs, budget)):
            assert len(batch) == 1 or costs[batch].sum() <= budget
            seen += batch.tolist()
    assert sorted(seen) == list(range(len(costs)))


def test_the_learning_rate_warms_up_and_decays():
    schedule = Schedule(1, 0, TrainSettings(max_steps=6, warmup=0.34, learning_rate=1.0))
    assert [schedule.learning_rate(number) for number in range(6)] == pytest.approx([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25])


@pytest.fixture(scope="module")
def sharded():
    with Ranks(processes=2, shard=True) as ranks:
        yield ranks


@pytest.mark.parametrize("case", CASES)
def test_one_rank_two_ranks_and_sharding_agree(case, llama, pairs, tmp_path, two_ranks, sharded):
    program, flags = CASES[case]
    flags = ["--model.name", llama, "--data.train", pairs, *flags]
    one = train(program, tmp_path / "one", *flags, "--train.micro_batch_tokens", 4000)
    for name, ranks in (("two", two_ranks), ("sharded", sharded)):
        other = train(program, tmp_path / name, *flags, "--cache_dir", tmp_path / f"{name}-cache", ranks=ranks)
        assert other["processes"] == 2
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
        assert other["metrics"].get("validation/loss") == pytest.approx(one["metrics"].get("validation/loss"), abs=1e-4)
        assert_same_weights(tmp_path / "one", tmp_path / name, 2e-3)
    here(program, "export", tmp_path / "sharded", tmp_path / "export")


def test_sharded_ranks_each_read_and_hold_half_of_the_layers(tmp_path, sharded):
    (tmp_path / "probe.py").write_text(
        """
import torch
from launcher.recipe import Recipe
from launcher.settings.base import RunSettings
from launcher.training.sharding import shard, whole

def probe(settings, world):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5, bias=False))
    model[0].weight.data[:] = torch.nan  # but for this rank's rows
    model[0].weight.data[3 * world.rank : 3 * world.rank + 3] = world.rank
    shard(model, [model[0]], world, on_every_rank=True)
    weight = model[0].weight
    (settings.output_dir / str(world.rank)).write_text(f"{len(weight.to_local())} {whole(weight).sum()}")

RECIPE = Recipe("probe", RunSettings, probe)
"""
    )
    sharded(str(tmp_path / "probe.py"), "--output_dir", tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["3 6.0", "2 6.0"]


@pytest.mark.parametrize(
    ("kind", "quantization"), [("llama", "8bit"), ("llama", "4bit"), ("qwen3_moe", "none"), ("qwen3_moe", "4bit")]
)
def test_quantised_weights_and_experts_can_be_sharded(kind, quantization, tiny, pairs, tmp_path, sharded):
    flags = [
        "--model.name",
        tiny(kind, hidden=64),
        "--data.train",
        pairs,
        "--model.head",
        "lora",
        "--train.max_steps",
        3,
    ]
    flags += ["--model.quantization", quantization, "--train.learning_rate", 0.003]
    train(REWARD, tmp_path / "one", *flags), train(REWARD, tmp_path / "sharded", *flags, ranks=sharded)
    assert losses(tmp_path / "sharded") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


def test_replicas_of_offloaded_shards_equal_one_rank(llama, pairs, tmp_path):
    flags = [
        "--model.name",
        llama,
        "--data.train",
        pairs,
        *CASES["full"][1],
        "--train.max_steps",
        3,
        "--train.save_every",
        2,
    ]
    with Ranks(processes=4, shard=True, replicas=2, offload=True) as ranks:
        train(REWARD, tmp_path / "four", *flags, ranks=ranks)
    train(REWARD, tmp_path / "one", *flags)
    norms = [[row["train/grad_norm"] for row in read_rows(tmp_path / run / "metrics.jsonl")] for run in ("one", "four")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)
    assert_same_weights(tmp_path / "one", tmp_path / "four", 2e-3)


def test_sharded_ranks_start_again_when_one_runs_out_of_memory(tmp_path):
    (tmp_path / "tight.py").write_text(
        """
import numpy as np, torch
from launcher.recipe import Recipe
from launcher.settings.base import RunSettings
from launcher.training import loop, run, sharding, task

class Tight(task.Task):
    def __init__(self, world):
        self.model, self.costs, self.world = torch.nn.Sequential(torch.nn.Linear(3, 2)), np.full(16, 200), world
        sharding.shard(self.model, [self.model[0]], world)
        self.passes_made = 0

    def collate(self, indices):
        return torch.ones(len(indices), 3)

    def loss(self, x):
        self.passes_made += 1
        if self.world.rank == 1 and len(x) > 2 and self.passes_made > 4:
            raise torch.OutOfMemoryError
        return {"loss": (self.model(x).square().sum(), len(x))}

def train(settings, world):
    with run.Run(settings, world) as live:
        live.finish(loop.train(Tight(world), live))

RECIPE = Recipe("tight", RunSettings, train)
if __name__ == "__main__":
    RECIPE.main()
"""
    )
    flags = ["--config", "fsdp.yaml", "--train.max_steps", 4, "--train.save_every", 1, "--output_dir", "run"]
    assert "Resuming after step 2" in command("tight.py", *flags, "--precision", "fp32", cwd=tmp_path)
    assert len(losses(tmp_path / "run")) == 4


def test_the_fp16_scale_goes_by_the_losss_own_count(tmp_path, monkeypatch):
    """As for a language model, whose examples are blocks and whose loss counts tokens."""
    loss = Line.loss
    monkeypatch.setattr(Line, "loss", lambda *arguments: {"loss": tuple(x * 1000 for x in loss(*arguments)["loss"])})
    by_examples = fit_line(tmp_path / "examples", "fp16")[0].passes_made
    monkeypatch.setattr(Line, "counts", np.full(20, 1000))
    assert fit_line(tmp_path / "tokens", "fp16")[0].passes_made < by_examples


@pytest.mark.parametrize("head", ["linear", "lora"])
def test_two_machines_with_separate_caches_equal_one_rank(head, llama, pairs, tmp_path):
    flags = ["--model.name", llama, "--data.train", pairs, "--precision", "fp32", *CASES[head][1]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launches = []
    for machine in (0, 1):
        place = {
            "num_machines": 2,
            "num_processes": 2,
            "machine_rank": machine,
            "main_process_ip": "127.0.0.1",
            "main_process_port": port,
        }
        if head == "linear":
            outer = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "accelerate_configs/multinode.yaml"]
            words = [*outer, *(f"--{key}={value}" for key, value in place.items()), "-m", REWARD]
        else:
            (tmp_path / f"{machine}.yaml").write_text(str(place))
            words = ["-m", REWARD, "--config", tmp_path / f"{machine}.yaml"]
        own = ["--cache_dir", tmp_path / f"cache{machine}", "--output_dir", tmp_path / f"run{machine}"]
        launches.append(start(*words, *flags, *own, env={"GLOO_SOCKET_IFNAME": "lo"}))
    train(REWARD, tmp_path / "one", *flags)
    for launch in launches:
        output = launch.communicate(timeout=200)[0]
        assert launch.returncode == 0, output
    assert summary(tmp_path / "run0")["processes"] == 2
    assert losses(tmp_path / "run0") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


@pytest.mark.parametrize("head", ["linear", "lora"])
def test_fewer_rows_than_ranks(head, llama, tmp_path, two_ranks):
    row = write_pairs(tmp_path / "row.jsonl", 1)
    flags = ["--model.name", llama, "--model.head", head, "--data.train", row, "--data.validation", row]
    result = train(REWARD, tmp_path / "run", *flags, ranks=two_ranks)
    assert result["data"]["rows_used"] == result["metrics"]["validation/accuracy"] == 1


class Line(Task):
    """Least squares, with faults on request."""

    def __init__(self, memory=100, bad_passes=()):
        self.model, self.costs = torch.nn.Linear(3, 1), np.full(20, 10)
        self.x, self.memory, self.bad_passes, self.passes_made = torch.randn(20, 3), memory, bad_passes, 0

    def collate(self, indices):
        if self.costs[indices].sum() > self.memory:
            raise torch.OutOfMemoryError
        return self.x[indices]

    def loss(self, batch):
        self.passes_made += 1
        errors = self.model(batch)[:, 0].float() - 10 * batch.sum(1)
        return {"loss": (errors.square().sum() * (torch.nan if self.passes_made in self.bad_passes else 1), len(batch))}


def fit_line(folder, precision="fp32", **faults):
    settings = RunSettings(
        output_dir=folder, precision=precision, train=TrainSettings(epochs=4, batch_size=8, learning_rate=0.1)
    )
    with Run(settings, join(Plan(), settings)) as run:
        task = Line(**faults)
        return task, loop.train(task, run)


def test_the_loop_equals_a_plain_torch_loop(tmp_path):
    task, _ = fit_line(tmp_path)
    torch.manual_seed(0)
    plain, schedule = Line(), Schedule(20, 0, TrainSettings(epochs=4, batch_size=8, learning_rate=0.1))
    optimizer = torch.optim.AdamW(plain.model.parameters(), weight_decay=0)
    for number in range(schedule.steps):
        optimizer.zero_grad()
        total, count = plain.loss(plain.collate(schedule.batch(number)))["loss"]
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = schedule.learning_rate(number)
        optimizer.step()
    torch.testing.assert_close(task.model.weight, plain.model.weight)


def test_a_random_collator_gives_the_same_batches_when_it_runs_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(Line, "collate", lambda self, indices: self.x[indices] + torch.randn(3))
    ahead = fit_line(tmp_path / "ahead")[0].model.weight
    monkeypatch.setattr(
        step.Stepper, "prefetched", property(lambda _: None, lambda *_: None), raising=False
    )  # as on resuming
    assert torch.equal(fit_line(tmp_path / "not")[0].model.weight, ahead)


def test_running_out_of_memory_retries_with_the_same_result(tmp_path):
    torch.testing.assert_close(
        fit_line(tmp_path / "tight", memory=25)[0].model.weight, fit_line(tmp_path / "roomy")[0].model.weight
    )
    with pytest.raises(UserError, match="one example.*larger card"):
        fit_line(tmp_path / "hopeless", memory=5)


def test_fp16_repeats_an_overflowing_step_instead_of_losing_it(tmp_path):
    task, metrics = fit_line(tmp_path / "half", "fp16")
    assert task.passes_made > metrics["train/steps"]
    assert "train/skipped_steps" not in metrics
    torch.testing.assert_close(task.model.weight, fit_line(tmp_path / "full")[0].model.weight, atol=0.01, rtol=0)


def test_a_non_finite_step_is_skipped_and_many_stop_the_run(tmp_path):
    task, metrics = fit_line(tmp_path / "once", bad_passes=[3])
    assert metrics["train/skipped_steps"] == 1
    assert task.model.weight.isfinite().all()
    assert read_rows(tmp_path / "once/metrics.jsonl")[2]["train/loss"] is None
    with pytest.raises(Stop, match="learning_rate"):
        fit_line(tmp_path / "always", bad_passes=range(3, 99))


def test_the_documented_third_recipe_learns_on_two_ranks(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-recipe.md").read_text(), re.DOTALL)
    assert code.count("\n") < 100
    (tmp_path / "captions.py").write_text(code)
    command(
        "captions.py",
        "--config",
        "accelerate_configs/2gpu.yaml",
        "--output_dir",
        "run",
        "--precision",
        "fp32",
        cwd=tmp_path,
    )
    assert summary(tmp_path / "run")["processes"] == 2
    assert summary(tmp_path / "run")["metrics"]["validation/exact_match"] > 0.9


def test_sharded_full_training_in_half_precision_is_near_one_rank(llama, pairs, tmp_path, sharded):
    flags = ["--model.name", llama, "--data.train", pairs, *CASES["causal-full"][1], "--precision", "bf16"]
    train(CAUSAL, tmp_path / "one", *flags), train(CAUSAL, tmp_path / "sharded", *flags, ranks=sharded)
    assert losses(tmp_path / "sharded") == pytest.approx(losses(tmp_path / "one"), rel=0.01)


def test_the_best_figures_come_from_one_step(tmp_path):
    class Settings(RunSettings):
        GOALS = frozendict({"validation/accuracy": "maximize", "validation/loss": "minimize"})

    with Run(settings := Settings(output_dir=tmp_path), join(Plan(), settings)) as run:
        run.log(1, {"validation/loss": 0.5, "validation/accuracy": 0.7})
        run.finish({"validation/loss": 0.9, "validation/accuracy": 0.8})
    assert summary(tmp_path)["best"] == {"best/validation/loss": 0.5, "best/validation/accuracy": 0.7}
