import csv
import gzip
import json

import openpyxl
import pyarrow.parquet
import pytest

from launcher.errors import UserError
from recipes.common.data import writers

ROWS = [
    {"id": "007", "text": "=1+1", "mixed": 1, "score": -0.5},
    {"id": "-3", "text": "Größe\n#N/A", "mixed": "a", "score": 2, "late": [1, 2]},
]


def written(path, rows=ROWS):
    with writers.row_writer(path) as write:
        for row in rows:
            write(row)
    return path


def test_each_suffix_gets_its_format_and_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "ROWS_PER_GROUP", 1)
    assert [json.loads(line) for line in gzip.open(written(tmp_path / "a.jsonl.gz"))] == ROWS  # noqa: SIM115
    assert json.loads(written(tmp_path / "a.json").read_text()) == ROWS
    with written(tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["id", "text", "mixed", "score", "late"],
            ["007", "'=1+1", "1", "-0.5", ""],
            ["-3", "Größe\n#N/A", "a", "2", "[1, 2]"],
        ]
    cells = openpyxl.load_workbook(written(tmp_path / "a.xlsx")).active[2]
    assert [(cell.value, cell.data_type) for cell in cells[:4]] == [("007", "s"), ("=1+1", "s"), (1, "n"), (-0.5, "n")]
    table = pyarrow.parquet.read_table(written(tmp_path / "a.parquet")).to_pylist()
    assert table == [ROWS[0] | {"mixed": "1", "late": None}, ROWS[1]]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl"])
def test_odd_values_do_not_cost_the_file(suffix, tmp_path):
    rows = [{"a": "\x1b\ud83d", "b": {}, "c": 10**30, "d": float("nan"), "e": [{"x": 1}, "y"]}]
    assert written(tmp_path / f"a{suffix}", rows).stat().st_size


def test_what_a_format_cannot_hold_is_refused_beforehand(tmp_path):
    with pytest.raises(UserError, match="Row 1 does not fit"):
        writers.check_writable(tmp_path / "a.xlsx", [{"text": "a" * 40_000}])


def test_a_workbook_opens_whatever_its_texts_hold(tmp_path):
    book = openpyxl.load_workbook(written(tmp_path / "a.xlsx", [{"text": "a\x00\uffffb"}]))
    assert book.active["A2"].value == "a_x0000__xFFFF_b"
