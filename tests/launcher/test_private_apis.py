"""Each of these fails when a library changes a private name that launcher/private_apis.py relies on."""

import collections
import sys

import datasets
import pytest
from accelerate import Accelerator
from helpers import command, write_pairs

from launcher import private_apis


def test_atexit_can_be_run_early():
    script = "import atexit, os; from launcher.private_apis import *; atexit.register(print, 'ran', flush=True)"
    assert command("-c", f"{script}; run_exit_handlers(); os._exit(0)") == "ran\n"


def test_accelerate_can_change_its_precision():
    for precision in ("bf16", "no"):
        private_apis.forget_accelerator_settings()
        assert Accelerator(cpu=True, mixed_precision=precision).mixed_precision == precision


def test_a_data_sets_version_follows_its_split(tmp_path):
    write_pairs(tmp_path / "train.jsonl", 4)
    parts = [datasets.load_dataset(str(tmp_path), split=split) for split in ("train", "train", "train[:2]")]
    first, again, other = map(private_apis.data_set_version, parts)
    assert first == again != other


def test_datasets_loads_onto_a_file_system_that_states_no_size(tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "total used free")
    monkeypatch.setattr(datasets.utils.py_utils, "disk_usage", lambda _: usage(0, 0, 0))
    write_pairs(tmp_path / "train.jsonl", 3)
    with pytest.raises(OSError, match="Not enough disk space"):
        datasets.load_dataset(str(tmp_path), split="train")
    with private_apis.datasets_without_space_check():
        assert len(datasets.load_dataset(str(tmp_path), split="train")) == 3


def test_peft_asks_for_bitsandbytes_through_two_names(monkeypatch):
    from peft.tuners.lora.model import LoraModel

    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    used = LoraModel._create_new_module
    with private_apis.peft_without_bitsandbytes():
        asked = {name: used.__globals__[name]() for name in used.__code__.co_names if name.startswith("is_bnb")}
    assert asked == {"is_bnb_available": False, "is_bnb_4bit_available": False}


def test_a_dashboard_column_reaches_a_config_key_with_a_dot():
    import wandb_workspaces.reports.v2 as panels

    plot = panels.ParallelCoordinatesPlot(columns=[private_apis.wandb_config_column(panels, "train.epochs")])
    assert "config:train.epochs.value" in plot._to_model().model_dump_json()
