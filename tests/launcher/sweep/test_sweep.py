"""Sweeps: the spec, the pool, wandb's records, and continuing after a kill."""

import csv
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml
from helpers import REWARD, ROOT, assert_all_gone, command, read_rows, start, summary, wait_until, wandb_runs

from launcher.errors import UserError
from launcher.launch.gpus import Gpu
from launcher.launch.plan import Plan
from launcher.sweep import leaderboard, search
from launcher.sweep.dashboard import build_workspace
from launcher.sweep.pool import divide
from launcher.sweep.spec import Parameter, Spec

SWEEP = ("-m", "launcher", "sweep")


def write_spec(folder, parameters, **rest):
    spec = {"program": REWARD, "method": "grid", "parameters": {name: {"values": v} for name, v in parameters.items()}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec | rest, sort_keys=False))
    return folder / "spec.yaml"


def trials(folder):
    return json.loads((folder / "sweep.json").read_text())["trials"] if (folder / "sweep.json").exists() else []


@pytest.fixture
def shared(llama, pairs, tmp_path):
    return [
        "--model.name",
        llama,
        "--data.train",
        pairs,
        "--output_dir",
        tmp_path / "out",
        "--cache_dir",
        tmp_path / "cache",
    ]


@pytest.mark.parametrize(
    ("parameter", "middle"),
    [
        ({"min": 1, "max": 3}, 2),
        ({"min": 0.0, "max": 1.0}, 0.5),
        ({"distribution": "log_uniform_values", "min": "1e-5", "max": 1e-3}, 1e-4),
        ({"distribution": "log_uniform", "min": -1, "max": 1}, 1),
        ({"distribution": "q_uniform", "min": 0, "max": 30, "q": 8}, 16),
        ({"distribution": "normal", "mu": 3}, 3),
        ({"values": ["a", "b", "c"], "probabilities": [0.6, 0.2, 0.2]}, "a"),
        ({"value": None}, None),
    ],
)
def test_distributions(parameter, middle):
    assert Parameter(**parameter).at(0.5) == middle


def test_bayes_closes_in_on_the_optimum_and_random_is_repeatable():
    spec, done = Spec(method="bayes", run_cap=30, parameters={"x": {"min": 0.0, "max": 1.0}}), []
    for _ in range(30):
        done.append(search.suggest(spec, done))
        done[-1].result = abs(done[-1].values["x"] - 0.8)
    assert sum(trial.result for trial in done[-10:]) < sum(trial.result for trial in done[:10]) / 2
    spec = spec.model_copy(update={"method": "random"})
    assert list(search.known_in_advance(spec)) == list(search.known_in_advance(spec))


def test_slots_never_share_a_gpu():
    whole = Plan(4, tuple(Gpu(n, f"GPU-{n}", "Fake", 1, 1, 8) for n in (4, 5, 6, 7)), cores=16)
    assert [([gpu.index for gpu in slot.gpus], slot.threads) for slot in divide(whole, 2, True)] == [
        ([4, 5], 4),
        ([6, 7], 4),
    ]
    with pytest.raises(UserError, match="do not divide"):
        divide(whole, 3, True)


def test_the_shipped_sweep_logs_one_wandb_run_per_trial_and_extracts_once(shared, tmp_path):
    environment = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "WANDB_MODE": "offline",
    }
    words = [ROOT / "scripts/sweep.sh", *shared, "--gpu_ids", "0,1"]
    output, out = (
        subprocess.check_output(list(map(str, words)), env=environment, text=True, cwd=tmp_path),
        tmp_path / "out",
    )
    runs = wandb_runs(out)
    assert [run["name"] for run in runs] == [
        f"learning_rate={r},seed={s}" for r in (0.0001, 0.001, 0.01) for s in (0, 1)
    ]
    for number, run in enumerate(runs):
        assert (run["group"], run["config"]["seed"]) == ("out", number % 2)
        assert [row["train/loss"] for row in run["history"]] == [
            r["train/loss"] for r in read_rows(out / f"trial-00{number}/metrics.jsonl")
        ]
    assert sum("come from the cache" in log.read_text() for log in out.glob("*/log.txt")) == 5
    board = list(csv.DictReader((out / "leaderboard.csv").open()))
    assert [row["seeds"] for row in board] == ["2"] * 3
    assert all(float(row["95% low"]) < float(row["validation/loss"]) < float(row["95% high"]) for row in board)
    assert f"--train.learning_rate={board[0]['train.learning_rate']}" in output.partition("Repeat the best")[2]
    assert "wandb sync" in output
    compared = command("-m", "launcher", "compare", out / "trial-000", out / "trial-002")
    assert "train.learning_rate" in compared and "train.epochs" not in compared
    workspace = build_workspace(out, "team")
    assert [len(section.panels) for section in workspace.sections] == [2, 4, 4]
    assert "learning_rate" in workspace._to_model().model_dump_json()


def test_an_invalid_trial_stops_the_sweep_before_it_starts(shared, tmp_path):
    spec = write_spec(tmp_path, {"train.epochs": [1, 0]})
    assert "epochs=0 would fail" in command(*SWEEP, spec, *shared, status=2)
    assert not (tmp_path / "out").exists()


def test_a_failed_trial_is_recorded_and_the_rest_go_on_with_two_ranks(shared, tmp_path):
    spec = write_spec(tmp_path, {"model.layer": [9, 2]})
    assert "1 of 2 trials failed" in command(*SWEEP, spec, *shared, "--gpu_ids", "0,1", "--gpus_per_trial", 2, status=1)
    failed, finished = trials(tmp_path / "out")
    assert (
        "--model.layer 9" in failed["reason"] and failed["reason"] in (tmp_path / "out/trial-000/log.txt").read_text()
    )
    assert (finished["status"], summary(tmp_path / "out/trial-001")["processes"]) == ("finished", 2)


def test_an_interrupted_and_a_killed_sweep_leave_nothing_running_and_continue(shared, tmp_path):
    parameters = {"train.learning_rate": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-2}}
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        json.dumps({"program": "recipes.causal_lm", "method": "bayes", "run_cap": 4, "parameters": parameters})
    )
    words, out = [*SWEEP, spec, *shared, "--data.columns", "text=prompt", "--data.validation", 0.2], tmp_path / "out"
    for count, number in ((1, signal.SIGINT), (2, signal.SIGKILL)):
        process = start(*words)
        wait_until((out / f"trial-00{count}/metrics.jsonl").exists, process)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.communicate(timeout=60)
        assert_all_gone(family)
    before = trials(out)
    output = command(*words)
    assert "trial-001 started" not in output and "trial-002 started" in output
    assert [trial["status"] for trial in trials(out)] == ["finished"] * 4
    assert [trial["values"] for trial in trials(out)[:3]] == [trial["values"] for trial in before]


def test_an_agents_values_reach_a_two_rank_trial(llama, pairs, tmp_path):
    agent = {"WANDB_RUN_ID": "agent123", "WANDB_SWEEP_ID": "sweep456", "WANDB_PROJECT": "p", "WANDB_MODE": "offline"}
    values = ["--model.head=lora", "--lora.targets=['q_proj', 'v_proj']", "--train.gradient_checkpointing=True"]
    values += [
        "--train.max_steps=None",
        "--train.learning_rate=1e-05",
        f"--model.name={llama}",
        f"--data.train={pairs}",
    ]
    command("-m", REWARD, "--config", "accelerate_configs/2gpu.yaml", *values, cwd=tmp_path, env=agent)
    (run,), (folder,) = wandb_runs(tmp_path), (tmp_path / "runs").iterdir()
    assert (run["id"], run["config"]["lora.targets"], run["config"]["train.learning_rate"]) == (
        "agent123",
        ["q_proj", "v_proj"],
        1e-5,
    )
    assert summary(folder)["processes"] == 2


def test_text_in_the_leaderboard_is_no_formula(tmp_path):
    leaderboard.write_csv(tmp_path / "a.csv", ["a", "b"], [["=1+1", -0.5]])
    assert (tmp_path / "a.csv").read_text() == "a,b\n'=1+1,-0.5\n"
