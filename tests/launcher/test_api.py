import datetime
import io
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import CAUSAL, REWARD, ROOT, command, read_rows, summary

import launcher
from launcher import given_data
from launcher.launch.group import STOP_SIGNALS, Outcome
from recipes.common.data.sources import File

ROWS = [
    {"data": [{"a": 1}], "prompt": "007", "chosen": "NA", "score": 0.1 + 0.2, "id": 2**62 + 1},
    {"data": [{"a": 2}], "prompt": "null\r\n\u2028é", "chosen": None, "score": None, "id": 3},
]


def stored(rows, folder):
    return given_data.store(rows, "data.train", folder, stored)


def test_equal_rows_get_one_file_that_reads_back_unchanged(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    (path,) = {stored(rows, tmp_path) for rows in (ROWS, iter(ROWS), table, pd.DataFrame(ROWS), table.to_pandas())}
    assert [(row.line, row.values) for row in File(path).rows(bool, None, 1000)] == list(enumerate(ROWS, 1))
    assert stored(ROWS[:1], tmp_path) != path
    frame = pd.DataFrame({"prompt": ["a"], "when": [datetime.datetime(2020, 1, 2)], "scores": [np.arange(2)]})
    (row,) = json.loads(stored(frame.assign(none=pd.NA).set_index("prompt"), tmp_path).read_text())
    assert row == {"prompt": "a", "when": "2020-01-02T00:00:00", "scores": [0, 1], "none": None}


@pytest.mark.parametrize(
    ("mistake", "settings"),
    [
        ("data.train has no rows", {"data": {"train": []}}),
        ("data.test has no rows", {"data": {"test": pd.DataFrame({"prompt": []})}}),
        ("Row 2 of data.train is a str", {"data": {"train": [{"a": 1}, "b"]}}),
        ("Row 1 of data.train: it holds a bytes", {"data": {"train": [{"a": b""}]}}),
        ("has the splits train", {"data": {"train": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}}),
        ("two columns called a", {"data": {"train": pd.DataFrame([[1, 2]], columns=["a", "a"])}}),
        ("Did you mean --train.epochs", {"epochs": 2}),
        ("Did you mean --model.name", {"model": {"nam": "x"}}),
        ("--train.epochs 0", {"train": {"epochs": 0}}),
        ("--log_with", {"log_with": ["wandb", "comet"]}),
    ],
)
def test_mistakes_are_user_errors(mistake, settings):
    with pytest.raises(launcher.UserError, match=mistake):
        launcher.run(REWARD, **settings)


def test_a_ranks_mistake_is_a_user_error():
    with pytest.raises(launcher.UserError, match="Mend it"):
        Outcome(2, "Mend it.").check()


def test_importing_the_launcher_loads_nothing():
    script = (
        "import sys, launcher; assert 'pydantic' not in sys.modules; launcher.run; assert 'torch' not in sys.modules"
    )
    command("-c", script)
    assert all((ROOT / package / "py.typed").is_file() for package in ("launcher", "recipes"))


def test_an_interrupt_saves_and_a_thread_resumes_with_the_same_rows(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a notebook does
    rows, handlers = [{"text": "A dog barks."}], list(map(signal.getsignal, STOP_SIGNALS))
    settings = {"model": {"name": llama}, "train": {"max_steps": 60}, "output_dir": "run", "resume": True}
    metrics, over = tmp_path / "run/metrics.jsonl", threading.Event()

    def interrupt():
        while not over.wait(0.005):
            if metrics.exists() and metrics.read_text().count("\n") > 2:
                return os.kill(os.getpid(), signal.SIGINT)
        return None

    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt, match="SIGINT"):
            launcher.run(CAUSAL, data={"train": rows}, **settings)
    finally:
        over.set()
    assert summary(tmp_path / "run")["status"] == "interrupted" and any(tmp_path.glob("run/checkpoints/step-*"))
    with redirect_stdout(io.StringIO()) as shown, ThreadPoolExecutor() as pool:
        result = pool.submit(launcher.run, CAUSAL, data={"train": pd.DataFrame(rows)}, **settings).result()
    assert result == summary(result.folder) and result["status"] == "finished"
    assert [row["step"] for row in read_rows(metrics) if "train/loss" in row] == list(range(1, 61))
    assert "Saved in" in shown.getvalue() and "\x1b" not in shown.getvalue()
    assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers
