"""Writes format_1.tar.xz: what commit 9a3a736 stores for a tiny model, and the numbers that it gets from it.

Run it in a checkout of that commit, with the checkout and its tests/ on PYTHONPATH: python write_format_1.py ARCHIVE
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from helpers import CAUSAL, REWARD, command, here, losses, read_rows, train, write_pairs
from test_resume import rewind
from tiny_models import build_model

BASE = ["--model.name", "base", "--precision", "fp32", "--lora.rank", "2"]
STEPS = [
    "--train.max_steps",
    "6",
    "--train.batch_size",
    "4",
    "--train.learning_rate",
    "0.01",
    "--train.eval_every",
    "2",
]
LORA = [*BASE, "--data.train", "pairs.jsonl", "--model.head", "lora", *STEPS]
TEXT = "A dog jumps over the wall, and a cat sleeps by the door. " * 6
LANGUAGE = [*BASE, "--data.text", TEXT, "--data.max_length", "16", *STEPS]
SWEEP = ["-m", "launcher", "sweep", "spec.yaml", *BASE, "--data.train", "pairs.jsonl", "--output_dir", "sweep"]
SPEC = {
    "program": REWARD,
    "method": "grid",
    "parameters": {"train.epochs": {"value": 2}, "train.learning_rate": {"values": [0.001, 0.03]}},
}

archive, root = Path(sys.argv[1]).absolute(), Path(tempfile.mkdtemp())
os.environ.update(WANDB_MODE="disabled", XDG_CACHE_HOME=tempfile.mkdtemp())
os.chdir(root)
build_model(root / "base", "llama", hidden=8)
write_pairs(root / "pairs.jsonl", 30)
Path("text.txt").write_text(TEXT)
Path("spec.yaml").write_text(json.dumps(SPEC))
expected = {"scores": {}, "resumed": {}, "sweep": SWEEP}

train(REWARD, root / "linear", *BASE, "--data.train", "pairs.jsonl")
for name, program, flags in (("lora", REWARD, LORA), ("language", CAUSAL, LANGUAGE)):
    train(program, root / name, *flags, "--train.save_every", 3)
    rewind(root / name, root / f"{name}-interrupted", 3)
    shutil.rmtree(root / name / "checkpoints")
    expected["resumed"][name] = {"program": program, "flags": flags, "losses": losses(root / name)}
for name in ("linear", "lora"):
    here(REWARD, "score", name, "pairs.jsonl", "--output", "out.jsonl")
    expected["scores"][name] = [row["chosen_score"] for row in read_rows(Path("out.jsonl"))]
here(CAUSAL, "evaluate", "language", "text.txt", "--output", "out.jsonl")
expected["language_loss"] = json.loads(Path("out.jsonl").read_text())["loss"]
Path("out.jsonl").unlink()
command(*SWEEP, cwd=root)
expected["leaderboard"] = Path("sweep/leaderboard.csv").read_text()
Path("expected.json").write_text(json.dumps(expected))

for path in list(root.rglob("*")):
    if path.name in ("log.txt", "report.html", "leaderboard.csv"):
        path.unlink()
    elif path.suffix in (".json", ".yaml"):
        path.write_text(path.read_text().replace(str(root), "/ROOT"))
with tarfile.open(archive, "w:xz") as file:
    file.add(root, ".")
