"""Sweeps at work: the pool, wandb's records, the page, and continuing."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import yaml
from helpers import CAUSAL, REWARD, ROOT, assert_all_gone, command, read_rows, start, summary, wait_until, wandb_runs

from launcher.errors import UserError
from launcher.launch.gpus import Gpu
from launcher.launch.group import Outcome
from launcher.launch.plan import Plan
from launcher.launch.rank import run_job
from launcher.sweep import leaderboard, page, search
from launcher.sweep.command import main
from launcher.sweep.dashboard import build_workspace
from launcher.sweep.pool import Pool, divide
from launcher.sweep.state import State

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
        "--precision",
        "fp32",
    ]


class PoolInThisProcess(Pool):
    """One slot, without the seconds that starting a rank takes."""

    def __init__(self, plans, environment):
        super().__init__(plans[:1], environment)

    def start(self, slot, trial, job):
        slot.trial = trial
        run_job(replace(job, log=None), Plan(), None)

    def finished(self, timeout):
        trial, self.slots[0].trial = self.slots[0].trial, None
        return [(trial, Outcome())]

    def __exit__(self, *_):
        pass


@pytest.fixture
def sweep_here(shared, monkeypatch, capsys):
    monkeypatch.setattr("launcher.sweep.command.Pool", PoolInThisProcess)
    monkeypatch.setattr("launcher.sweep.command.signal.signal", lambda *_: None)

    def run(spec, *flags):
        capsys.readouterr()
        main([str(word) for word in (spec, *shared, *flags)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("launcher.sweep.page.read_curves", lambda *_: [])


def checked_dashboard(folder):
    """Each line's key with its axis, and the bars' keys, once all are found in wandb's own records of the runs."""
    runs, lines, bars = wandb_runs(folder), {}, set()
    saved = json.loads(build_workspace(folder, "team")._to_model().spec.model_dump_json(by_alias=True))
    for section in saved["section"]["panelBankConfig"]["sections"]:
        for panel in section["panels"]:
            config = panel["config"]
            if panel["viewType"] == "Run History Line Plot":
                (name,), axis = config["metrics"], config["xAxis"]
                assert any(sum(name in row and axis in row for row in run["history"]) > 1 for run in runs), name
                lines[name] = axis
            elif panel["viewType"] == "Bar Chart":
                (name,) = config["metrics"]
                assert any(name in run["summary"] or name in run["history"][-1] for run in runs), name
                bars.add(name)
            else:
                *settings, result = (column["accessor"] for column in config["columns"])
                for run in runs:
                    assert settings and {*settings} <= {f"config:{key}.value" for key in run["config"]}
                    assert result in {f"summary:{key}" for key in run["summary"]}
    return lines, bars


def test_slots_never_share_a_gpu():
    whole = Plan(4, tuple(Gpu(n, f"GPU-{n}", "Fake", 1, 1, 8) for n in (4, 5, 6, 7)), cores=16)
    assert [([gpu.index for gpu in slot.gpus], slot.threads) for slot in divide(whole, 2, True)] == [
        ([4, 5], 4),
        ([6, 7], 4),
    ]
    with pytest.raises(UserError, match="do not divide"):
        divide(whole, 3, True)


def test_the_shipped_sweep_logs_one_wandb_run_per_trial_and_extracts_once(shared, tmp_path, capsys):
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
    assert sum("come from the cache" in log.read_text() for log in out.glob("trial-*/log.txt")) == 5
    board = list(csv.DictReader((out / "leaderboard.csv").open()))
    assert [row["seeds"] for row in board] == ["2"] * 3
    assert all(float(row["95% low"]) < float(row["validation/loss"]) < float(row["95% high"]) for row in board)
    assert f"--train.learning_rate={board[0]['train.learning_rate']}" in output.partition("Repeat the best")[2]
    assert "wandb sync" in output
    assert (out / "best").resolve().name == board[0]["runs"].split()[0]
    leaderboard.main([str(out / "trial-000"), str(out / "trial-002")])
    compared = capsys.readouterr().out
    assert "train.learning_rate" in compared and "train.epochs" not in compared and "validation/loss" in compared
    lines, _ = checked_dashboard(out)
    assert {"train/loss", "validation/loss", "validation/accuracy", "speed/rows_per_second"} <= lines.keys()
    assert (out / "report.html").read_text().count("<svg") == len(lines)


def test_a_fitted_heads_dashboard_and_page_show_its_path(sweep_here, tmp_path):
    text = '<script src="//example.com/a.js">$\\x$</script>'
    parameters = {"model.layer": ["auto", 2], "model.chat_template": ["plain"]}
    spec = write_spec(tmp_path, parameters, metric={"name": "best/validation/accuracy", "goal": "maximize"})
    out = tmp_path / "<b>out"
    sweep_here(spec, "--wandb.mode", "offline", "--output_dir", out)
    lines, bars = checked_dashboard(out)
    assert lines == {"fit/cv_loss": "fit/l2"} and {"validation/loss", "best/validation/accuracy"} <= bars
    state = State.read(out)
    page.write(out, state, [[text], [text]], {out / "trial-000": text}, [[text]])
    html = (out / "report.html").read_text()
    assert ">fit/cv_loss<" in html and html.count("&lt;script") == 4 and "&lt;b&gt;out" in html
    assert not re.search(r"<script|<b>|<img|<link|url\((?!#)", html)
    assert {link for link in re.findall(r'href="(.*?)"', html) if link[0] != "#"} == {"trial-000/report.html"}


def test_a_language_models_dashboard(sweep_here, no_plots, tmp_path):
    spec = write_spec(tmp_path, {"train": [{"epochs": 2}, {"epochs": 1}]}, program=CAUSAL)
    sweep_here(spec, "--data.columns", "text=prompt", "--data.validation", 0.2, "--wandb.mode", "offline")
    lines, _ = checked_dashboard(tmp_path / "out")
    assert {"train/loss", "validation/perplexity", "speed/tokens_per_second"} <= lines.keys()


def test_a_target_ends_the_sweep_and_a_higher_one_continues_it(sweep_here, no_plots, tmp_path):
    out, parameters = tmp_path / "out", {"train.learning_rate": [0, 0.01, 0.02], "train.epochs": [2]}
    for target, statuses, best in ((0.7, ["finished", "waiting"], 0), (0.69, ["finished", "finished"], 1)):
        spec = write_spec(tmp_path, parameters, metric={"name": "validation/loss", "target": target})
        assert "reached its target" in sweep_here(spec)
        assert [trial["status"] for trial in trials(out)] == [*statuses, "waiting"]
        assert str((out / "best").readlink()) == f"trial-00{best}"
    for name in ("best", "report.html"):  # what the user put in their place stays
        (out / name).unlink()
        (out / name).write_text("mine")
    sweep_here(spec)
    assert (out / "best").read_text() == (out / "report.html").read_text() == "mine"


def test_bayes_continued_with_another_metric_learns_from_that_metric_alone(sweep_here, no_plots, tmp_path, monkeypatch):
    seen, suggest, out = [], search.suggest, tmp_path / "out"

    def watched(spec, earlier):
        seen[:] = [trial.result for trial in earlier]
        return suggest(spec, earlier)

    monkeypatch.setattr(search, "suggest", watched)
    parameters = {"train.learning_rate": [0.001, 0.01]}
    sweep_here(write_spec(tmp_path, parameters, method="bayes", run_cap=1))
    accuracy = {"name": "validation/accuracy", "goal": "maximize"}
    sweep_here(write_spec(tmp_path, parameters, method="bayes", metric=accuracy), "--count", 2)
    assert seen == [summary(out / "trial-000")["metrics"]["validation/accuracy"]]
    with pytest.raises(UserError, match="trials report only"):
        sweep_here(write_spec(tmp_path, parameters, method="bayes", run_cap=3, metric={"name": "no/such"}))
    assert len(trials(out)) == 2


def test_an_invalid_trial_stops_the_sweep_before_it_starts(shared, tmp_path):
    spec = write_spec(tmp_path, {"train.epochs": [1, 0]})
    output = command("-X", "importtime", *SWEEP, spec, *shared, status=2)
    assert "epochs=0 would fail" in output and not (tmp_path / "out").exists()
    assert not re.search(r"\| +(torch|numpy|scipy|matplotlib|wandb)\n", output)  # a sweep starts at once


def test_a_failed_trial_is_recorded_and_the_rest_go_on_with_two_ranks(shared, tmp_path):
    spec = write_spec(tmp_path, {"model.layer": [9, 2]})
    assert "1 of 2 trials failed" in command(*SWEEP, spec, *shared, "--gpu_ids", "0,1", "--gpus_per_trial", 2, status=1)
    failed, finished = trials(tmp_path / "out")
    assert (
        "--model.layer 9" in failed["reason"] and failed["reason"] in (tmp_path / "out/trial-000/log.txt").read_text()
    )
    assert (finished["status"], summary(tmp_path / "out/trial-001")["processes"]) == ("finished", 2)


def test_an_interrupted_and_a_killed_sweep_leave_nothing_running_and_continue(shared, sweep_here, no_plots, tmp_path):
    parameters = {"train.learning_rate": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-2}}
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        json.dumps({"program": "recipes.causal_lm", "method": "bayes", "run_cap": 4, "parameters": parameters})
    )
    flags, out = ["--data.columns", "text=prompt", "--data.validation", 0.2], tmp_path / "out"
    for count, number in ((1, signal.SIGINT), (2, signal.SIGKILL)):
        process = start(*SWEEP, spec, *shared, *flags)
        wait_until((out / f"trial-00{count}/metrics.jsonl").exists, process)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.communicate(timeout=60)
        assert_all_gone(family)
    before = trials(out)
    output = sweep_here(spec, *flags)
    assert "trial-001 started" not in output and "trial-002 started" in output
    assert [trial["status"] for trial in trials(out)] == ["finished"] * 4
    assert [trial["values"] for trial in trials(out)[:3]] == [trial["values"] for trial in before]


def test_an_agents_values_reach_a_two_rank_trial(llama, pairs, tmp_path):
    agent = {"WANDB_RUN_ID": "agent123", "WANDB_SWEEP_ID": "sweep456", "WANDB_PROJECT": "p", "WANDB_MODE": "offline"}
    values = ["--model.head=lora", "--lora.targets=['q_proj', 'v_proj']", "--train.gradient_checkpointing=True"]
    values += [
        "--train.max_steps=None",
        "--train={'learning_rate': 1e-05}",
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
