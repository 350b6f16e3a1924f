"""Best-of-8 against transformers' `generate(num_return_sequences=8)` and a scoring pipeline.

Both sides write the same number of tokens, and are timed once their weights are loaded. The peer merges its adapter.
"""

import json
import time
from pathlib import Path

import torch
import transformers
from harness import Bench, parser
from peft import PeftModel

from launcher import console
from launcher.launch.group import Job
from launcher.launch.rank import run_job
from launcher.recipe import load_recipe
from launcher.runtime.world import World, join
from recipes.common.generation.answering import Answerer
from recipes.common.generation.judging import answered
from recipes.common.generation.prompts import Prompter, asked
from recipes.common.generation.settings import GenerateSettings
from recipes.common.model.saved import LanguageRecord, SavedModel
from recipes.reward.commands.judge import RewardJudge

ANSWERS, WORDS = 8, 400


def prepare(bench: Bench, program: str, *words: object) -> None:
    flags = [*map(str, words), "--precision", bench.precision, "--cache_dir", str(bench.folder / "cache")]
    name, settings = load_recipe(program).parse(flags, program)
    run_job(Job(program, name, settings.model_dump(mode="json")), bench.plan, None)


def ours(settings: GenerateSettings, world: World, questions: list[str]) -> tuple[float, float]:
    saved = SavedModel.of(settings.run, LanguageRecord)
    prompter = Prompter(saved.encoder(), saved.base(settings.cache_dir), True, settings)
    prompter.ends = [-1]  # no answer ends early
    answerer = Answerer(saved.for_command(settings, world), prompter, settings, world)
    judge = RewardJudge(settings, world)
    judge([answered(asked("Ready?"), ["Yes."])])
    started = time.perf_counter()
    prompts = [prompter.prompt(number, asked(question)) for number, question in enumerate(questions)]
    answers = answerer(prompts)
    written = time.perf_counter()
    judge([answered(prompt.chat, [a.text for a in own]) for prompt, own in zip(prompts, answers, strict=True)])
    assert all(prompt.limit == settings.max_new_tokens for prompt in prompts)
    return written - started, time.perf_counter() - written


def peer(
    bench: Bench, settings: GenerateSettings, world: World, questions: list[str], batch: int, scoring_batch: int
) -> tuple[float, float]:
    adapter, tokens = Path(settings.run, "model"), settings.max_new_tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model, dtype=world.dtype, use_kernels=False)
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload().to(world.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    classify = transformers.pipeline(
        "text-classification", str(bench.folder / "classifier"), dtype=world.dtype, device=world.device
    )
    classify("Ready?")
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": tokens, "max_new_tokens": tokens}
    started, texts = time.perf_counter(), []
    for start in range(0, len(questions), batch):
        chats = [asked(question).messages for question in questions[start : start + batch]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.inference_mode():
            outputs = model.generate(**inputs.to(world.device), num_return_sequences=ANSWERS, **options)
        for number, answer in enumerate(tokenizer.batch_decode(outputs[:, -tokens:], skip_special_tokens=True)):
            chat = [*chats[number // ANSWERS], {"role": "assistant", "content": answer}]
            texts.append(classify.tokenizer.apply_chat_template(chat, tokenize=False))
    written = time.perf_counter()
    classify(texts, batch_size=scoring_batch, add_special_tokens=False)
    return written - started, time.perf_counter() - written


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=Path, help="a long UTF-8 text, from which prompts are cut")
    flags.add_argument("--prompts", type=int, default=1)
    flags.add_argument("--tokens", type=int, default=64, help="of each answer")
    flags.add_argument("--batch", type=int, default=8, help="prompts in each of the peer's calls")
    flags.add_argument("--scoring_batch", type=int, help="of the peer's pipeline (default: 1 on a CPU, 16 on a GPU)")
    given = flags.parse_args()
    bench, words, console.silent = Bench(given), given.text.read_text().split(), True
    questions = [" ".join(words[WORDS * number : WORDS * (number + 1)]) for number in range(given.prompts)]
    policy, reward, chat = bench.folder / "policy", bench.folder / "reward", bench.folder / "chat.jsonl"
    chat.write_text(json.dumps({"prompt": "Ready?", "completion": "Yes."}))
    shared = ["--model.name", bench.model, "--log_with", "none", "--output_dir"]
    prepare(bench, "recipes.causal_lm", *shared, policy, "--data.train", chat, "--train.max_steps", 1)
    prepare(bench, "recipes.reward", *shared, reward, "--model.layer", "last", "--data.max_rows", 8)
    prepare(bench, "recipes.reward", "export", reward, bench.folder / "classifier")
    chosen = {"run": str(policy), "reward": str(reward), "n": ANSWERS, "max_new_tokens": given.tokens}
    settings = GenerateSettings(**chosen, precision=bench.precision, cache_dir=bench.folder / "cache")
    world = join(bench.plan, settings)
    own = ours(settings, world, questions)
    other = peer(bench, settings, world, questions, given.batch, given.scoring_batch or (16 if bench.plan.gpus else 1))
    print(
        f"best of {ANSWERS}, {given.prompts} prompts of {WORDS} words, {given.tokens} new tokens: "
        f"{own[0]:.1f} s generating + {own[1]:.1f} s scoring, against {other[0]:.1f} + {other[1]:.1f} s "
        f"= {sum(other) / sum(own):.2f}x"
    )
