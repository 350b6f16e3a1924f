import io
import json
import shutil

import pytest
import torch
from helpers import CAUSAL, REWARD, here, losses, read_rows, train, write_rows

from launcher.errors import UserError
from recipes.common.generation import answering
from recipes.common.model.saved import LanguageRecord, SavedModel
from recipes.reward import RewardModel

PROMPTS = [{"id": number, "prompt": "bread " * number + "time?"} for number in range(5)]
SHORT = ("--max_new_tokens", 6)


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.fixture(scope="module")
def policy(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    rows = write_rows(folder / "rows.jsonl", [{"messages": turns("Who?", "A friend.", "Where?", "In the city.")}])
    flags = ["--data.train", rows, "--train.epochs", 40, "--train.learning_rate", 1e-2]
    train(CAUSAL, folder / "run", "--model.name", llama, *flags)
    return folder / "run"


@pytest.fixture(scope="module")
def judge(llama, pairs, tmp_path_factory):
    train(REWARD, folder := tmp_path_factory.mktemp("judge"), "--model.name", llama, "--data.train", pairs)
    return folder


def generated(run, rows, folder, *flags, ranks=here):
    prompts = write_rows(folder / "prompts.jsonl", rows)
    ranks(CAUSAL, "generate", run, "--file", prompts, "--output", folder / "answers.jsonl", *SHORT, *flags)
    return read_rows(folder / "answers.jsonl")


def test_answers_depend_on_the_seed_and_not_on_ranks_or_batches(policy, judge, tmp_path, two_ranks, monkeypatch):
    def answers(*flags, **options):
        return [row["answers"] for row in generated(policy, PROMPTS, tmp_path, "--temperature", 2, *flags, **options)]

    eleven = answers("--n", 11)
    assert all(len(row) == 11 and len(set(row)) > 8 for row in eleven)
    assert answers("--n", 11, "--reward", judge, ranks=two_ranks) == eleven
    assert answers("--n", 11, "--seed", 1) != eleven
    monkeypatch.setattr(answering, "CPU_KEY_BYTES", 1)
    assert answers("--n", 3) == [row[:3] for row in eleven]


def test_scored_answers_feed_select_and_rankings(policy, judge, llama, tmp_path):
    rows = generated(policy, PROMPTS, tmp_path, "--n", 4, "--temperature", 2, "--reward", judge)
    model, output = RewardModel.load(judge), tmp_path / "answers.jsonl"
    for given, row in zip(PROMPTS, rows, strict=True):
        assert row.keys() - {"unfinished"} == {*given, "answers", "scores", "best"} and row.items() >= given.items()
        assert row["scores"] == pytest.approx(model.score(row["prompt"], row["answers"]), abs=1e-4)
        assert row["scores"][row["best"]] == max(row["scores"])
    here(REWARD, "select", judge, output, "--count", 2, "--output", tmp_path / "next.jsonl")
    assert len(read_rows(tmp_path / "next.jsonl")) == 2
    assert train(REWARD, tmp_path / "rm", "--model.name", llama, "--data.train", output)["data"]["rows_used"] == 5


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Who?"},
        {"text": "Who?"},
        {"messages": turns("Who?")},
        {"messages": turns("Who?", "Nobody.")},
        {"prompt": "Who?", "chosen": "Me.", "rejected": "You."},
        {"prompt": "Who?", "answers": ["Me.", "You."], "scores": [1, 0], "best": 0},
        {"chosen": "\n\nHuman: Who?\n\nAssistant: Me.", "rejected": "\n\nHuman: Who?\n\nAssistant: You."},
    ],
)
def test_any_row_is_answered_and_then_read_as_that_question_with_the_new_answers(row, policy, judge, tmp_path):
    (written,) = generated(policy, [row], tmp_path, "--max_new_tokens", 20)
    assert written["answers"] == ["A friend."] and not written.keys() & {"scores", "best", "unfinished"}
    assert all(written.get(f"input_{name}", written.get(name)) == value for name, value in row.items())
    here(REWARD, "score", judge, tmp_path / "answers.jsonl", "--output", tmp_path / "scored.jsonl")
    expected = RewardModel.load(judge).score("Who?", ["A friend."])
    assert read_rows(tmp_path / "scored.jsonl")[0]["scores"] == pytest.approx(expected, abs=1e-4)


def test_broken_rows_stop_before_any_work_or_are_marked(policy, tmp_path, capsys):
    rows = [{"prompt": "Who?"}, {"prompt": "bread " * 300}, {"prompt": None}]
    with pytest.raises(UserError, match="line 2: the prompt has .* 256 positions"):
        generated(policy, rows, tmp_path)
    assert not (tmp_path / "answers.jsonl").exists()
    written = generated(policy, rows, tmp_path, "--data.skip_broken", "--max_new_tokens", 1)
    assert ["error" in row for row in written] == [False, True, True] and written[0]["unfinished"] == [0]
    assert "2 rows are broken" in capsys.readouterr().out
    for mistake, (given, *flags) in {
        "prompt=COLUMN": ([{"ask": "Who?"}],),
        "would be the same": (rows, "--n", 2, "--temperature", 0),
        "would replace": (rows, "--output", tmp_path / "prompts.jsonl"),
        "is a causal_lm run": (rows, "--reward", policy),
    }.items():
        with pytest.raises(UserError, match=mistake):
            generated(policy, given, tmp_path, *flags)


def test_a_chat_remembers_until_it_is_told_to_forget(policy, judge, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Who?\nWhere?\n/new\n\nWho?\n"))
    here(CAUSAL, "generate", policy)
    assert capsys.readouterr().out.splitlines() == ["A friend.", "In the city.", "A friend."]
    here(CAUSAL, "generate", policy, "--prompt", "Who?", "--n", 2, "--reward", judge, *SHORT)
    assert capsys.readouterr().out.count(", the best") == 1


@pytest.mark.parametrize("flags", [(), ("--model.quantization", "8bit"), ("--model.tuning", "full")])
def test_half_precision_generates_with_the_weights_that_training_saw(flags, llama, tmp_path, monkeypatch):
    run, half, seen = tmp_path / "run", ("--precision", "bf16"), []
    train(CAUSAL, run, "--model.name", llama, "--data.text", "A dog barks.", "--train.epochs", 2, *half, *flags)
    saved, decode = SavedModel.of(run, LanguageRecord), answering.decode
    trained = saved.backbone(saved.spec(saved.base(tmp_path)), torch.device("cpu"))

    def watched(backbone, prompts, *rest):
        seen.append([model(model.collate(prompts, [[-1]])) for model in (backbone, trained)])
        assert all(projection.adapter for projection in backbone.projections.values())
        decode(backbone, prompts, *rest)

    monkeypatch.setattr(answering, "decode", watched)
    here(CAUSAL, "generate", run, "--prompt", "A dog", "--n", 2, *SHORT, *half)
    assert torch.equal(*seen[0])


def test_a_language_run_of_another_recipe_opens(policy, tmp_path, capsys):
    description = shutil.copytree(policy, tmp_path / "run") / "model/model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"recipe": "dpo"}))
    here(CAUSAL, "generate", tmp_path / "run", "--prompt", "Who?")
    assert capsys.readouterr().out == "A friend.\n"


def test_scored_answers_feed_the_causal_recipe_and_dpo(policy, judge, llama, tmp_path):
    rows = generated(policy, PROMPTS, tmp_path, "--n", 3, "--temperature", 2, "--reward", judge)
    best = [{"prompt": row["prompt"], "completion": row["answers"][row["best"]]} for row in rows]
    files = {"written": tmp_path / "answers.jsonl", "plain": write_rows(tmp_path / "best.jsonl", best)}
    for name, file in files.items():
        train(CAUSAL, tmp_path / name, "--model.name", llama, "--data.train", file, "--train.max_steps", 1)
    assert any(row["best"] for row in rows) and losses(tmp_path / "written") == losses(tmp_path / "plain")
    flags = ["--model.init_from", policy, "--data.train", files["written"], "--train.max_steps", 1]
    assert train("recipes.dpo", tmp_path / "dpo", *flags)["data"]["rows_used"] == 5
    here("recipes.dpo", "generate", tmp_path / "dpo", "--prompt", "Who?", "--reward", judge, *SHORT)
    here("recipes.dpo", "export", tmp_path / "dpo", tmp_path / "export")
    assert "tags: [dpo]" in (tmp_path / "export/README.md").read_text()
