"""How time and memory grow with the input, which is made from a text. Pairs run on a tiny random model."""

from pathlib import Path

from harness import Bench, parser
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from wide import Cases


def write_tiny_model(folder: Path, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def pairs_at_scale(bench: Bench, model: Path, data: str) -> dict[str, tuple[float, float]]:
    """Seconds and GiB of each command. Later ones find what earlier ones cached, as they would for a user."""
    run, shared = bench.new_folder(), ["--precision", bench.precision, "--cache_dir", bench.new_folder()]
    training = ["--model.name", model, "--data.train", data]
    commands = {
        "prepare": [*training, "--dry_run"],
        "fit": [*training, "--output_dir", run],
        "score": ["score", run, data, "--output", bench.new_folder() / "scores.jsonl"],
        "audit": ["audit", run, "--output", bench.new_folder() / "suspects.jsonl"],
    }
    return {name: bench.measure("-m", "recipes.reward", *words, *shared)[:2] for name, words in commands.items()}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=Path, help="a long UTF-8 text")
    flags.add_argument("--rows", nargs="*", type=int, default=[20_000, 200_000])
    flags.add_argument("--megabytes", nargs="*", type=int, default=[100, 1000])
    given = flags.parse_args()
    # A sum would count the pages that workers share with their rank several times, and so hide growth.
    bench, text, first = Bench(given, combine_peaks=max), given.text.read_text(), {}
    write_tiny_model(tiny := bench.new_folder(), bench.model)
    for count in given.rows:
        figures = pairs_at_scale(bench, tiny, Cases(bench, text).pairs(count, prompt=24, answer=12))
        first = first or figures
        for name, (seconds, peak) in figures.items():
            growth = f"{seconds / first[name][0]:.1f}x the time and {peak / first[name][1]:.2f}x the memory"
            print(f"{name}, {count:,} pairs: {seconds:.0f} s, {peak:.2f} GiB; {growth}", flush=True)
    for size in given.megabytes:
        with (corpus := bench.folder / "corpus.txt").open("w") as file:
            while file.tell() < size * 10**6:
                file.write(f"{file.tell()}\n{text}")
        flags = ["--dry_run", "--model.name", bench.model, "--data.train", corpus]
        timing = bench.command("-m", "recipes.causal_lm", *flags)
        print(f"prepare, {size:,} MB of text: {timing.process:.0f} s, {timing.peak_gib:.2f} GiB", flush=True)
