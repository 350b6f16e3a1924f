"""Reward training against TRL's RewardTrainer: same model, token ids, precision and global batch."""

import json
from pathlib import Path
from typing import Any

from harness import Bench, compare, parser

from recipes.common.data.sources import find_sources
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.model.base_model import find_base_model
from recipes.common.settings import ModelSettings
from recipes.common.text.encoder import Encoder, load_tokenizer

BATCH_SIZE = 16


def encoded(bench: Bench, data: str, rows: int | None) -> tuple[Examples, RowEncoder]:
    base = find_base_model(bench.model, None, bench.folder)
    encoder = Encoder(load_tokenizer(base, ModelSettings()))
    encoding = RowEncoder(encoder, base.max_length(None, 4096), base.config.vocab_size)
    return prepare(find_sources([data]), FeedbackSettings(max_rows=rows), encoding, bench.folder), encoding


def tokenise_for_peer(bench: Bench, data: str, rows: int | None) -> dict[str, Any]:
    """Writes the ids that our run will see, so that the peer spends no time on tokenising and sees no other."""
    examples, encoding = encoded(bench, data, rows)
    texts = [text.tolist() for text in examples.texts()]
    path = bench.new_folder() / "ids.jsonl"
    pairs = zip(texts[::2], texts[1::2], strict=True)
    path.write_text("".join(json.dumps({"chosen_ids": a, "rejected_ids": b}) + "\n" for a, b in pairs))
    unused = min(set(range(encoding.vocabulary)) - set(examples.arrays["tokens"].tolist()))
    return {"data": path, "pad_id": unused, "batch_size": BATCH_SIZE}


def our_flags(data: str, rows: int) -> list[object]:
    return [
        "--data.train",
        data,
        "--data.max_rows",
        rows,
        "--data.validation",
        "none",
        "--train.batch_size",
        BATCH_SIZE,
    ]


def run(
    bench: Bench, data: str, rows: int, cases: list[str], micro_batches: list[int], quantization: str = "none"
) -> None:
    shared = tokenise_for_peer(bench, data, rows) | {"quantization": quantization}
    pairs = len(Path(shared["data"]).read_text().splitlines())
    best = {}
    for case in cases:
        head, epochs = case.removesuffix("3"), 3 if case == "linear3" else 1
        if head not in best:
            candidates: list[dict[str, Any]] = [{"micro_batch": size} for size in micro_batches]
            trial = {
                "head": head,
                "rows": min(pairs, 256 if bench.plan.gpus else BATCH_SIZE * (1 + (head == "linear"))),
            }
            best[head] = bench.fastest("reward_trainer", candidates, **shared, **trial)
        flags = [*our_flags(data, rows), "--model.head", head, "--model.layer", "last", "--train.epochs", epochs]
        ours = bench.ours("recipes.reward", *flags, "--model.quantization", quantization)
        peer = bench.peer("reward_trainer", **shared, **best[head], head=head, epochs=epochs)
        compare(f"{head}, {epochs} epoch(s), {pairs} pairs, TRL at {best[head]}", pairs * epochs, "pairs", ours, peer)
        rate = ours.details["metrics"][f"speed/{'feature_' * (head == 'linear')}tokens_per_second"]
        bench.show_share(rate, backward=head == "lora")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("data", help="a file of pairs")
    flags.add_argument("--rows", type=int, default=64)
    flags.add_argument(
        "--cases", nargs="+", default=["lora", "linear", "linear3"], choices=["lora", "linear", "linear3"]
    )
    flags.add_argument("--micro_batches", nargs="+", type=int, default=[1, 2, 4], help="to try for TRL")
    flags.add_argument("--quantization", default="none", choices=["none", "8bit", "4bit"])
    given = flags.parse_args()
    run(bench := Bench(given), given.data, given.rows, given.cases, given.micro_batches, given.quantization)
    for head in sorted({case.removesuffix("3") for case in given.cases}):
        bench.against_plain("recipes.reward", *our_flags(given.data, 12), "--model.head", head, "--model.layer", "last")
