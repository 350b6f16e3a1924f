import pytest
import wandb
from helpers import REWARD, train, wandb_runs

from launcher.settings.base import without_folders
from launcher.training.tracking import choose_mode


@pytest.mark.parametrize(
    ("variables", "file", "mode"),
    [
        ({}, None, "online"),
        ({}, ("wandb/settings", "offline"), "offline"),
        ({}, ("wandb/settings", "disabled"), "disabled"),
        ({}, ("global/settings", "offline"), "offline"),
        ({"WANDB_MODE": "dryrun"}, None, "offline"),
        ({"WANDB_DISABLED": "true"}, None, "disabled"),
    ],
)
def test_every_way_to_keep_a_logged_in_user_offline(variables, file, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr("launcher.training.tracking._logged_in", lambda: True)
    for name, value in (variables | {"WANDB_CONFIG_DIR": str(tmp_path / "global")}).items():
        monkeypatch.setenv(name, value)
    if file:
        (tmp_path / file[0]).parent.mkdir()
        (tmp_path / file[0]).write_text(f"[default]\nmode = {file[1]}\n")
    wandb.teardown()  # it reads its settings once
    try:
        assert choose_mode("auto") == mode
    finally:
        wandb.teardown()


def test_wandb_gets_file_names_and_no_folders(llama, pairs, tmp_path):
    flags = ["--model.name", llama, "--data.train", pairs, "--data.test", f"{pairs.parent}/*.jsonl"]
    train(REWARD, tmp_path / "run", *flags, "--wandb.mode", "offline", "--wandb.upload_report")
    (run,) = wandb_runs(tmp_path)
    assert (run["config"]["data.train"], run["config"]["data.test"]) == (["pairs.jsonl"], ["*.jsonl"])
    assert str(tmp_path.parent).encode() not in run["bytes"]
    assert str(pairs.parent) not in next(tmp_path.glob("run/wandb/**/media/html/*")).read_text()
    assert without_folders(["owner/name/folder:en@train[:5%]"]) == ["owner/name/folder:en@train[:5%]"]
