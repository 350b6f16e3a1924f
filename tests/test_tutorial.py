"""The tutorial's commands, as they stand on its page, on a tiny model."""

import json
import re
import shlex
import subprocess

from helpers import ROOT, here, read_rows, summary
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def test_the_tutorial_runs_from_labels_to_exports(llama, tmp_path, monkeypatch):
    setup, *blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    subprocess.run(["bash", "-ec", setup], cwd=tmp_path, check=True)
    monkeypatch.chdir(folder := tmp_path / "runs/tutorial")
    for line in "".join(blocks).replace("$MODEL", str(llama)).splitlines():
        if line.startswith("python -m "):
            here(*shlex.split(line)[2:])
        else:
            subprocess.run(["bash", "-ec", line], check=True)

    assert len(read_rows(folder / "labels/week2.jsonl")) == 40
    assert summary(folder / "week2")["data"]["texts_computed"] == 0
    assert "p_value" in json.loads((folder / "compare.json").read_text())
    assert [len(row["scores"]) for row in read_rows(folder / "answers.jsonl")] == [4] * 32
    assert 0 <= json.loads((folder / "dpo.json").read_text())["accuracy"] <= 1
    assert AutoModelForSequenceClassification.from_pretrained(folder / "reward").num_labels == 1
    base, final = (AutoModelForCausalLM.from_pretrained(path).model.layers[0] for path in (llama, folder / "final"))
    assert not base.mlp.up_proj.weight.equal(final.mlp.up_proj.weight)
