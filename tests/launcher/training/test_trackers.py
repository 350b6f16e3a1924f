"""TensorBoard and MLflow."""

import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from helpers import CAUSAL, job, losses, summary, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.errors import UserError
from launcher.training.tracking import Tracker
from recipes.causal_lm.settings import CausalSettings


@pytest.fixture
def flags(llama, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return ["--model.name", llama, "--data.text", "A secret dog barks.", "--train.max_steps", 3]


def test_both_get_the_curves_and_no_text_or_folder(flags, llama, tmp_path, monkeypatch, capsys):
    run = tmp_path / "a run?"
    monkeypatch.chdir(tmp_path)
    train(CAUSAL, run, *flags, "--log_with", "tensorboard,mlflow")
    assert "failed" not in capsys.readouterr().out and list(tmp_path.iterdir()) == [run]
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.value for point in curve[:3]] == pytest.approx(losses(run))
    with closing(sqlite3.connect(run / "mlflow/mlflow.db")) as store:
        points = store.execute("select value from metrics where key = 'train/loss' order by step, timestamp").fetchall()
        sent = dict(store.execute("select key, value from params union select key, value from tags"))
        assert store.execute("select name, status from runs").fetchall() == [("a run?", "FINISHED")]
    assert [value for (value,) in points[:3]] == pytest.approx(losses(run))
    assert sent["model.name"] == llama.name and not any("/" in value or "secret" in value for value in sent.values())
    events = next(run.glob("tensorboard/events*")).read_bytes()
    assert llama.name.encode() in events and b"secret" not in events and bytes(llama.parent) not in events

    settings = CausalSettings(output_dir=run, log_with="mlflow", train={"micro_batch_tokens": 7})
    resumed = Tracker(SimpleNamespace(is_main_process=True))
    resumed.start(settings, run, summary(run)["wandb_id"])
    resumed.log({"step": 4, "train/loss": 1.5, "validation/a+b.jsonl": 1.0})
    resumed.finish({}, failed=True)
    with closing(sqlite3.connect(run / "mlflow/mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FAILED",)]
        assert sorted(store.execute("select value from metrics where step = 4")) == [(1.0,), (1.5,)]
    assert "MLFLOW_TRACKING_URI" not in os.environ  # a sweep's next trial would log here

    train(CAUSAL, run, *flags, "--overwrite", "--log_with", "none")
    assert not (run / "mlflow").exists() and not (run / "tensorboard").exists()


def test_one_trackers_failure_leaves_the_others(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme:store")
    train(CAUSAL, tmp_path, *flags, "--log_with", "mlflow,tensorboard")
    assert "mlflow failed" in capsys.readouterr().out
    assert len(EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")) >= 3


def test_trackers_are_no_part_of_the_experiment(flags, tmp_path, monkeypatch):
    """Resuming compares settings.yaml, and a leaderboard groups seeds by it."""
    for name in ("none", "tensorboard"):
        train(CAUSAL, tmp_path / name, *flags, "--log_with", name)
    assert (tmp_path / "none/settings.yaml").read_text() == (tmp_path / "tensorboard/settings.yaml").read_text()
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install mlflow"):
        job(CAUSAL, "--log_with", "mlflow")
