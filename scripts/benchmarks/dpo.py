"""DPO with LoRA against TRL's DPOTrainer: same model, token ids, precision and global batch, reference included."""

import json
from typing import Any

from harness import Bench, compare, parser
from reward import BATCH_SIZE, encoded, our_flags

from recipes.common.rewards.answers import Answers


def tokenise_for_peer(bench: Bench, data: str, rows: int) -> list[dict[str, list[int]]]:
    examples, encoding = encoded(bench, data, rows)
    texts, starts = [text.tolist() for text in examples.texts()], Answers(encoding).starts(examples)
    return [
        {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
        for chosen, rejected, start in zip(texts[::2], texts[1::2], starts[::2], strict=True)
    ]


def run(bench: Bench, data: str, rows: int, micro_batches: list[int]) -> None:
    pairs, path = tokenise_for_peer(bench, data, rows), bench.new_folder() / "ids.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    shared = {"data": path, "batch_size": BATCH_SIZE}
    candidates: list[dict[str, Any]] = [{"micro_batch": size, "precompute": True} for size in micro_batches]
    candidates.append({"micro_batch": micro_batches[0], "precompute": False})
    best = bench.fastest("dpo_trainer", candidates, **shared, rows=256 if bench.plan.gpus else BATCH_SIZE)
    ours = bench.ours("recipes.dpo", *our_flags(data, rows))
    peer = bench.peer("dpo_trainer", **shared, **best)
    compare(f"DPO, {len(pairs)} pairs, TRL at {best}", len(pairs), "pairs", ours, peer)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("data", help="a file of pairs")
    flags.add_argument("--rows", type=int, default=48)
    flags.add_argument("--micro_batches", nargs="+", type=int, default=[1, 2], help="to try for TRL")
    given = flags.parse_args()
    run(Bench(given), given.data, given.rows, given.micro_batches)
