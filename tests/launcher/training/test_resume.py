"""Runs survive kills, signals, damage and a full disk, and are never overwritten unasked."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import (
    CAUSAL,
    REWARD,
    ROOT,
    Ranks,
    assert_all_gone,
    assert_same_weights,
    command,
    here,
    losses,
    read_rows,
    start,
    summary,
    train,
    wait_until,
    wandb_runs,
    write_pairs,
)

from launcher import run_folder
from launcher.errors import Stop, UserError
from launcher.training.run import AlreadyFinished, Run
from recipes.common.model import memory

LORA = ["--model.head", "lora", "--train.max_steps", 8, "--train.batch_size", 6, "--train.eval_every", 3]
KEEP_ALL = ["--train.save_every", 2, "--train.keep_checkpoints", 9]


def rewind(source, target, step):
    """The run as a kill after that step's checkpoint would have left it."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model", "wandb"))
    for checkpoint in (target / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    run_folder.write_summary(target, summary(source) | {"status": "running"})
    return target


def assert_same_run(unbroken, resumed, tolerance=1e-6):
    steps = [[row["step"] for row in read_rows(run / "metrics.jsonl")] for run in (unbroken, resumed)]
    assert steps[0] == steps[1]
    assert losses(resumed) == pytest.approx(losses(unbroken), abs=tolerance)
    assert_same_weights(unbroken, resumed, tolerance)


@contextmanager
def paused_mid_run(process, run):
    """Holds the ranks still after their first step, so that the run cannot finish while the test acts on it."""
    wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, process)
    family = psutil.Process(process.pid).children(recursive=True)
    ranks = [member for member in family if "launcher.launch.rank" in member.cmdline()]
    for rank in ranks:
        rank.suspend()
    try:
        yield family
        # A signal that was sent to the launcher has reached a stopped rank once it is pending there.
        wait_until(lambda: all(has_pending_signal(rank) for rank in ranks))
    finally:
        for rank in ranks:
            rank.resume()


def has_pending_signal(process):
    return int(re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1], 16)


@pytest.fixture
def base(llama, pairs):
    return ["--model.name", llama, "--data.train", pairs, "--precision", "fp32"]


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (REWARD, LORA),
        (REWARD, ["--train.max_steps", 8]),
        (REWARD, [*LORA, "--model.quantization", "8bit", "--precision", "fp16"]),
        (REWARD, [*LORA, "--model.quantization", "4bit", "--train.optimizer", "adamw_8bit", "--lora.rank", 128]),
        (CAUSAL, ["--data.columns", "text=prompt", "--model.tuning", "full", "--train.max_steps", 8]),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one(program, flags, base, tmp_path, capsys):
    train(program, tmp_path / "whole", *base, *flags, *KEEP_ALL, "--resume")
    assert {path.suffix for path in (tmp_path / "whole/checkpoints").glob("*/*")} == {".safetensors", ".json"}
    train(program, rewind(tmp_path / "whole", tmp_path / "resumed", 4), *base, *flags, "--resume")
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_checkpoints_move_between_sharded_and_whole(base, tmp_path):
    flags = [*base, *LORA, "--model.head", "full", *KEEP_ALL]
    with Ranks(processes=2, shard=True) as sharded:
        train(REWARD, tmp_path / "whole", *flags, ranks=sharded)
        assert len(list(tmp_path.glob("whole/checkpoints/step-000000002/shard-*.safetensors"))) == 2
        train(REWARD, rewind(tmp_path / "whole", tmp_path / "same", 4), *flags, "--resume", ranks=sharded)
        assert_same_run(tmp_path / "whole", tmp_path / "same")
        train(REWARD, rewind(tmp_path / "whole", tmp_path / "one", 2), *flags, "--resume")
        train(REWARD, rewind(tmp_path / "one", tmp_path / "back", 6), *flags, "--resume", ranks=sharded)
    assert_same_run(tmp_path / "whole", tmp_path / "back", 1e-3)


def test_kill_9_during_extraction_saves_and_steps_loses_nothing(llama, tmp_path, two_ranks):
    data, run, cache = write_pairs(tmp_path / "pairs.jsonl", 300), tmp_path / "run", tmp_path / "cache"
    flags = ["--model.name", llama, "--data.train", data, "--precision", "fp32", "--model.head", "lora"]
    flags += ["--model.head_init", "fit", "--train.batch_size", 10, "--train.save_every", 1]
    flags += ["--train.micro_batch_tokens", 64]
    train(REWARD, tmp_path / "whole", *flags, ranks=two_ranks)
    words = ["-m", REWARD, "--gpu_ids", "0,1", *flags, "--output_dir", run, "--cache_dir", cache, "--resume"]
    moments = [
        (lambda: any(cache.glob("features/*/layer-4-*")), 0.05),
        (lambda: any(run.glob("checkpoints/step-*")) and any(run.glob("checkpoints/.step-*")), 0),
        (lambda: any(int(path.name.removeprefix("step-")) >= 10 for path in run.glob("checkpoints/step-*")), 0.3),
    ]
    outputs, rng = [], random.Random(0)
    for reached, jitter in moments:
        process = start(*words)
        wait_until(reached, process)
        time.sleep(rng.uniform(0, jitter))
        ranks = psutil.Process(process.pid).children()
        process.kill()
        assert_all_gone(ranks)
        outputs.append(process.communicate()[0])
    outputs.append(command(*words))
    assert "Continuing the features" in outputs[1]
    assert "Resuming after step" in outputs[3]
    assert_same_run(tmp_path / "whole", run, 1e-4)
    assert len(list((run / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_wandb_continues_the_same_run(number, base, tmp_path):
    flags = [*base, *LORA, "--train.max_steps", 30, "--wandb.mode", "offline"]
    process, run = start("-m", REWARD, "--gpu_ids", "0,1", *flags, "--output_dir", tmp_path / "run"), tmp_path / "run"
    with paused_mid_run(process, run) as family:
        with pytest.raises(UserError, match="Another live run"):
            train(REWARD, run, *flags, "--overwrite")
        process.send_signal(number)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, output.count("is saved"), summary(run)["status"]) == (128 + number, 1, "interrupted")
    assert_all_gone(family)
    train(REWARD, run, *flags, "--resume")
    first, second = wandb_runs(run)
    assert first["id"] == second["id"]
    assert [row["step"] for row in first["history"] + second["history"]] == list(range(1, 31))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "/." not in str(path)}


@pytest.mark.parametrize(
    ("program", "flags"), [(REWARD, ["--model.head", "lora"]), (CAUSAL, ["--data.columns", "text=prompt"])]
)
def test_a_refused_overwrite_keeps_the_earlier_run(program, flags, base, tmp_path, monkeypatch):
    train(program, tmp_path, *base, *flags, "--train.max_steps", 1)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="matches no linear layer"):
        train(program, tmp_path, *base, *flags, "--overwrite", "--lora.targets", "nothing")
    monkeypatch.setattr(memory, "CPU_PARAMETER_LIMIT", 1)
    with pytest.raises(UserError, match="very slow"):
        train(program, tmp_path, *base, *flags, "--overwrite")
    assert contents(tmp_path) == before and not (tmp_path / run_folder.REPLACEMENT).exists()


def test_an_interrupted_overwrite_keeps_the_earlier_run_and_resumes(base, tmp_path, monkeypatch):
    run, log = tmp_path / "run", Run.log
    train(REWARD, tmp_path / "whole", *base, *LORA), train(REWARD, run, *base)
    before = contents(run)
    with monkeypatch.context() as patch, pytest.raises(Stop, match="in place of --overwrite"):
        patch.setattr(Run, "log", lambda *arguments: (log(*arguments), signal.raise_signal(signal.SIGUSR1)))
        train(REWARD, run, *base, *LORA, "--overwrite")
    assert contents(run) == before
    train(REWARD, run, *base, *LORA, "--resume")
    assert_same_run(tmp_path / "whole", run)
    assert not (run / run_folder.REPLACEMENT).exists() and not (run / "checkpoints").exists()


def test_resuming_with_other_settings_never_replaces_a_finished_run(base, tmp_path, monkeypatch):
    train(REWARD, tmp_path, *base)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(memory, "check_fits", lambda *_: (_ for _ in ()).throw(Stop("Interrupted.", 130)))
        train(REWARD, tmp_path, *base, *LORA, "--overwrite")
    with pytest.raises(UserError, match="--seed was"):
        train(REWARD, tmp_path, *base, *LORA, "--resume", "--seed", 7)
    assert contents(tmp_path) == before


def test_a_dead_rank_ends_the_job_with_its_cause(base, tmp_path):
    process = start("-m", REWARD, "--gpu_ids", "0,1", *base, *LORA, "--train.max_steps", 9999, "--output_dir", tmp_path)
    wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size, process)
    ranks = sorted(psutil.Process(process.pid).children(), key=lambda rank: rank.environ()["RANK"])
    ranks[1].kill()
    output = process.communicate(timeout=20)[0]
    assert (process.returncode, output.count("Rank 1 was killed by SIGKILL"), output.count("Traceback")) == (1, 1, 0)
    assert summary(tmp_path)["status"] == "failed"
    assert_all_gone(ranks)


@pytest.fixture
def stopped(base, tmp_path):
    train(REWARD, tmp_path / "whole", *base, *LORA, *KEEP_ALL)
    return rewind(tmp_path / "whole", tmp_path / "stopped", 4)


def test_a_cut_off_checkpoint_falls_back_to_the_one_before(stopped, base, tmp_path, capsys):
    file = stopped / "checkpoints/step-000000004/00000.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    train(REWARD, stopped, *base, *LORA, "--resume")
    assert "damaged; going back to step-000000002" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", stopped)


def test_a_full_disk_keeps_the_last_good_state(stopped, base):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    words = ["-m", REWARD, *base, *LORA, *KEEP_ALL, "--output_dir", stopped, "--resume"]
    assert "The disk is full" in command(*words, status=2, preexec_fn=limit_file_size)
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["step-000000002", "step-000000004"]


def test_changed_settings_or_data_are_refused_by_name(llama, tmp_path):
    data = write_pairs(tmp_path / "pairs.jsonl", 20)
    flags = ["--model.name", llama, "--data.train", data, *LORA, *KEEP_ALL]
    train(REWARD, tmp_path / "whole", *flags)
    stopped = rewind(tmp_path / "whole", tmp_path / "stopped", 4)
    with pytest.raises(UserError, match="--train.batch_size was 6 and is now 7"):
        train(REWARD, stopped, *flags, "--resume", "--train.batch_size", 7)
    write_pairs(data, 20, seed=1)
    with pytest.raises(UserError, match="the train data changed"):
        train(REWARD, stopped, *flags, "--resume")


def test_a_run_is_replaced_only_when_asked(base, tmp_path):
    first = train(REWARD, tmp_path, *base)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        train(REWARD, tmp_path, *base)
    with pytest.raises(AlreadyFinished):
        train(REWARD, tmp_path, *base, "--resume")
    assert summary(tmp_path) == first
    assert train(REWARD, tmp_path, *base, "--overwrite")["wandb_id"] != first["wandb_id"]
    assert (tmp_path / "notes.txt").exists()


def test_changed_base_weights_and_unknown_formats_are_noticed(tiny, llama, pairs, tmp_path):
    model, run = shutil.copytree(llama, tmp_path / "base"), tmp_path / "run"
    train(REWARD, run, "--model.name", model, "--data.train", pairs)
    shutil.copy(tiny("llama", seed=1) / "model.safetensors", model)
    with pytest.raises(UserError, match="not those"):
        here(REWARD, "score", run, pairs)
    here(REWARD, "score", run, pairs, "--base", llama, "--output", tmp_path / "scores.jsonl")
    (run / "model/model.json").write_text('{"format_version": 99}')
    with pytest.raises(Stop, match="format 99"):
        here(REWARD, "score", run, pairs)


def test_damaged_cache_files_are_rebuilt_and_the_cache_can_be_cleared(base, tmp_path, capsys):
    cache = ["--cache_dir", tmp_path / "cache"]
    train(REWARD, tmp_path / "first", *base, *cache)
    for path in (next(tmp_path.glob("cache/features/*/layer-4*")), next(tmp_path.glob("cache/tokens/*/tokens"))):
        path.write_bytes(path.read_bytes()[:-64])
    train(REWARD, tmp_path / "second", *base, *cache)
    assert capsys.readouterr().out.count("are damaged") == 2
    assert_same_weights(tmp_path / "first", tmp_path / "second")
    assert "2 entries" in command("-m", "launcher", "cache", "list", *cache)
    assert "Removed 2" in command("-m", "launcher", "cache", "clear", *cache)
    assert not list(tmp_path.glob("cache/*/*/"))


def test_the_slurm_script_saves_on_the_warning_requeues_and_resumes(base, tmp_path):
    stand_ins = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "scontrol": 'echo "$@" >> calls; echo localhost',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "localhost"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    words = list(map(str, ["bash", ROOT / "scripts/slurm.sbatch", *base, *LORA, "--train.max_steps", 30]))
    process, run = subprocess.Popen(words, env=environment, cwd=tmp_path), tmp_path / "runs/slurm-7"
    with paused_mid_run(process, run):
        process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == 128 + signal.SIGUSR1
    assert "requeue 7" in (tmp_path / "calls").read_text()
    assert "Resuming after step" in subprocess.check_output(words, env=environment, cwd=tmp_path, text=True)
    assert summary(run)["status"] == "finished"
