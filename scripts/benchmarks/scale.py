"""Time and memory of preparing large inputs, made by repeating small ones with variations."""

import json
from pathlib import Path

from harness import Bench, parser

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=Path, help="HH transcripts as JSON Lines")
    flags.add_argument("--rows", nargs="+", type=int, default=[20_000, 200_000])
    flags.add_argument("--text", type=Path)
    flags.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    given = flags.parse_args()
    bench = Bench(given)

    def prepare(title: str, recipe: str, path: Path) -> None:
        words = [
            "-m",
            recipe,
            "--dry_run",
            "--model.name",
            bench.model,
            "--data.train",
            path,
            "--cache_dir",
            bench.folder,
        ]
        (cold, peak, _), (warm, _, _) = bench.measure(*words), bench.measure(*words)
        print(f"{title}: {cold:.0f} s, {peak:.2f} GiB; cached {warm:.0f} s", flush=True)

    for count in given.rows if given.pairs else []:
        rows = [json.loads(line) for line in given.pairs.read_text().splitlines()]
        with (bench.folder / "pairs.jsonl").open("w") as file:
            for n in range(count):
                row = {side: text.replace("Human:", f"Human: ({n})", 1) for side, text in rows[n % len(rows)].items()}
                file.write(json.dumps(row) + "\n")
        prepare(f"{count:,} pairs", "recipes.reward", bench.folder / "pairs.jsonl")
    for size in given.megabytes if given.text else []:
        text = given.text.read_text()
        with (bench.folder / "corpus.txt").open("w") as file:
            while file.tell() < size * 10**6:
                file.write(f"{file.tell()}\n{text}")
        prepare(f"{size:,} MB of text", "recipes.causal_lm", bench.folder / "corpus.txt")
