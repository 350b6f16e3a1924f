"""Ranks, intervals and verdicts, on run folders that are written here."""

import csv

import numpy as np
import pytest
import yaml
from scipy import stats

from launcher import run_folder
from launcher.statistics import RowScores, write_row_scores
from launcher.sweep import leaderboard
from launcher.sweep.state import State

ACCURACY, LOSS = "validation/accuracy", "validation/loss"
BETTER = np.arange(100) < 86
WORSE = np.arange(100) < 79  # seven rows are broken and none is fixed


def write_run(folder, metrics, settings, best=None, inputs=None):
    folder.mkdir(parents=True)
    (folder / "settings.yaml").write_text(yaml.safe_dump({"seed": 0} | settings))
    summary = {"status": "finished", "metrics": metrics, "best": best or {}, "inputs": inputs or {}}
    run_folder.write_summary(folder, summary | {"goals": {ACCURACY: "maximize", LOSS: "minimize"}})


def scored_run(folder, right, rows=None, clusters=None, best=None, **settings):
    value, rows = float(right.mean()), np.arange(len(right)) if rows is None else rows
    metrics = {ACCURACY: value, f"{ACCURACY}_low": value - 0.08, f"{ACCURACY}_high": value + 0.08}
    write_run(folder, metrics, settings, {f"best/{ACCURACY}": best or value})
    write_row_scores(folder, {ACCURACY: RowScores(rows, rows if clusters is None else clusters, right * 1.0)})


def board(folder, *flags):
    leaderboard.main([str(folder), "--output", str(folder / "table.csv"), *flags])
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


@pytest.mark.parametrize("metric", [ACCURACY, f"best/{ACCURACY}"])
def test_the_same_rows_get_the_paired_test_in_any_order(metric, tmp_path):
    order = np.random.default_rng(0).permutation(100)
    scored_run(tmp_path / "a", WORSE[order], rows=order, rate=1)
    scored_run(tmp_path / "b", BETTER, rate=2)
    best, other = board(tmp_path, "--metric", metric)
    assert (best["runs"], other["against best"], float(best["95% low"])) == ("b", "worse", pytest.approx(0.78))
    assert float(other["paired p"]) == pytest.approx(stats.binomtest(0, 7).pvalue)


def test_rows_of_one_prompt_count_once(tmp_path):
    for name, right in (("a", WORSE), ("b", BETTER)):
        scored_run(tmp_path / name, right, clusters=np.arange(100) // 10, rate=name)
    assert board(tmp_path)[1]["against best"] == "within noise"


@pytest.mark.parametrize("difference", ["other rows", "no row scores", "an earlier step was best"])
def test_without_the_same_rows_the_verdict_is_unpaired(difference, tmp_path):
    scored_run(tmp_path / "a", BETTER, rate=1)
    rows, best = np.arange(100) + (difference == "other rows"), 0.8 if "step" in difference else None
    scored_run(tmp_path / "b", WORSE, rows=rows, best=best, rate=2)
    if difference == "no row scores":
        (tmp_path / "b/row_scores.json").unlink()
    other = board(tmp_path, "--metric", f"best/{ACCURACY}")[1]
    assert (other["against best"], other["paired p"]) == ("unknown" if best else "within noise", "")


@pytest.mark.parametrize(("spread", "verdict"), [(1, "worse"), (120, "within noise")])
def test_a_gap_must_also_exceed_the_spread_between_seeds(spread, verdict, tmp_path):
    for seed in range(3):
        scored_run(tmp_path / f"a{seed}", np.arange(1000) < 860, rate=1, seed=seed)
        scored_run(tmp_path / f"b{seed}", np.arange(1000) < 790 + spread * (seed - 1), rate=2, seed=seed)
    assert [(row["seeds"], row["against best"]) for row in board(tmp_path)] == [("3", "best"), ("3", verdict)]


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        *((name, (0, 1)) for name in (ACCURACY, f"best/{ACCURACY}", f"{ACCURACY}/math", "validation/auc")),
        *((name, (0, 5.583)) for name in (LOSS, f"best/{LOSS}", "validation/bits_per_byte")),
        ("validation/spearman", (-1, 1)),
    ],
)
def test_no_bound_lies_outside_what_the_metric_can_be(name, bounds, tmp_path):
    for seed, value in enumerate((0.1, 0.9)):
        write_run(tmp_path / str(seed), {name: value}, {"seed": seed})
    (row,) = board(tmp_path, "--metric", name)
    assert (float(row["95% low"]), float(row["95% high"])) == pytest.approx(bounds, abs=1e-3)


def test_only_other_seeds_on_the_same_data_count_as_seeds(tmp_path):
    for name, value, data in (("a", 0.7, "week 1"), ("again", 0.7, "week 1"), ("b", 0.8, "week 2")):
        write_run(tmp_path / name, {ACCURACY: value}, {}, inputs={"data": data})
    assert [(row["runs"], row["seeds"], row["95% low"]) for row in board(tmp_path)] == [
        ("b", "1", ""),
        ("a again", "1", ""),
    ]


@pytest.mark.parametrize(
    ("metric", "goal", "first"),
    [(LOSS, "minimize", "0"), (LOSS, None, "0"), (f"best/{LOSS}", None, "0"), (LOSS, "maximize", "1")],
)
def test_a_sweep_is_ranked_by_its_own_metric_and_its_best_link_is_no_trial(metric, goal, first, tmp_path):
    for number, value in enumerate((0.6, 0.7)):
        metrics = {ACCURACY: value, LOSS: value}
        write_run(tmp_path / f"trial-00{number}", metrics, {"rate": number}, {f"best/{LOSS}": value})
    State("", metric, [], {}, goal).write(tmp_path)
    (tmp_path / "best").symlink_to("trial-000")
    rows = board(tmp_path)
    assert (list(rows[0])[1], rows[0]["rate"]) == (metric, first)
    assert sorted(row["runs"] for row in rows) == ["trial-000", "trial-001"]


def test_a_tie_goes_to_the_lower_loss(tmp_path):
    for name, loss in (("a", 0.6), ("b", 0.5)):
        write_run(tmp_path / name, {ACCURACY: 0.75, LOSS: loss}, {"rate": name})
    assert [row["runs"] for row in board(tmp_path)] == ["b", "a"]


def test_text_in_the_leaderboard_is_no_formula(tmp_path):
    leaderboard.write_csv(tmp_path / "a.csv", ["a", "b"], [["=1+1", -0.5]])
    assert (tmp_path / "a.csv").read_text() == "a,b\n'=1+1,-0.5\n"
