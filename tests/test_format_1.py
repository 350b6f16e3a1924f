"""What format version 1 stored still scores, resumes and compares to the same numbers."""

import csv
import json
import tarfile

import pytest
import torch
from helpers import CAUSAL, REWARD, ROOT, command, here, losses, read_rows, train

from recipes.common.model.saved import LanguageRecord, SavedModel
from recipes.reward.network import RewardRecord


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks the archive into the working folder."""
    with tarfile.open(ROOT / "tests/format_1.tar.xz") as archive:
        archive.extractall(tmp_path)
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")):
        path.write_text(path.read_text().replace("/ROOT", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["linear", "lora"])
def test_a_reward_model_scores_as_it_did(name, expected, tmp_path):
    here(REWARD, "score", name, "pairs.jsonl", "--output", "scores.jsonl")
    scores = [row["chosen_score"] for row in read_rows(tmp_path / "scores.jsonl")]
    assert scores == pytest.approx(expected["scores"][name], abs=1e-5)


def test_a_language_model_has_the_loss_that_it_had(expected, tmp_path):
    here(CAUSAL, "evaluate", "language", "text.txt", "--output", "figures.json")
    assert json.loads((tmp_path / "figures.json").read_text())["loss"] == pytest.approx(expected["language_loss"])


@pytest.mark.parametrize("name", ["lora", "language"])
def test_an_interrupted_run_ends_as_the_unbroken_one_did(name, expected, tmp_path, capsys):
    was, run = expected["resumed"][name], tmp_path / f"{name}-interrupted"
    train(was["program"], run, *was["flags"], "--resume")
    assert "Resuming after step 3" in capsys.readouterr().out
    assert losses(run) == pytest.approx(was["losses"], abs=1e-5)
    kind = RewardRecord if name == "lora" else LanguageRecord
    torch.testing.assert_close(*(SavedModel.of(folder, kind).weights() for folder in (run, name)), atol=1e-4, rtol=0)


def test_a_sweep_is_recognised_and_ranked_as_it_was(expected, tmp_path):
    def ranking(table):
        return [(row["runs"], row["validation/loss"]) for row in csv.DictReader(table.splitlines())]

    assert "started" not in command(*expected["sweep"], cwd=tmp_path)
    command("-m", "launcher", "compare", "sweep", "--metric", "validation/loss", "--output", "runs.csv", cwd=tmp_path)
    for table in ("sweep/leaderboard.csv", "runs.csv"):
        assert ranking((tmp_path / table).read_text()) == ranking(expected["leaderboard"])
