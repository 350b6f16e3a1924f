"""What is trained of a conversation is what the model would have written itself, under any template."""

import json
import random
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from chat_templates import TEMPLATES, WEATHER, assistant, call, encoder_like, result, user
from helpers import CAUSAL, here, train, write_rows
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import build_model, build_tokenizer
from tokenizers import AddedToken

from recipes.causal_lm.data.answers import AnswerFinder
from recipes.causal_lm.data.corpus import prepare_corpus
from recipes.causal_lm.data.documents import PIECE_CHARACTERS
from recipes.causal_lm.data.load import find_text, load_data, marked, whole_blocks
from recipes.causal_lm.data.windows import windows
from recipes.causal_lm.settings import CausalSettings, DocumentSettings
from recipes.causal_lm.task import collate, summed_loss
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec
from recipes.common.packing.trees import tree_size
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat

ENCODER = Encoder(build_tokenizer())
FAMILIES = pytest.mark.parametrize("family", TEMPLATES)


@pytest.fixture
def corpus_of(tmp_path):
    def read(rows, encoder=ENCODER, **settings):
        path = write_rows(tmp_path / "a.jsonl", rows) if isinstance(rows, list) else rows
        return prepare_corpus(find_text([str(path)], "train"), DocumentSettings(**settings), encoder, tmp_path)

    return read


@pytest.fixture
def shown(corpus_of):
    """Every branch, with its targets between ⟦ and ⟧."""

    def read(rows, family):
        encoder = encoder_like(family)
        blocks = whole_blocks(corpus_of(rows, encoder), 2000, 0)
        return [text for number in range(len(blocks)) for text in marked(blocks[number:], encoder)]

    return read


def trained(branches):
    return re.findall("⟦(.*?)⟧", "".join(branches))


FIRST_ANSWER = {
    "llama3": r"<think>\nR1\n</think>\n\nA1<|eot|>",
    "qwen3": "<think>R1</think>A1<|eot|>",
    "mistral": r" <think>\nR1\n</think>\n\nA1</s>",
    "gemma3": r" <think>\nR1\n</think>\n\nA1<|eot|>",
    "gemma4": "<|thought|>R1<|done|>A1<|eot|>",
    "gpt-oss": "<|thought|>R1<|eot|><|im|>assistant<|final|>A1</s>",
    "glm": "<think>R1</think>A1<|user|>",
    "deepseek-r1": r"<think>\nR1\n</think>\n\nA1</s>",
}


@FAMILIES
@pytest.mark.parametrize("spelling", ["reasoning_content", "reasoning", "thinking", "tags", "parts"])
def test_each_turns_reasoning_is_trained_with_its_opening_tag(shown, family, spelling):
    def answer(n):
        parts = [{"type": "thinking", "thinking": f"R{n}"}, {"type": "text", "text": f"A{n}"}]
        content = {"tags": f"<think>\nR{n}\n</think>\n\nA{n}", "parts": parts}.get(spelling)
        return assistant(content) if content else assistant(f"A{n}", **{spelling: f"R{n}"})

    branches = shown([{"messages": [turn for n in (1, 2, 3) for turn in (user(f"Q{n}"), answer(n))]}], family)
    assert trained(branches) == [FIRST_ANSWER[family].replace("1", n) for n in "123"]
    drops_earlier = family not in ("llama3", "mistral", "gemma3")
    assert (len(branches), "R1" in branches[-1], "A1" in branches[-1]) == (
        1 + 2 * drops_earlier,
        not drops_earlier,
        True,
    )


def sharegpt(**turns):
    return [{"from": speaker, "value": value} for speaker, value in turns.items()]


CALLED = json.dumps({"name": "weather", "arguments": {"town": "Köln"}})
TOOL_CHATS = {
    "string arguments": {
        "tools": [{"type": "function", "function": WEATHER}],
        "messages": [
            user("Q"),
            assistant(None, tool_calls=[call("Köln", "c_1")]),
            result("RESULT", "c_1"),
            assistant("Wet"),
        ],
    },
    "function_call": {
        "functions": [WEATHER],
        "messages": [
            user("Q"),
            assistant("", function_call=call("Köln")["function"]),
            {"role": "function", "name": "weather", "content": "RESULT"},
            assistant("Wet"),
        ],
    },
    "sharegpt": {
        "tools": json.dumps([WEATHER]),
        "conversations": sharegpt(human="Q", function_call=CALLED, observation="RESULT", gpt="Wet"),
    },
    "no tools listed": {"conversations": sharegpt(human="Q", function_call=CALLED, observation="RESULT", gpt="Wet")},
    "several calls, with text and reasoning": {
        "system": "SYSTEM",
        "tools": [WEATHER],
        "messages": [
            user("Q"),
            assistant("Looking", reasoning="Pondering", tool_calls=[call("Köln", "a"), call("Lyon", "b")]),
            result("RESULT", "a"),
            result({"sky": "RESULT"}, "b"),
            assistant("Wet"),
            user("Q"),
            assistant(None, tool_calls=[call("Bonn"), call("Metz")]),
            result("RESULT"),
            result("RESULT"),
            assistant("Dry"),
        ],
    },
}


@FAMILIES
@pytest.mark.parametrize("name", TOOL_CHATS)
def test_each_call_is_trained_once_unescaped_and_no_result_is(shown, family, name):
    row = TOOL_CHATS[name]
    branches, spelled = shown([row], family), json.dumps(row)
    targets = "".join(trained(branches))
    for word in ["Köln", *re.findall("Lyon|Bonn|Metz|Looking|Pondering|Wet|Dry", spelled)]:
        assert targets.count(word) == 1, word
    assert not re.search(r'RESULT|SYSTEM|Q|Of a town|\\"|\\u00', targets)
    assert branches[-1].count("RESULT") == spelled.count("RESULT")
    assert ("Of a town" in branches[-1]) == ("Of a town" in spelled)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("mistral", '<|calls|>{"name": "weather", "arguments": {"town": "Köln"}}</s>'),
        ("gemma4", "<|calls|>weather town=Köln<|result|>"),
        ("gpt-oss", ' to {"name": "weather", "arguments": {"town": "Köln"}}<|call|>'),
        ("glm", "<think></think><call>weather town=Köln</call><|result|>"),
        ("deepseek-r1", '<|calls|>weather{"town": "Köln"}</s>'),
    ],
)
def test_a_call_takes_the_templates_own_form_and_end_token(shown, family, written):
    assert trained(shown([TOOL_CHATS["function_call"]], family))[0] == written


def test_the_keys_that_parquet_fills_in_reach_no_template(shown, tmp_path):
    def row(key):
        tool = {"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}
        calls = [{"function": {"name": "f", "arguments": {key: "x"}}}]
        return {"tools": [tool], "messages": [user("Q"), assistant("", tool_calls=calls), result("R"), assistant("A")]}

    rows = [row("town"), row("day")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert shown(tmp_path / "a.parquet", "qwen3") == shown(rows, "qwen3")


@FAMILIES
def test_a_masked_turn_is_context_only(shown, family):
    flags = [{"loss": False}, {"train": False}, {"step_loss_mask": 0}, {"weight": 0}, {"masked": True}]
    rows = [
        {"messages": [user("Q"), assistant("Wrong", **flag), user("Q"), assistant("Right", loss=True)]}
        for flag in flags
    ]
    branches = shown(rows, family)
    assert [("Right" in text, "Wrong" in text) for text in trained(branches)] == [(True, False)] * len(rows)
    assert all("Wrong" in branch for branch in branches)


EXCHANGES = [
    [user("Why?"), assistant("So.")],
    [user(" How? "), assistant(" Thus.\n")],
    [user("Sure?"), assistant("<think>\nHm.\n</think>\n\nYes.")],
    [user("Sum?"), assistant("Wrong.") | {"weight": 0}],
]


@FAMILIES
def test_the_way_for_long_conversations_finds_what_turn_by_turn_finds(family, monkeypatch):
    finder, rng = AnswerFinder(encoder_like(family)), random.Random(0)

    def found(chat, few_answers):
        monkeypatch.setattr("recipes.causal_lm.data.answers.FEW_ANSWERS", few_answers)
        return [(b.ids.tolist(), b.is_target.tolist(), b.opening, b.size) for b in finder.branches(chat)]

    for _ in range(20):
        chat = Chat([turn for exchange in rng.choices(EXCHANGES, k=rng.randint(2, 8)) for turn in exchange])
        assert found(chat, 0) == found(chat, 100)


def test_each_conversation_has_its_own_opening():
    finder = AnswerFinder(encoder := encoder_like("llama3"))
    for system in ("Be brief.", "Be brief.", "Answer at great length."):
        (branch,) = finder.branches(Chat([{"role": "system", "content": system}, user("Why?"), assistant("So.")]))
        assert system in encoder.decode(branch.ids[: branch.opening])
        assert encoder.decode(branch.ids[branch.opening :]).startswith("Why?")


def test_a_template_that_keeps_its_turns_is_rendered_in_linear_time(monkeypatch):
    encoder, rendered = encoder_like("llama3"), []
    apply = encoder.tokenizer.apply_chat_template
    monkeypatch.setattr(
        encoder.tokenizer, "apply_chat_template", lambda turns, **k: rendered.append(len(turns)) or apply(turns, **k)
    )
    (branch,) = AnswerFinder(encoder).branches(Chat([t for n in range(200) for t in (user("Q"), assistant(f"A{n}"))]))
    assert encoder.decode(branch.ids[branch.is_target]) == "".join(f"A{n}<|eot|>" for n in range(200))
    assert sum(rendered) < 10 * 400


@pytest.mark.parametrize("metaspace", [False, True])
def test_a_header_that_swallows_spaces_is_no_target(metaspace):
    tokenizer = build_tokenizer(TEMPLATES["llama3"].replace(" | trim", ""), metaspace)
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("head", "body", "eot")])
    encoder = Encoder(tokenizer)
    (branch,) = AnswerFinder(encoder).branches(Chat([user("why"), assistant(" so"), user("how"), assistant("thus")]))
    assert encoder.decode(branch.ids[branch.is_target]) == "so<|eot|>thus<|eot|>"


def test_disliked_answers_are_counted_and_not_trained(corpus_of):
    def targets(rows, **settings):
        corpus = corpus_of(rows, **settings)
        return ENCODER.decode(corpus["tokens"][corpus["is_target"]]), [row.reason for row in corpus.facts.skipped]

    rows = [{"prompt": "Q", "completion": "good", "label": True}, {"prompt": "Q", "completion": "bad", "label": False}]
    assert targets(rows * 4) == ("good</s>" * 4, ["disliked"] * 4)
    assert targets([{"messages": [user("Q"), assistant(r["completion"])], "liked": r["label"]} for r in rows]) == (
        "good</s>",
        ["disliked"],
    )
    assert targets(rows, keep_disliked=True) == ("good</s>bad</s>", [])
    assert targets([rows[0] | {"label": 0}, rows[1] | {"label": 3}]) == ("good</s>bad</s>", [])
    assert targets([{"text": "a review", "label": 0}]) == ("a review</s>", [])


def test_only_a_rendered_conversation_keeps_its_special_tokens(corpus_of):
    rendered = ENCODER.render(Chat([user("Q"), assistant("A")]))
    across_pieces = "a " * (PIECE_CHARACTERS // 2 - 1) + "</s> b"
    texts = ["one </s> two <|turn|>", "<s>framed</s>", across_pieces, rendered]
    corpus = corpus_of([{"text": text} for text in texts])
    documents = np.split(corpus["tokens"], np.cumsum(corpus["length"])[:-1])
    assert [np.bincount(ids)[:3].tolist() for ids in documents] == [[1, 1, 0]] * 3 + [[1, 3, 2]]
    assert ENCODER.decode(documents[0]) == f"<s>{texts[0]}</s>"
    assert (corpus.facts.spelled_tokens, corpus["bytes"][0]) == (3, len(texts[0]))


@given(st.integers(1, 60), st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1), st.integers(2, 90))
def test_windows_hold_each_answer_once_behind_its_question(opening, turns, length):
    is_target = np.concatenate([np.zeros(opening, bool), *(np.arange(q + a) >= q for q, a in turns)])
    begins, counts = np.flatnonzero(np.diff(is_target.astype(int)) == 1) + 1, np.zeros(len(is_target), int)
    for head, start, first, stop in windows(is_target, opening, 1, length):
        assert head + stop - 1 - start <= length and head <= start < first < stop and first in begins
        assert start == 0 or head >= min(opening, length // 2)
        counts[first:stop] += is_target[first:stop]
    assert counts.max() == 1
    for begin, (_, answer) in zip(begins, turns, strict=True):
        assert counts[begin] and (counts[begin : begin + answer].all() or answer > 3 * length // 8)


LONG = {"system": "Be brief.", "messages": [user("old " * 500 + "Why?"), assistant("Because " * 20 + "so.")]}


def test_a_chat_stays_whole_by_default_and_loses_only_context_beyond_the_limit(tmp_path):
    def load(limit, **data):
        data["train"] = str(write_rows(tmp_path / "a.jsonl", [LONG]))
        return load_data(CausalSettings(data=data, cache_dir=tmp_path), ENCODER, 100, limit, True)

    whole = load(8192)
    assert (len(whole.train), whole.counts["first_cut"]) == (1, None) and whole.train.lengths[0] > 1024
    for short in (load(200), load(200, truncation="left")):
        (text,), counts = marked(short.train, ENCODER), short.counts
        assert text.startswith(r"<s><|turn|>system\nBe brief.</s>\n<|turn|>user\n")
        assert text.endswith(rf"Why?</s>\n<|turn|>assistant\n⟦{LONG['messages'][1]['content']}</s>⟧")
        assert (counts["chats_shortened"], counts["tokens_cut"], short.train.lengths.tolist()) == (1, 0, [200])
        assert counts["tokens_read"] - counts["tokens_context_cut"] == 201 and "line 1" in counts["first_cut"]


def test_a_chats_branches_are_one_tree_with_the_same_loss_and_on_one_side(corpus_of, tmp_path):
    encoder = encoder_like("qwen3")
    turns = [turn for n in range(3) for turn in (user(f"Question {n}"), assistant(f"A{n}", reasoning=f"R{n}"))]
    corpus = corpus_of([{"messages": turns}, {"messages": turns[:4]}], encoder)
    apart, trees = whole_blocks(corpus, 200, 0), whole_blocks(corpus, 200, 0, trees=True)
    assert (len(apart), len(trees), trees.target_bytes(encoder)) == (5, 2, apart.target_bytes(encoder))
    assert trees.lengths.tolist() == [tree_size(trees[n : n + 1].unpack()[0]) for n in (0, 1)]
    assert whole_blocks(corpus, trees.lengths[0] - 1, 0, trees=True).branches.tolist() == [2, 1, 2]
    base = find_base_model(str(build_model(tmp_path / "model", "llama")), None, tmp_path)
    spec = BackboneSpec(base, "fp32", "frozen", language_model=True, vocabulary=len(encoder.tokenizer))
    backbone = Backbone(spec, torch.device("cpu"))
    each = sum(summed_loss(backbone, *collate(backbone, apart[n : n + 1])) for n in range(5))
    assert summed_loss(backbone, *collate(backbone, trees)).item() == pytest.approx(each.item(), rel=1e-5)
    settings = CausalSettings(data={"train": str(tmp_path / "a.jsonl"), "validation": "0.1"}, cache_dir=tmp_path)
    data = load_data(settings, encoder, 200, 200, True)
    assert (data.train.branches.tolist(), data.validation.branches.tolist(), data.counts["documents"]) == ([3], [2], 2)


def test_a_run_shows_what_is_trained_and_says_what_is_cut(llama, tmp_path, capsys):
    rows = [{"messages": [user("Q") | {"name": "Ann"}, assistant("A", refusal="No")]}, LONG]
    flags = ["--model.name", llama, "--data.train", write_rows(tmp_path / "a.jsonl", rows)]
    here(CAUSAL, *flags, "--dry_run")
    output = " ".join(capsys.readouterr().out.split())
    assert r"<|turn|>assistant\n⟦A</s>⟧" in output and "not used: assistant.refusal, user.name" in output
    assert "1 conversation(s) are longer" in output and "Nothing is cut" not in output
    counts = train(CAUSAL, tmp_path / "run", *flags, "--train.epochs", 1)["data"]
    assert (counts["block_length"], counts["chats_shortened"], counts["tokens_cut"]) == (256, 1, 0)
