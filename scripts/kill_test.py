"""Kills a two-rank run at seeded random moments, resumes it each time, and compares it with an unbroken run.

python scripts/kill_test.py [KILLS]
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/launcher/training"))

from helpers import REWARD, command, start, wait_until, write_pairs
from test_resume import assert_all_gone, assert_same_run
from tiny_models import build_model


def main(kills: int, folder: Path) -> None:
    os.environ["WANDB_MODE"] = "disabled"
    rng, run, cache = random.Random(0), folder / "run", folder / "cache"
    flags = ["-m", REWARD, "--gpu_ids", "0,1", "--model.name", build_model(folder / "model", "llama")]
    flags += [
        "--data.train",
        write_pairs(folder / "pairs.jsonl", 600),
        "--model.head",
        "lora",
        "--model.head_init",
        "fit",
    ]
    flags += ["--train.max_steps", 6 * kills, "--train.batch_size", 4, "--train.save_every", 2]
    flags += ["--train.micro_batch_tokens", 100, "--precision", "fp32"]
    command(*flags, "--output_dir", folder / "whole", "--cache_dir", folder / "whole-cache")
    flags += ["--output_dir", run, "--cache_dir", cache, "--resume"]

    def written() -> set[Path]:
        return {*cache.glob("features/*/*.safetensors"), *run.glob("checkpoints/*")}

    for kill in range(1, kills + 1):
        before, process = written(), start(*flags)
        wait_until(lambda: written() - before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.1) * (kill % 3 > 0))  # with no delay, the kill lands in the write itself
        victims = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        rng.choice(victims).kill()
        assert_all_gone(victims)
        process.communicate()
        checkpoints = sorted(path.name for path in run.glob("checkpoints/*"))
        print(f"kill {kill}: {', '.join(checkpoints) or 'during extraction'}", flush=True)
    command(*flags)
    assert_same_run(folder / "whole", run, 1e-4)
    print(f"After {kills} kills, the losses and weights are those of the unbroken run.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 50, Path(scratch))
