"""The labelling loop as a team goes through it: add rows, audit, select, compare, continue."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import yaml
from helpers import REWARD, assert_same_weights, here, losses, planted, read_rows, summary, train, write_rows
from scipy.stats import binomtest
from transformers import AutoModel

from launcher.errors import UserError
from launcher.statistics import read_row_scores
from recipes.common.model import saved
from recipes.reward import RewardModel

QUICK = ["--model.layer", 2, "--train.l2", 0.03]


def flipped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


@pytest.fixture(scope="module")
def rows():
    rng = random.Random(0)
    return [planted("pairs", rng) | {"prompt": f"{n}", "id": n} for n in range(300)]


@pytest.fixture(scope="module")
def base(tiny):
    return ["--model.name", tiny("llama", hidden=64)]


@pytest.fixture(scope="module")
def run(base, rows, tmp_path_factory):
    """Trained on the first 200 rows, with every twentieth label flipped."""
    folder = tmp_path_factory.mktemp("loop")
    data = write_rows(folder / "a.jsonl", [flipped(row) if row["id"] % 20 == 0 else row for row in rows[:200]])
    held = write_rows(folder / "b.jsonl", rows[200:230])
    train(REWARD, folder / "run", *base, "--data.train", data, "--data.validation", held, "--model.layer", 2)
    return folder / "run"


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="rows.jsonl": write_rows(tmp_path / name, rows)


@pytest.fixture
def figures(tmp_path):
    def result(*words):
        here(REWARD, *words, "--output", tmp_path / "figures.json")
        return json.loads((tmp_path / "figures.json").read_text())

    return result


@pytest.fixture
def written(tmp_path):
    def result(*words):
        here(REWARD, *words, "--output", tmp_path / "out.jsonl")
        return read_rows(tmp_path / "out.jsonl")

    return result


def test_only_new_texts_are_computed(base, rows, file, figures, tmp_path, monkeypatch):
    cache = ["--cache_dir", tmp_path / "cache"]

    def counts(name, *files):
        found = train(REWARD, tmp_path / name, *base, *QUICK, *cache, "--data.train", *files)["data"]
        return found["texts_computed"], found["texts_cached"]

    assert counts("first", file(rows[:30])) == (60, 0)
    changed = file(map(flipped, rows[:10]), "a.jsonl"), file(rows[32:9:-1], "b.jsonl")
    assert counts("second", *changed) == (6, 60)
    assert figures("evaluate", tmp_path / "first", file(rows[:40]), *cache)["data"]["texts_computed"] == 14
    train(REWARD, tmp_path / "uncached", *base, *QUICK, "--data.train", *changed)
    assert_same_weights(tmp_path / "second", tmp_path / "uncached", 1e-3)
    monkeypatch.setattr(saved, "load_model", lambda *_: pytest.fail("it loaded the model"))
    assert figures("compare", tmp_path / "first", tmp_path / "second", file(rows[:40]), *cache)["data"]["rows_compared"]


def test_rows_that_were_trained_on_are_left_out_of_figures(run, base, rows, file, figures, tmp_path):
    mixed = file([*map(flipped, rows[1:11]), *rows[200:230]], "mixed.jsonl")
    found, clean = figures("evaluate", run, mixed), summary(run)["metrics"]["validation/loss"]
    assert (found["data"]["rows_leaked"], found["loss"]) == (10, pytest.approx(clean, abs=1e-5))
    assert figures("evaluate", run, mixed, "--keep_leaked")["loss"] > clean + 0.1
    flags = ["--data.train", file(rows[:20]), "--data.validation", mixed, "--data.test", file(rows[18:22], "t.jsonl")]
    assert train(REWARD, tmp_path / "run", *base, *QUICK, *flags)["data"]["rows_leaked"] == 12
    assert len(read_row_scores(tmp_path / "run", "validation/loss").values) == 30
    (tmp_path / "run/rows").unlink()  # as in the first runs
    assert figures("evaluate", tmp_path / "run", mixed)["data"]["rows_leaked"] == 0


def test_the_report_says_what_it_is_about_and_whether_labels_would_help(run):
    page, result = (run / "report.html").read_text(), summary(run)
    for text in ("200 rows of a.jsonl", "30 rows of b.jsonl", "Date: 20", "Learning curve", "tokens in the answer"):
        assert text in page
    assert [point["rows"] for point in result["learning_curve"]] == [20, 40, 80, 160]
    assert result["learning_curve"][0]["loss"] > result["learning_curve"][-1]["loss"]
    scores = read_row_scores(run, "validation/accuracy")
    assert scores.values.mean() == result["metrics"]["validation/accuracy"]


def test_audit_puts_flipped_labels_first(run, written):
    found = written("audit", run, "--where")
    assert sum(row["id"] % 20 == 0 for row in found[:10]) >= 8
    assert sorted(row["id"] for row in found) == list(range(200))
    assert [row["suspicion"] for row in found] == sorted((row["suspicion"] for row in found), reverse=True)
    assert found[0]["where"].endswith(f"a.jsonl, line {found[0]['id'] + 1}")
    with pytest.raises(UserError, match="would replace"):
        here(REWARD, "audit", run, "--output", run.parent / "a.jsonl")


def test_select_picks_new_distinct_rows_that_the_model_is_unsure_of(run, rows, file, written, capsys):
    pool = [{"id": row["id"], "prompt": row["prompt"], "answers": [row["chosen"], row["rejected"]]} for row in rows]
    strange = {"id": -1, "prompt": "Why?", "answers": ["time water", "time water", "music house"]}
    pool = file([*pool[190:], strange, strange, *[strange | {"prompt": "why" + "!" * n} for n in range(5)]])
    picks = written("select", run, pool, "--count", 10)
    assert "10 trained on, 1 repeated" in capsys.readouterr().out
    ids = [row["id"] for row in picks]
    assert len(set(ids)) == 10 and -1 in ids and not set(ids) & set(range(200))
    assert all(row["pair"] in ([[0, 2], [1, 2]] if row["id"] < 0 else [[0, 1]]) for row in picks)
    scored = {row["id"]: row for row in written("score", run, pool, "--uncertainty")}
    gaps = {id_: np.ptp(row["scores"]) for id_, row in scored.items()}
    assert np.mean([gaps[id_] for id_ in ids]) < 0.7 * np.mean(list(gaps.values()))
    assert scored[200]["uncertainty"] > 0
    assert scored[200]["scores"] == pytest.approx(RewardModel.load(run).score("200", scored[200]["answers"]), abs=1e-4)


def test_compare_is_paired_and_lists_what_changed(run, base, rows, file, figures, written, tmp_path):
    noisy = file([flipped(row) if row["id"] % 5 < 2 else row for row in rows[200:240]], "noisy.jsonl")
    train(REWARD, tmp_path / "weak", *base, *QUICK, "--data.train", noisy, "--data.validation", "none")
    test = file(rows[195:])
    weak, good = (
        np.array([row["chosen_score"] > row["rejected_score"] for row in written("score", model, test)[45:]])
        for model in (tmp_path / "weak", run)
    )
    found, fixed, broken = figures("compare", tmp_path / "weak", run, test), sum(good > weak), sum(good < weak)
    assert (found["fixed"], found["broken"], found["data"]["rows_leaked"]) == (fixed, broken, 45)
    assert {row["line"] for row in found["fixed_rows"]} == set(np.flatnonzero(good > weak) + 46)
    assert found["p_value"] == pytest.approx(binomtest(int(fixed), int(fixed + broken)).pvalue)
    assert 0 < found["difference_low"] < found["difference"] == pytest.approx(good.mean() - weak.mean())


def test_continuing_from_a_run_or_an_export_never_ends_worse(run, rows, file, tmp_path):
    here(REWARD, "export", run, tmp_path / "export")
    assert "| validation/accuracy | " in (tmp_path / "export/README.md").read_text()
    began = summary(run)["metrics"]["validation/loss"]
    wrong = ["--data.train", file(map(flipped, rows[240:270])), "--data.validation", run.parent / "b.jsonl"]
    starts = [
        ["--model.init_from", run],
        ["--model.init_from", tmp_path / "export", "--model.head", "lora", "--train.max_steps", 2],
        ["--model.name", tmp_path / "export"],
    ]
    for flags in starts:
        result = train(REWARD, tmp_path / "run", "--overwrite", *wrong, *flags, "--data.test", run.parent / "b.jsonl")
        assert [result["metrics"][f"{split}/loss"] for split in ("validation", "test")] == pytest.approx(
            [began] * 2, abs=1e-4
        )
    with pytest.raises(UserError, match="no reward head"):
        train(REWARD, tmp_path / "none", "--model.init_from", summary(run)["model"]["name"])


def test_an_adapter_is_continued_in_its_own_shape_or_under_a_new_head(base, rows, file, figures, tmp_path):
    held = file(rows[30:40], "held.jsonl")
    data = ["--data.train", file(rows[:30]), "--data.validation", held]
    lora = ["--model.head", "lora", "--train.max_steps", 3, "--train.learning_rate", 0.01]
    first = train(REWARD, tmp_path / "first", *base, *data, *lora, "--lora.rank", 2, "--lora.targets", "v_proj")
    for name, flags in (("lora", lora), ("linear", [])):
        loss = train(REWARD, tmp_path / name, *data, *flags, "--model.init_from", tmp_path / "first")["metrics"]
        assert loss["validation/loss"] <= first["metrics"]["validation/loss"] + 1e-5
        assert figures("evaluate", tmp_path / name, held)["loss"] == pytest.approx(loss["validation/loss"], abs=1e-4)
    assert yaml.safe_load((tmp_path / "lora/settings.yaml").read_text())["lora"]["rank"] == 2
    with pytest.raises(UserError, match="Drop --lora.rank"):
        train(REWARD, tmp_path / "other", *data, *lora, "--model.init_from", tmp_path / "first", "--lora.rank", 4)


@pytest.mark.parametrize("flags", [QUICK, ["--model.head", "lora", "--train.max_steps", 2, "--train.batch_size", 99]])
def test_a_sources_weight_counts_as_copies_of_it(flags, base, rows, file, tmp_path):
    common = [*base, *flags, "--data.validation", "none", "--data.train", file(rows[:8], "a.jsonl")]
    other = [flipped(row) | {"weight": 0.5} for row in rows[8:12]]
    train(REWARD, tmp_path / "weighted", *common, file(other, "b.jsonl"), "--data.weights", "b.jsonl=4")
    train(REWARD, tmp_path / "copied", *common, file([row | {"weight": 1} for row in other * 2], "c.jsonl"))
    assert losses(tmp_path / "weighted") == pytest.approx(losses(tmp_path / "copied"), abs=1e-4)
    assert_same_weights(tmp_path / "weighted", tmp_path / "copied", 1e-3)
    with pytest.raises(UserError, match="not among the training data"):
        train(REWARD, tmp_path / "wrong", *common, "--data.weights", "z.jsonl=2")


def test_pooling_reads_the_mean_over_the_answer_in_training_and_in_use(base, rows, file, written, tmp_path):
    flags = ["--data.train", file(rows[:30], "a.jsonl"), "--data.validation", file(rows[30:40]), "--train.l2", 1]
    result = train(REWARD, tmp_path / "run", *base, *flags, "--model.pooling", "last_and_mean")
    gaps = [
        row["rejected_score"] - row["chosen_score"] for row in written("score", tmp_path / "run", file(rows[30:40]))
    ]
    assert np.logaddexp(0, gaps).mean() == pytest.approx(result["metrics"]["validation/loss"], abs=1e-4)
    model = RewardModel.load(tmp_path / "run")
    opening, answer = model.rows.encoder.tokenize(["<s><|turn|>user\nassistant</s>\n<|turn|>assistant", "\nyes</s>\n"])
    ids = np.concatenate([opening, answer])
    found = model.network.features(model.network.readout, [ids], [np.array([len(ids) - 1])])[0]
    states = AutoModel.from_pretrained(base[1])(torch.from_numpy(ids)[None]).last_hidden_state[0].detach()
    torch.testing.assert_close(found[-2:], torch.stack([states[-1], states[len(opening) :].mean(0)]), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="stock classifier cannot"):
        here(REWARD, "export", tmp_path / "run", tmp_path / "export")


def test_the_length_correction_removes_the_trend_and_is_the_same_everywhere(base, file, figures, written, tmp_path):
    rng = random.Random(0)
    lengths = [sorted(rng.sample(range(1, 12), 2)) for _ in range(60)]
    data = file([{"prompt": f"{n}", "chosen": "a " * b, "rejected": "a " * a} for n, (a, b) in enumerate(lengths)])
    train(REWARD, tmp_path / "run", *base, *QUICK, "--data.train", data, "--data.validation", "none")
    found = figures("evaluate", tmp_path / "run", data)
    scored = written("score", tmp_path / "run", data, "--correct_length")
    accuracy = np.mean([row["chosen_score"] > row["rejected_score"] for row in scored])
    assert found["accuracy_length_corrected"] == pytest.approx(accuracy)
    assert accuracy < 0.7 < 0.9 < found["accuracy"]
    shutil.rmtree(tmp_path / "run/model/uncertainty")
    with pytest.raises(UserError, match="needs a head that was fitted"):
        written("score", tmp_path / "run", data, "--uncertainty")
    assert len(written("select", tmp_path / "run", file([{"prompt": "q", "answers": ["a", "b"]}]))) == 1
