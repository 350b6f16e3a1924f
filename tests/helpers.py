import itertools
import json
import os
import random
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from launcher.launch.group import Job, RankGroup
from launcher.launch.plan import Plan
from launcher.launch.rank import run_job
from launcher.recipe import load_recipe

ROOT = Path(__file__).parents[1]
REWARD, CAUSAL = "recipes.reward", "recipes.causal_lm"
WORDS = ["time", "water", "bread", "money", "light", "music", "house", "friend", "number", "planet", "answer", "city"]


def job(program, *words):
    words = [str(word) for word in words]
    name, settings = load_recipe(program).parse(
        [*words, *([] if "--precision" in words else ["--precision", "fp32"])], program
    )
    return Job(program, name, settings.model_dump(mode="json"))


def here(program, *words):
    """Run a command as a single rank, in this process."""
    run_job(job(program, *words), Plan(), None)


def train(program, folder, *flags, ranks=None):
    (ranks or here)(program, "--output_dir", folder, *flags)
    return summary(folder)


class Ranks:
    """Real ranks that stay alive between commands."""

    def __init__(self, **plan):
        self.plan, self.group = Plan(**plan), None

    def __call__(self, program, *words):
        if not self.group or not self.group.ranks:
            self.group = RankGroup(self.plan, dict(os.environ))
        self.group.run(job(program, *words)).check()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.group:
            self.group.close()


def start(*words, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, *map(str, words)], env=os.environ | (env or {}), **pipes)


def command(*words, status=0, **options):
    process = start(*words, **options)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()[0]
        time.sleep(0.001)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def losses(folder):
    return [row["train/loss"] for row in read_rows(folder / "metrics.jsonl") if "train/loss" in row]


def assert_same_weights(first, second, tolerance=1e-4):
    files = sorted(path.name for path in (first / "model").glob("*.safetensors"))
    assert files
    for name in files:
        ours, theirs = load_file(first / "model" / name), load_file(second / "model" / name)
        assert ours.keys() == theirs.keys()
        ours, theirs = (torch.cat([part[key].flatten() for key in sorted(part)]) for part in (ours, theirs))
        assert (ours - theirs).norm() <= tolerance * ours.norm()


def sentence(rng, most=8):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def write_pairs(path, count, seed=0):
    """The chosen answer ends with yes, and the rejected one with no."""
    rng = random.Random(seed)
    rows = (
        {"prompt": f"{n} {sentence(rng, 16)}?", "chosen": f"{sentence(rng)} yes", "rejected": f"{sentence(rng)} no"}
        for n in range(count)
    )
    return write_rows(path, rows)


def wandb_runs(folder):
    """Each offline run under the folder, read back from its .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for path in sorted(folder.glob("**/offline-run-*/*.wandb")):
        data, position, payload = path.read_bytes(), 7, b""
        run = {"history": [], "summary": {}, "bytes": data}
        while position + 7 <= len(data):
            if (left := -position % 32768) and left < 7:
                position += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, position)
            payload += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):  # a whole record, or its last piece
                record, payload = Record.FromString(payload), b""
                if record.HasField("run"):
                    run |= {"id": record.run.run_id, "name": record.run.display_name, "group": record.run.run_group}
                    run["config"] = values(record.run.config.update)
                if record.HasField("history"):
                    run["history"].append(values(record.history.item))
                run["summary"] |= values(record.summary.update)
        runs.append(run)
    return runs


def assert_all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)))


def planted(kind, rng):
    """An answer's quality is how many of its words are `yes` rather than `no`."""

    def answer(quality):
        return " ".join(["no"] * (4 - quality) * 2 + ["yes"] * quality * 2)

    low, middle, high = sorted(rng.sample(range(5), 3))
    up, flip = rng.random() < 0.8, rng.random() < 0.5
    return {"prompt": sentence(rng, 4)} | {
        "pairs": {"chosen": answer(high), "rejected": answer(low)},
        "verdicts": {
            "output_1": answer(low if flip else high),
            "output_2": answer(high if flip else low),
            "label": 1 + flip,
        },
        "rankings": {"answers": [answer(middle), answer(high), answer(low)], "ranks": [2, 1, 3]},
        "thumbs": {"completion": answer(4 * up), "label": up},
        "ratings": {"response": answer(middle), "helpfulness": 20 * middle, "verbosity": -middle if up else None},
        "steps": {"completions": [answer(4 * up), answer(4 * flip)], "labels": [up, flip]},
    }[kind]


def flash_on_the_cpu(query, key, value, query_offsets, key_offsets, longest_query, longest_key, **options):
    """What torch documents for varlen_attn, computed plainly. With it, the GPU's layout and offsets run anywhere."""
    (left, right), outputs = options["window_size"], []
    assert options["enable_gqa"] and query_offsets.dtype == key_offsets.dtype == torch.int32
    for own, seen in zip(itertools.pairwise(query_offsets), itertools.pairwise(key_offsets), strict=True):
        q, k, v = (part.transpose(0, 1) for part in (query[slice(*own)], key[slice(*seen)], value[slice(*seen)]))
        assert q.shape[1] <= longest_query and k.shape[1] <= longest_key
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        sees = (ahead <= right) & ((ahead >= -left) | (left < 0))
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, sees, scale=options["scale"], enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)
