"""LoRA fine-tuning against transformers' Trainer and TRL's SFTTrainer, on the same blocks."""

import json
from pathlib import Path

from harness import Bench, compare, parser
from transformers import AutoTokenizer

BATCH_SIZE = 8

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=Path, help="a UTF-8 text file")
    flags.add_argument("--blocks", type=int, default=24)
    flags.add_argument("--length", type=int, default=512)
    flags.add_argument("--micro_batches", nargs="+", type=int, default=[1, 2, 4], help="to try for the peers")
    flags.add_argument("--peers", nargs="+", default=["trainer", "sft_trainer"], choices=["trainer", "sft_trainer"])
    given = flags.parse_args()
    bench, tokenizer, length = Bench(given), AutoTokenizer.from_pretrained(given.model), given.length
    ids = tokenizer(given.text.read_text(), add_special_tokens=False).input_ids[: given.blocks * length - 1]
    text, blocks = bench.folder / "text.txt", bench.folder / "blocks.jsonl"
    text.write_text(tokenizer.decode(ids))
    ids = [tokenizer.eos_token_id, *ids]  # the start token that our run adds
    starts = range(0, len(ids) - length + 1, length)
    blocks.write_text("".join(json.dumps({"input_ids": ids[start : start + length]}) + "\n" for start in starts))

    shared = {"data": blocks, "batch_size": BATCH_SIZE}
    candidates = [{"micro_batch": size} for size in given.micro_batches]
    best = bench.fastest("trainer", candidates, **shared, rows=BATCH_SIZE)
    settings = ["--data.max_length", length, "--train.epochs", 1, "--train.batch_size", BATCH_SIZE]
    ours = bench.ours("recipes.causal_lm", "--data.train", text, *settings)
    for peer in given.peers:
        timing = bench.peer(peer, **shared, **best)
        compare(f"{peer} at {best}, {len(starts)} blocks", len(ids), "tokens", ours, timing)
    bench.show_share(len(ids) / ours.work, backward=True, logits=True)
    text.write_text(tokenizer.decode(ids[1 : 12 * 128]))
    bench.against_plain("recipes.causal_lm", "--data.train", text, "--data.max_length", 128)
