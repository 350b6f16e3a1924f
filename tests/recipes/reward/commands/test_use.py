"""Training, score, evaluate, the Python API, the server, the export and TRL all see the same rewards."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from helpers import REWARD, here, planted, read_rows, start, summary, train, write_pairs, write_rows
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from launcher.errors import UserError
from recipes.common.feedback.encoding import RowEncoder
from recipes.reward import RewardModel

LORA = ["--model.head", "lora", "--train.learning_rate", 3e-3]


def conversation(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def scored(run, data, folder, *flags, ranks=here):
    ranks(REWARD, "score", run, data, "--output", folder / "scores.jsonl", *flags)
    return read_rows(folder / "scores.jsonl")


@pytest.fixture(scope="module")
def run(llama, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(REWARD, folder, "--model.name", llama, "--data.train", pairs, "--data.validation", "none")
    return folder


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", ["--model.layer", 2]),
        ("llama", LORA),
        ("llama", ["--model.head", "full", "--train.learning_rate", 1e-3]),
        ("llama", ["--model.quantization", "8bit"]),
        ("llama", [*LORA, "--model.quantization", "4bit"]),
        ("qwen2", [*LORA, "--model.chat_template", "plain"]),
        ("mistral", []),
        ("gemma3_text", ["--model.layer", 3]),
        ("gemma2", LORA),
        ("gpt2", [*LORA, "--model.quantization", "8bit"]),
        ("gpt2", LORA),
    ],
)
def test_training_score_evaluate_and_export_agree(kind, flags, tiny, pairs, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    seen = train(
        REWARD,
        run,
        "--model.name",
        tiny(kind, pad_token="</s>"),
        "--data.train",
        pairs,
        "--data.validation",
        pairs,
        *flags,
    )
    rows = scored(run, pairs, tmp_path)
    chosen, rejected = (torch.tensor([row[f"{side}_score"] for row in rows]) for side in ("chosen", "rejected"))
    assert chosen.std() > 0.005
    assert torch.nn.functional.softplus(rejected - chosen).mean() == pytest.approx(
        seen["metrics"]["validation/loss"], abs=1e-4
    )

    here(REWARD, "export", run, export)
    assert {path.suffix for path in export.iterdir()} <= {".json", ".safetensors", ".jinja", ".md"}
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    assert model.config.num_hidden_layers == seen["model"]["layer"]
    chats = [conversation(row["prompt"], row["chosen"]) for row in rows]
    for batch in (chats, chats[:1]):
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_dict=True, return_tensors="pt")
        torch.testing.assert_close(model(**inputs).logits[:, 0], chosen[: len(batch)], atol=1e-4, rtol=0)
    for model_folder in (run, export):
        here(REWARD, "evaluate", model_folder, pairs, "--output", tmp_path / "report.json")
        assert json.loads((tmp_path / "report.json").read_text())["loss"] == pytest.approx(
            seen["metrics"]["validation/loss"], abs=1e-4
        )


@pytest.mark.parametrize("kind", ["pairs", "ratings", "steps"])
def test_the_model_cards_code_gives_the_runs_scores(kind, llama, tmp_path, monkeypatch):
    rng, run = random.Random(0), tmp_path / "run"
    train(
        REWARD,
        run,
        "--model.name",
        llama,
        "--data.train",
        write_rows(tmp_path / "a.jsonl", [planted(kind, rng) for _ in range(60)]),
    )
    here(REWARD, "export", run, tmp_path / "export")
    with pytest.raises(UserError, match="not empty"):
        here(REWARD, "export", run, tmp_path / "export")
    monkeypatch.chdir(tmp_path / "export")
    names = {}
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.DOTALL)[1], names)
    steps = {"prompt": "What is 2 + 3 * 4?", "completions": ["3 * 4 = 12.", "2 + 12 = 14."]}
    row = steps if kind == "steps" else {"prompt": "Name a prime number.", "completion": "Seven."}
    (ours,) = scored(run, write_rows(tmp_path / "b.jsonl", [row]), tmp_path)
    expected = ours.get("step_scores") or list(ours.get("attribute_scores", {"": ours["score"]}).values())
    assert names["rewards"].flatten().tolist() == pytest.approx(expected, abs=1e-3)
    assert len(expected) == (1 if kind == "pairs" else 2)


def test_score_keeps_rows_order_and_columns_on_two_ranks(run, tmp_path, two_ranks):
    answers = ["yes", "no", "time yes", "no"]
    rows = [{"id": n, "prompt": f"q{n}", "answers": answers} for n in range(520)]
    rows += [
        {"text": "plain", "score": "mine"},
        {"text": "long " * 400},
        {"messages": conversation("q0", "yes")},
        {"nothing": 1},
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match="line 524"):
        scored(run, data, tmp_path)
    assert not (tmp_path / "scores.jsonl").exists()
    *several, plain, long, single, broken = scored(run, data, tmp_path, "--data.skip_broken", ranks=two_ranks)
    assert [row["id"] for row in several] == list(range(520))
    expected = RewardModel.load(run).score("q519", answers)
    assert several[-1]["scores"] == pytest.approx(expected, abs=1e-4)
    assert several[-1]["best"] == expected.index(max(expected))
    assert single["score"] == pytest.approx(several[0]["scores"][0], abs=1e-4)
    assert (plain["input_score"], long["truncated"], broken["nothing"], "error" in broken) == ("mine", True, 1, True)


def test_standardised_training_rewards_have_mean_0_and_spread_1(run, pairs, tmp_path):
    rows = scored(run, pairs, tmp_path, "--standardize")
    scores = torch.tensor([row[f"{side}_score"] for row in rows for side in ("chosen", "rejected")])
    assert (scores.mean(), scores.std(correction=0)) == pytest.approx((0, 1), abs=1e-3)
    assert summary(run)["data"]["rows_held_out"] == 0


@pytest.fixture(scope="module")
def server(run):
    process = start(
        "-m",
        REWARD,
        "serve",
        run,
        "--port",
        0,
        "--max_body_bytes",
        200_000,
        "--max_queue",
        300,
        env={"REWARD_SERVER_TOKEN": "key"},
    )
    url = process.stdout.readline().split()[-1]
    assert url.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer key"}, timeout=60, trust_env=False) as client:
        yield client
    process.terminate()
    process.communicate(timeout=20)


def test_the_server_answers_openrlhf_and_vllm_clients(server, run, tmp_path):
    model, chat = RewardModel.load(run), conversation("Hi", "yes")
    (expected,) = model.score("Hi", ["yes"])
    rendered = AutoTokenizer.from_pretrained(run / "model").apply_chat_template(chat, tokenize=False)
    forms = [
        rendered,
        rendered.rstrip(),
        rendered.removesuffix("</s>\n"),
    ]  # a rollout stops at the end token, or before
    reply = server.post("/get_reward", json={"query": forms, "prompts": ["Hi"] * 3, "labels": [None] * 3}).json()
    assert reply["rewards"] == reply["scores"] == pytest.approx([expected] * 3, abs=1e-4)
    assert model.score_texts(forms) == pytest.approx([expected] * 3, abs=1e-4)
    rows = scored(run, write_rows(tmp_path / "a.jsonl", [{"text": text} for text in forms]), tmp_path)
    assert [row["score"] for row in rows] == pytest.approx([expected] * 3, abs=1e-4)
    assert server.post("/get_reward", json={"query": []}).json() == {"rewards": [], "scores": [], "extra_logs": {}}
    raw = server.post("/classify", json={"messages": chat, "use_activation": False}).json()
    assert raw["data"][0]["probs"] == pytest.approx([expected], abs=1e-4)
    squashed = server.post("/classify", json={"input": rendered}).json()
    assert squashed["data"][0]["probs"] == pytest.approx([torch.tensor(expected).sigmoid().item()], abs=1e-4)


def test_bad_requests_get_4xx_and_harm_no_other(server, run):
    bad = [b"{", b"[]", b'{"query": [1]}', b'{"query": ["\\ud83d"]}', b"[" * 100_000]
    texts = [f"text {n}" for n in range(60)]
    bodies = [json.dumps({"query": [text]}).encode() for text in texts] + bad * 3
    order = random.Random(0).sample(range(len(bodies)), len(bodies))
    with ThreadPoolExecutor(32) as pool:
        replies = dict(
            zip(order, pool.map(lambda n: server.post("/get_reward", content=bodies[n]), order), strict=True)
        )
    assert [replies[n].json()["rewards"][0] for n in range(60)] == pytest.approx(
        RewardModel.load(run).score_texts(texts), abs=1e-4
    )
    assert {replies[n].status_code for n in range(60, len(bodies))} == {400}
    assert server.post("/get_reward", json={"query": ["x" * 200_000]}).status_code == 413
    assert server.post("/classify", json={"input": "a"}, headers={"Authorization": "Bearer wrong"}).status_code == 401
    heavy = {"query": [f"{n} " + "word " * 80 for n in range(290)]}
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: server.post("/get_reward", json=heavy).status_code, range(4))) == {200, 429}
    assert server.get("/health").json() == {"status": "ok", "queued": 0}


def test_an_open_address_needs_a_token(run):
    with pytest.raises(UserError, match="needs a token"):
        here(REWARD, "serve", run, "--host", "0.0.0.0")


def test_grpo_takes_a_step_with_the_callable_and_the_export(run, llama, tmp_path):
    script = f"""
import json
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from recipes.reward import RewardModel

prompts = Dataset.from_list([{{"prompt": [{{"role": "user", "content": "Hi"}}], "extra": 1}}] * 4)
config = GRPOConfig("out", max_steps=1, per_device_train_batch_size=4, num_generations=4, max_completion_length=6,
                    use_cpu=True, bf16=False, report_to="none", save_strategy="no", logging_steps=1)
trainer = GRPOTrainer({str(llama)!r}, [RewardModel.load({str(run)!r}), "export"], config, prompts)
trainer.train()
print("RESULT", json.dumps(trainer.state.log_history[0]))
"""
    here(REWARD, "export", run, tmp_path / "export")
    output = start("-c", script, cwd=tmp_path).communicate()[0]
    assert "RESULT" in output, output
    log = json.loads(output.rpartition("RESULT")[2].splitlines()[0])
    assert log["grad_norm"] > 0
    for figure in ("mean", "std"):
        assert log[f"rewards/reward_model/{figure}"] == pytest.approx(log[f"rewards/export/{figure}"], abs=1e-4)


def test_a_report_never_replaces_the_file_that_it_is_about(run, tmp_path):
    data = write_pairs(tmp_path / "pairs.json", 3)
    with pytest.raises(UserError, match="would replace"):
        here(REWARD, "evaluate", run, data, "--output", tmp_path / "pairs.html")


@pytest.mark.parametrize(("named", "other"), [("json", "html"), ("html", "json")])
def test_evaluate_replaces_only_what_it_wrote_or_was_given(named, other, run, pairs, tmp_path):
    (tmp_path / f"notes.{other}").write_text("mine")
    for _ in range(2):
        here(REWARD, "evaluate", run, pairs, "--output", tmp_path / f"notes.{named}")
    assert (tmp_path / f"notes.{other}").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"notes.json", "notes.html", f"notes-2.{other}"}


def test_score_tokenises_each_row_once(run, tmp_path, monkeypatch):
    counts, encode = [], RowEncoder.encode
    monkeypatch.setattr(
        RowEncoder, "encode", lambda self, rows, **how: counts.append(len(rows)) or encode(self, rows, **how)
    )
    assert len(scored(run, write_rows(tmp_path / "a.jsonl", [{"text": "a"}] * 300), tmp_path)) == sum(counts) == 300


def test_a_broken_last_row_is_found_before_any_is_scored(run, tmp_path, monkeypatch):
    monkeypatch.setattr(RewardModel, "outputs", lambda *_: pytest.fail("it scored"))
    with pytest.raises(UserError, match="line 601"):
        scored(run, write_rows(tmp_path / "a.jsonl", [{"text": "a"}] * 600 + [{}]), tmp_path)


def test_score_stops_without_a_traceback_when_its_reader_leaves(run, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "water", "padding": "x" * 1000}] * 500)
    process = start("-m", REWARD, "score", run, path, stderr=subprocess.PIPE)
    assert "score" in json.loads(process.stdout.readline())
    process.stdout.close()
    assert process.stderr.read().endswith("Stopped: The program that was reading the output has closed it.\n")
    assert process.wait() == 141
