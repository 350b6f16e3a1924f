"""Every feature as users call it, start-up included, on a small and a ten times larger input, beside its peer."""

import json
import random
import shutil
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import reward
from harness import Bench, Timing, parser

from recipes.common.text.encoder import PLAIN_TEMPLATE

Pair = tuple[Timing, Timing | None]  # ours, and the peer's if there is one
ATTRIBUTES = ("helpfulness", "correctness", "coherence")
FIT = """
import json, sys
from recipes.reward import RewardModel
RewardModel.fit([json.loads(line) for line in open(sys.argv[1])], **json.loads(sys.argv[2]))
"""


class Cases:
    """Each method times one feature at a size. Rows are passages cut at random from the text."""

    def __init__(self, bench: Bench, text: str) -> None:
        self.bench, self.text, self.words, self.rng = bench, text, text.split(), random.Random(0)
        self.peer = partial(bench.peer, **bench.peer_settings or {"micro_batch": 1})

    def passage(self, mean_words: int) -> str:
        start = self.rng.randrange(len(self.words) - 2 * mean_words)
        return " ".join(self.words[start : start + self.rng.randint(mean_words // 2, mean_words * 3 // 2)])

    def rows(self, count: int, columns: Callable[[], dict[str, Any]]) -> str:
        path = self.bench.new_folder() / "rows.jsonl"
        path.write_text("".join(json.dumps(columns()) + "\n" for _ in range(count)))
        return str(path)

    def pairs(self, count: int, prompt: int = 70, answer: int = 30, system: int = 0) -> str:
        sizes = {"prompt": prompt, "chosen": answer, "rejected": answer}
        opening = {"system": " ".join(self.words[:system])} if system else {}
        return self.rows(count, lambda: opening | {name: self.passage(size) for name, size in sizes.items()})

    @cached_property
    def reward_run(self) -> Path:
        flags = [*reward.our_flags(self.pairs(2), 2), "--model.head", "lora", "--train.epochs", 1]
        return self.bench.ours("recipes.reward", *flags).details["run"]

    @cached_property
    def shallow_run(self) -> Path:
        return self.feedback("pairs", 100)[0].details["run"]

    @cached_property
    def classifier(self) -> Path:
        self.bench.command("-m", "recipes.reward", "export", self.reward_run, self.bench.folder / "classifier")
        return self.bench.folder / "classifier"

    def language_run(self, rank: int = 16) -> Path:
        flags = ["--data.text", self.text[:400], "--train.max_steps", 1, "--lora.rank", rank]
        return self.bench.ours("recipes.causal_lm", *flags).details["run"]

    def prepared(self, recipe: str, function: str, data: str, **options: Any) -> Pair:
        """The peer's time is the better of one process and one to a core."""
        flags = ["--dry_run", "--model.name", self.bench.model, "--data.train", data]
        options |= {"data": data, "batch_size": reward.BATCH_SIZE}
        peers = [self.peer(function, **options, workers=workers) for workers in (None, self.bench.plan.cores)]
        return self.bench.command("-m", recipe, *flags), min(peers, key=lambda timing: timing.process)

    def prepare_pairs(self, count: int) -> Pair:
        return self.prepared("recipes.reward", "prepare_pairs", self.pairs(count), head="linear", pad_id=1)

    def prepare_chats(self, count: int) -> Pair:
        roles = ("user", "assistant") * 3
        data = self.rows(count, lambda: {"messages": [{"role": role, "content": self.passage(30)} for role in roles]})
        return self.prepared("recipes.causal_lm", "prepare_chats", data, template=PLAIN_TEMPLATE)

    def prepare_text(self, megabytes: int) -> Pair:
        path = self.bench.new_folder() / "text.txt"
        path.write_text((self.text * (1 + megabytes * 10**6 // len(self.text)))[: megabytes * 10**6])
        flags = ["--dry_run", "--model.name", self.bench.model, "--data.train", path]
        return self.bench.command("-m", "recipes.causal_lm", *flags), self.peer("prepare_text", data=path)

    def feedback(self, kind: str, count: int) -> Pair:
        """On one layer, so that the time is that of the layout, the loss, the fit and the report."""
        rng, answer = self.rng, partial(self.passage, 10)
        columns = {
            "pairs": lambda: {"chosen": answer(), "rejected": answer()},
            "verdicts": lambda: {
                "response_a": answer(),
                "response_b": answer(),
                "winner": rng.choice(["a", "b", "tie"]),
            },
            "rankings": lambda: {"answers": [answer() for _ in range(4)], "ranks": rng.sample(range(1, 5), 4)},
            "thumbs": lambda: {"completion": answer(), "label": rng.random() < 0.5},
            "ratings": lambda: {"response": answer()} | {name: rng.randint(0, 4) for name in ATTRIBUTES},
            "steps": lambda: {"completions": [answer() for _ in range(4)], "labels": rng.choices([True, False], k=4)},
        }[kind]
        data = self.rows(count, lambda: {"prompt": answer()} | columns())
        return self.bench.ours("recipes.reward", "--data.train", data, "--model.layer", 1), None

    def lora(self, count: int, quantization: str = "none", **lengths: int) -> Pair:
        data = self.pairs(count, **lengths)
        flags = ["--model.head", "lora", "--train.epochs", 1, "--model.quantization", quantization]
        ids = reward.tokenise_for_peer(self.bench, data, count)
        peer = self.peer("reward_trainer", **ids, head="lora", quantization=quantization)
        return self.bench.ours("recipes.reward", *reward.our_flags(data, count), *flags), peer

    def shared_prompts(self, count: int) -> Pair:
        """Four pairs to a prompt, scattered over the file."""
        prompts = iter(self.rng.sample([self.passage(70) for _ in range(count // 4)] * 4, count))
        data = self.rows(
            count, lambda: {"prompt": next(prompts), "chosen": self.passage(30), "rejected": self.passage(30)}
        )
        flags = [*reward.our_flags(data, count), "--train.epochs", 1, "--model.layer", "last"]
        peer = self.peer("reward_trainer", **reward.tokenise_for_peer(self.bench, data, count), head="linear")
        return self.bench.ours("recipes.reward", *flags), peer

    def evaluate(self, count: int) -> Pair:
        data, report = self.pairs(count), self.bench.new_folder() / "report.json"
        ids = reward.tokenise_for_peer(self.bench, data, count)
        peer = self.peer("evaluate_pairs", **ids, head="linear", model=self.classifier)
        return self.bench.command("-m", "recipes.reward", "evaluate", self.reward_run, data, "--output", report), peer

    def score(self, count: int) -> Pair:
        data = self.rows(count, lambda: {"text": self.passage(100)})
        peer = self.peer("pipeline", model=self.classifier, data=data)
        return self.bench.command("-m", "recipes.reward", "score", self.reward_run, data), peer

    def generate(self, tokens: int) -> Pair:
        run, prompt = self.language_run(), self.text[:60].strip()
        peer = self.peer("generate", adapter=run / "model", prompt=prompt, tokens=tokens)
        flags = ["--prompt", prompt, "--max_new_tokens", tokens]
        return self.bench.command("-m", "recipes.causal_lm", "generate", run, *flags), peer

    def export(self, rank: int) -> Pair:
        run = self.language_run(rank)
        ours = self.bench.command("-m", "recipes.causal_lm", "export", run, self.bench.new_folder())
        return ours, self.peer("export", adapter=run / "model")

    def generate_file(self, count: int) -> Pair:
        prompts = self.rows(count, lambda: {"prompt": self.passage(30)})
        flags = ["--file", prompts, "--max_new_tokens", 32, "--output", self.bench.new_folder() / "answers.jsonl"]
        return self.bench.command("-m", "recipes.causal_lm", "generate", self.language_run(), *flags), None

    def labelling(self, command: str, count: int) -> Pair:
        """On one layer, with an empty cache."""
        data, output = self.pairs(count, 10, 10), self.bench.new_folder() / "output.json"
        run = self.feedback("pairs", count)[0].details["run"] if command == "audit" else self.shallow_run
        inputs = {"audit": [], "select": [data], "compare": [run, data]}[command]
        return self.bench.command("-m", "recipes.reward", command, run, *inputs, "--output", output), None

    def fit_from_python(self, count: int) -> Pair:
        """On one layer, from a list of rows."""
        settings = {"model": {"name": self.bench.model, "layer": 1}, "precision": self.bench.precision}
        settings |= {name: str(self.bench.new_folder()) for name in ("output_dir", "cache_dir")}
        seconds, peak, _ = self.bench.measure("-c", FIT, self.pairs(count, 10, 10), json.dumps(settings))
        return Timing(seconds, seconds, peak, {}), None

    def sweep(self, trials: int) -> Pair:
        spec = self.bench.new_folder() / "spec.yaml"
        spec.write_text(json.dumps({"method": "grid", "parameters": {"seed": {"values": list(range(trials))}}}))
        flags = ["--model.name", self.bench.model, "--model.layer", 1, "--data.train", self.pairs(200)]
        flags += ["--train.epochs", 3, "--output_dir", self.bench.new_folder()]
        return self.bench.command("-m", "launcher", "sweep", spec, *flags), None

    def resume(self, steps: int) -> Pair:
        """The last of so many one-pair steps, from the checkpoint before it."""
        data, folder = self.pairs(steps, 5, 5), self.bench.new_folder()
        flags = [*reward.our_flags(data, steps), "--train.batch_size", 1, "--model.head", "lora", "--train.epochs", 1]
        flags += ["--train.save_every", steps - 1, "--model.name", self.bench.model]
        run = self.bench.ours("recipes.reward", *flags).details["run"]
        shutil.rmtree(run / "model")
        (run / "summary.json").write_text((run / "summary.json").read_text().replace('"finished"', '"running"'))
        options = reward.tokenise_for_peer(self.bench, data, steps) | {
            "batch_size": 1,
            "micro_batch": 1,
            "head": "lora",
        }
        self.peer("reward_trainer", **options, folder=folder, save_every=steps - 1)
        peer = self.peer("reward_trainer", **options, checkpoint=folder / f"checkpoint-{steps - 1}")
        return self.bench.command("-m", "recipes.reward", *flags, "--output_dir", run, "--resume"), peer

    def accelerate_launch(self, count: int) -> Pair:
        data, launch = self.pairs(count), ["-m", "accelerate.commands.launch", "--num_processes", 1]
        flags = [*reward.our_flags(data, count), "--train.epochs", 1, "--model.layer", "last"]
        flags += ["--model.name", self.bench.model, "--output_dir", self.bench.new_folder()]
        peer = self.peer("reward_trainer", launch, **reward.tokenise_for_peer(self.bench, data, count), head="linear")
        return self.bench.command(*launch, "-m", "recipes.reward", *flags), peer

    def by_name(self) -> dict[str, tuple[Callable[[int], Pair], int, str]]:
        """Each case, with its small size and that size's unit."""
        kinds = ("pairs", "verdicts", "rankings", "thumbs", "ratings", "steps")
        return {
            "prepare_pairs": (self.prepare_pairs, 3000, "pairs"),
            "prepare_chats": (self.prepare_chats, 3000, "conversations"),
            "prepare_text": (self.prepare_text, 2, "MB"),
            **{kind: (partial(self.feedback, kind), 500, "rows") for kind in kinds},
            **{name: (partial(self.labelling, name), 500, "rows") for name in ("audit", "select", "compare")},
            "fit_from_python": (self.fit_from_python, 500, "rows"),
            "system_prompt": (partial(self.lora, prompt=15, answer=20, system=150), 3, "pairs"),
            "short_prompts": (partial(self.lora, prompt=6, answer=80), 4, "pairs"),
            "shared_prompts": (self.shared_prompts, 8, "pairs"),
            "8bit": (partial(self.lora, quantization="8bit"), 4, "pairs"),
            "4bit": (partial(self.lora, quantization="4bit"), 4, "pairs"),
            "evaluate": (self.evaluate, 8, "pairs"),
            "score": (self.score, 16, "texts"),
            "generate": (self.generate, 30, "tokens"),
            "generate_file": (self.generate_file, 4, "prompts"),
            "export": (self.export, 8, "adapter rank"),
            "sweep": (self.sweep, 2, "trials"),
            "resume": (self.resume, 3, "steps"),
            "accelerate_launch": (self.accelerate_launch, 4, "pairs"),
        }


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=Path, help="a long UTF-8 text")
    flags.add_argument("--cases", nargs="+", help="default: all")
    flags.add_argument("--factors", nargs="+", type=int, default=[1, 10], help="multiples of each case's small size")
    given = flags.parse_args()
    cases = Cases(Bench(given), given.text.read_text()).by_name()
    for name in given.cases or cases:
        case, small, unit = cases[name]
        for factor in given.factors:
            ours, peer = case(small * factor)
            line = f"{name}, {small * factor:,} {unit}: {ours.process:.1f} s, {ours.peak_gib:.2f} GiB"
            if peer:
                line += f"; peer {peer.process:.1f} s, {peer.peak_gib:.2f} GiB = {peer.process / ours.process:.2f}x"
            print(line, flush=True)
