"""Training learns what is there, caches what is frozen, and reports it."""

import random

import pytest
import yaml
from helpers import (
    REWARD,
    assert_same_weights,
    here,
    losses,
    planted,
    read_rows,
    train,
    wandb_runs,
    write_pairs,
    write_rows,
)

from launcher.errors import UserError
from recipes.common.model import backbone


@pytest.mark.parametrize("flags", [[], ["--model.head", "lora", "--train.learning_rate", 3e-3, "--train.epochs", 3]])
@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("pairs", "accuracy"),
        ("verdicts", "accuracy"),
        ("rankings", "top1_accuracy"),
        ("thumbs", "auc"),
        ("ratings", "spearman"),
        ("steps", "step_accuracy"),
    ],
)
def test_a_planted_signal_holds_on_held_out_rows(kind, metric, flags, tiny, tmp_path):
    rng = random.Random(0)
    data = write_rows(tmp_path / "data.jsonl", [planted(kind, rng) for _ in range(240)])
    model = ["--model.name", tiny("llama", hidden=64), "--data.validation", 0.2]
    assert (
        train(REWARD, tmp_path / "run", *model, "--data.train", data, *flags)["metrics"][f"validation/{metric}"] > 0.8
    )


def test_all_kinds_mix_in_one_run(llama, tmp_path):
    rng, kinds = random.Random(0), ("pairs", "rankings", "thumbs", "ratings", "steps")
    files = [write_rows(tmp_path / f"{kind}.jsonl", [planted(kind, rng) for _ in range(60)]) for kind in kinds]
    result = train(
        REWARD, tmp_path / "run", "--model.name", llama, "--data.train", *files, "--loss.weights", "helpfulness=0.01"
    )
    assert result["data"]["rows_used"] == 300
    assert {f"validation/{name}" for name in ("auc", "top1_accuracy", "spearman", "step_accuracy")} <= set(
        result["metrics"]
    )


@pytest.fixture
def base(llama, pairs):
    return ["--model.name", llama, "--data.train", pairs]


def test_features_are_computed_once_for_each_thing_that_changes_them(base, tiny, tmp_path, monkeypatch):
    loads, original = [], backbone.load_model
    monkeypatch.setattr(backbone, "load_model", lambda *args, **options: loads.append(1) or original(*args, **options))

    def loaded(*flags):
        loads.clear()
        train(REWARD, tmp_path / "run", *base, "--cache_dir", tmp_path / "cache", "--overwrite", *flags)
        return len(loads)

    assert loaded() == 1
    assert loaded("--train.epochs", 2, "--seed", 3, "--data.split_seed", 1, "--model.layer", 3) == 0
    changes = [
        ("--model.name", tiny("llama", seed=1)),
        ("--model.chat_template", "plain"),
        ("--data.train", write_pairs(tmp_path / "other.jsonl", 45, seed=1)),
        ("--data.max_length", 40),
        ("--precision", "bf16"),
        ("--model.quantization", "8bit"),
    ]
    assert [loaded(*change) for change in changes] == [1] * len(changes)


def test_validation_rows_choose_nothing_in_a_fit(base, tmp_path):
    for seed in (1, 2):
        train(
            REWARD, tmp_path / str(seed), *base, "--data.validation", write_pairs(tmp_path / f"{seed}.jsonl", 9, seed)
        )
    assert_same_weights(tmp_path / "1", tmp_path / "2", 0)
    assert len({row.get("fit/layer") for row in read_rows(tmp_path / "1/metrics.jsonl")} - {None}) == 3


@pytest.mark.parametrize(
    ("flags", "solver"), [([], "fit"), (["--train.epochs", 2], "adamw"), (["--model.head", "lora"], "adamw")]
)
def test_saved_settings_repeat_the_run(base, tmp_path, flags, solver):
    train(REWARD, tmp_path / "first", *base, *flags, "--seed", 5)
    assert yaml.safe_load((tmp_path / "first/settings.yaml").read_text())["train"]["solver"] == solver
    train(REWARD, tmp_path / "second", "--settings", tmp_path / "first/settings.yaml")
    assert_same_weights(tmp_path / "first", tmp_path / "second", 0)


@pytest.mark.parametrize("padding", ["longest", "max_length"])
def test_padding_changes_nothing(base, tmp_path, padding):
    train(REWARD, tmp_path / "packed", *base, "--model.head", "lora", "--data.max_length", 120)
    train(
        REWARD, tmp_path / "padded", *base, "--model.head", "lora", "--data.max_length", 120, "--data.padding", padding
    )
    assert losses(tmp_path / "padded") == pytest.approx(losses(tmp_path / "packed"), abs=1e-5)


def test_early_stopping_keeps_the_best_weights(base, pairs, tmp_path):
    flipped = write_rows(
        tmp_path / "flipped.jsonl", [r | {"chosen": r["rejected"], "rejected": r["chosen"]} for r in read_rows(pairs)]
    )
    flags = ["--model.head", "lora", "--train.max_steps", 50, "--train.eval_every", 2, "--train.patience", 2]
    metrics = train(REWARD, tmp_path / "run", *base, *flags, "--data.validation", flipped, "--data.test", flipped)[
        "metrics"
    ]
    assert (metrics["train/best_step"], metrics["train/steps"]) == (2, 6)
    assert metrics["test/loss"] == pytest.approx(metrics["validation/loss"])


def test_lora_starts_from_a_fitted_head_or_an_earlier_run(base, pairs, tmp_path):
    still = ["--model.head", "lora", "--train.learning_rate", 0]
    expected = train(REWARD, tmp_path / "linear", *base)["metrics"]["validation/loss"]
    fitted = train(REWARD, tmp_path / "fitted", *base, *still, "--model.head_init", "fit")
    assert fitted["metrics"]["validation/loss"] == pytest.approx(expected, abs=1e-4)
    trained = train(
        REWARD,
        tmp_path / "lora",
        "--data.train",
        pairs,
        "--model.head",
        "lora",
        "--model.init_from",
        tmp_path / "linear",
    )
    again = train(REWARD, tmp_path / "again", "--data.train", pairs, *still, "--model.init_from", tmp_path / "lora")
    assert again["metrics"]["validation/loss"] == pytest.approx(trained["metrics"]["validation/loss"], abs=1e-5)


def test_wandb_goes_offline_unasked_and_gets_figures_but_no_text(llama, tmp_path, monkeypatch, two_ranks):
    monkeypatch.delenv("WANDB_MODE")
    rows = [{"prompt": f"secret {n}", "chosen": "<script>alert(1)</script>", "rejected": "no"} for n in range(20)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    flags = ["--model.name", llama, "--data.train", data, "--train.epochs", 2, "--train.learning_rate", 0]
    result = train(REWARD, tmp_path / "run", *flags)
    (run,) = wandb_runs(tmp_path)
    assert [row["train/loss"] for row in run["history"]] == losses(tmp_path / "run")
    assert run["config"]["train.epochs"] == 2
    assert run["summary"]["best/validation/loss"] == result["metrics"]["validation/loss"]
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "run/wandb").rglob("*") if path.is_file())
    page = (tmp_path / "run/report.html").read_text()
    assert "secret" in page and "&lt;script&gt;" in page and "<script" not in page and "<svg" in page


def test_a_wandb_failure_does_not_end_the_run(base, tmp_path, capsys):
    assert (
        train(REWARD, tmp_path, *base, "--wandb.mode", "offline", "--wandb.project", "in/valid")["status"] == "finished"
    )
    assert "wandb failed" in capsys.readouterr().out


def test_mistakes_about_the_model_name_their_fix(base, tmp_path):
    ids = write_rows(tmp_path / "ids.jsonl", [{"input_ids": [5, 600], "labels": 1}])
    mistakes = {
        "positions": ["--data.max_length", 300],
        "1 to 4": ["--model.layer", 5],
        "It has: down_proj": ["--model.head", "lora", "--lora.targets", "q_proj,nothing"],
        "Check the name and the network": ["--model.name", "nobody/nothing"],
        "token id 600": ["--data.train", ids],
    }
    for cause, flags in mistakes.items():
        with pytest.raises(UserError, match=cause):
            here(REWARD, *base, "--output_dir", tmp_path / cause, *flags)
