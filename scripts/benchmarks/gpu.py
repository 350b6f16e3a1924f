"""Speed against TRL, with random weights in LLaMA shapes. Downloads nothing."""

import json
from pathlib import Path

import numpy as np
import reward
import torch
from harness import Bench, parser
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

# hidden, MLP, layers, heads, key-value heads. `tiny` is for trying this script on a CPU.
SHAPES = {"tiny": (64, 128, 2, 4, 2), "1b": (2048, 8192, 16, 32, 8), "8b": (4096, 14336, 32, 32, 8)}
VARIANTS = {"bf16": ("bf16", "none"), "fp16": ("fp16", "none"), "8bit": ("fp16", "8bit")}
WORDS = 32000


def write_model(folder: Path, shape: str, device: torch.device) -> None:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(vocab_size=WORDS, max_position_embeddings=8192, **dict(zip(names, SHAPES[shape], strict=True)))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", unk_token="w0").save_pretrained(folder)


def pairs(count: int) -> list[tuple[list[int], list[int]]]:
    """Lengths as in HH helpful: on average 135 shared tokens and two answers of 50."""
    rng = np.random.default_rng(0)

    def tokens(mean: float) -> list[int]:
        return rng.integers(3, WORDS, 2 + min(int(rng.gamma(1.3, mean / 1.3)), 900)).tolist()

    return [(prompt + tokens(50), prompt + tokens(50)) for prompt in (tokens(135) for _ in range(count))]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--shape", choices=SHAPES, default="1b")
    flags.add_argument("--rows", type=int, default=1024)
    flags.add_argument("--micro_batches", nargs="+", type=int, default=[2, 4, 8, 16], help="to try for TRL")
    flags.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    given = flags.parse_args()
    given.model = f"random {given.shape} LLaMA"
    bench = Bench(given)
    folder, data = bench.folder / "model", bench.folder / "pairs.jsonl"
    write_model(folder, given.shape, torch.device("cuda" if bench.plan.gpus else "cpu"))
    torch.cuda.empty_cache()
    bench.model = str(folder)
    data.write_text("".join(json.dumps({"chosen_ids": a, "rejected_ids": b}) + "\n" for a, b in pairs(given.rows)))
    for variant in given.variants:
        bench.precision, quantization = VARIANTS[variant]
        print(f"{bench.precision}, quantization {quantization}", flush=True)
        # TRL refuses to train a quantised model without an adapter.
        cases = ["lora", "linear"] if quantization == "none" else ["lora"]
        reward.run(bench, str(data), given.rows, cases, given.micro_batches, quantization)
