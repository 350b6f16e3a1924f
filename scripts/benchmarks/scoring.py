"""Best-of-8 against a transformers pipeline, and the server against `score`."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from harness import Bench, parser

from launcher.runtime.world import join
from recipes.common.feedback.texts import single_text
from recipes.reward import RewardModel
from recipes.reward.settings import ScoringSettings

CLIENTS = 32


def best_of_eight(bench: Bench, run: Path, model: RewardModel, words: list[str], prompts: int) -> None:
    def passage(start: int, count: int) -> str:
        return " ".join(words[start : start + count])

    rows = [
        (passage(900 * n, 400), [passage(900 * n + 400 + 50 * k, 25 + 3 * k) for k in range(8)]) for n in range(prompts)
    ]
    chats = [single_text({"prompt": prompt, "completion": answer})[0] for prompt, answers in rows for answer in answers]
    data, export = bench.folder / "texts.jsonl", bench.new_folder()
    data.write_text("".join(json.dumps({"text": model.rows.strings(chat)[0]}) + "\n" for chat in chats))
    bench.measure("-m", "recipes.reward", "export", run, export)
    best = bench.fastest("pipeline", [{"micro_batch": size} for size in (1, 2, 8)], model=export, data=data, rows=8)
    peer = bench.peer("pipeline", model=export, data=data, **best)
    started = time.perf_counter()
    scores = [score for prompt, answers in rows for score in model.score(prompt, answers)]
    seconds = time.perf_counter() - started
    gap = max(abs(ours - theirs) for ours, theirs in zip(scores, peer.details["scores"], strict=True))
    print(
        f"best of 8, {prompts} prompts: {seconds:.1f} against {peer.work:.1f} s "
        f"= {peer.work / seconds:.2f}x; scores within {gap:.1g}"
    )


def server(bench: Bench, run: Path, words: list[str], count: int) -> None:
    texts = [" ".join(words[100 * n : 100 * n + 20 + n % 40]) for n in range(count)]
    settings = ScoringSettings(run=str(run))
    model = RewardModel.for_command(settings, join(bench.plan, settings))
    started = time.perf_counter()
    expected = model.score_texts(texts)  # what `score` runs, without its start-up
    offline = time.perf_counter() - started
    command = [sys.executable, "-m", "recipes.reward", "serve", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=bench.environment) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().split()[-1]
            with (
                httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
                ThreadPoolExecutor(CLIENTS) as pool,
            ):
                client.post("/get_reward", json={"query": ["warm"]})
                started = time.perf_counter()
                replies = list(pool.map(lambda text: client.post("/get_reward", json={"query": [text]}).json(), texts))
                seconds = time.perf_counter() - started
        finally:
            process.terminate()
    gap = max(abs(reply["rewards"][0] - score) for reply, score in zip(replies, expected, strict=True))
    print(
        f"server, {CLIENTS} clients: {offline / seconds:.0%} of score's throughput; "
        f"all {count} answered, within {gap:.1g}"
    )


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=Path, help="a long UTF-8 text, from which prompts and answers are cut")
    flags.add_argument("--prompts", nargs="+", type=int, default=[1, 4])
    flags.add_argument("--requests", nargs="+", type=int, default=[32, 320])
    given = flags.parse_args()
    bench, words = Bench(given), given.text.read_text().split()
    run = bench.ours("recipes.reward", "--model.layer", "last", "--data.max_rows", 32).details["run"]
    model = RewardModel.load(run)
    for prompts in given.prompts:
        best_of_eight(bench, run, model, words, prompts)
    for requests in given.requests:
        server(bench, run, words, requests)
