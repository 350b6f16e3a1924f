"""Every token is a target once, the loss is the plain one, and the model can be used."""

import json

import numpy as np
import pytest
import torch
from helpers import CAUSAL, REWARD, here, losses, train, write_rows
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from tiny_models import build_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.errors import UserError
from recipes.causal_lm.data import blocks as block_module
from recipes.causal_lm.data.chunks import chunks, tokenize_chunks
from recipes.causal_lm.data.corpus import prepare_corpus
from recipes.causal_lm.data.load import SAMPLE, find_text, read_corpus, whole_blocks
from recipes.causal_lm.settings import DocumentSettings
from recipes.causal_lm.task import collate, summed_loss
from recipes.common.data import sources as source_module
from recipes.common.fused import cross_entropy as loss
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec
from recipes.common.text.encoder import Encoder

ENCODER = Encoder(build_tokenizer())
SENTENCE = "A dog jumps over the wall"
GERMAN = "Größere Vögel fliegen über die Straße.\n\n»Schön«, sagte er.\nEnde\n"


@pytest.fixture
def targets_of(tmp_path):
    def read(name, **settings):
        corpus = read_corpus(
            find_text([str(name)], "train"), "train", DocumentSettings(**settings), ENCODER, tmp_path / "cache"
        )
        return ENCODER.decode(whole_blocks(corpus, 16, 0).unpack()[2])

    return read


@given(st.text(min_size=1, max_size=80).filter(str.strip), st.integers(2, 40), st.data())
def test_the_targets_put_together_are_the_texts_tokens(tmp_path_factory, text, length, data):
    overlap = data.draw(st.integers(0, length - 1))
    corpus = prepare_corpus(text, DocumentSettings(), ENCODER, tmp_path_factory.getbasetemp())
    inputs, reads, targets = whole_blocks(corpus, length, overlap).unpack()
    expected = [*ENCODER.tokenizer.encode(text, add_special_tokens=False), ENCODER.end_id]
    assert targets.tolist() == expected
    assert np.concatenate([block[read] for block, read in zip(inputs, reads, strict=True)]).tolist() == [
        0,
        *expected[:-1],
    ]
    assert max(map(len, inputs)) <= length
    assert [read[0] for read in reads[1:]] == [overlap] * (len(reads) - 1)


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize(
    "text", [SAMPLE.read_text() * 4, "今日は天気" * 1500, "the" * 2500, ("a" + " " * 700) * 9], ids=range(4)
)
def test_chunks_give_the_whole_texts_tokens(text, metaspace):
    encoder = Encoder(build_tokenizer(metaspace=metaspace))
    parts = list(chunks((text[n : n + 500] for n in range(0, len(text), 500)), encoder, size=1500))
    assert len(parts) > 1
    assert np.concatenate(tokenize_chunks(parts, encoder)).tolist() == encoder.tokenize([text])[0].tolist()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_as_people_save_it(targets_of, tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(GERMAN.replace("\n", newline).encode(encoding))
    assert targets_of(tmp_path / "a.txt") == GERMAN + "</s>"


@pytest.mark.parametrize("text", ["é", "Grüße", "今日は", "«€»", "{}[]<>|~^°§±" * 9, "😀 " * 999, "x" + "天 " * 999])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_short_odd_and_sampled_files_keep_their_text(targets_of, tmp_path, text, encoding, monkeypatch):
    monkeypatch.setattr(source_module, "SAMPLE_BYTES", 2000)
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert targets_of(tmp_path / "a.txt") == text + "</s>"


def test_other_encodings_empty_and_binary_files(targets_of, tmp_path):
    japanese = "今日は天気がいいので、公園へ散歩に行きました。" * 3
    for data, cause in (
        (japanese.encode("shift_jis"), "--data.encoding"),
        (b" \n", "empty"),
        (bytes(range(256)), "binary"),
    ):
        (tmp_path / "a.txt").write_bytes(data)
        with pytest.raises(UserError, match=cause):
            targets_of(tmp_path / "a.txt")
    (tmp_path / "a.txt").write_bytes(japanese.encode("shift_jis"))
    assert targets_of(tmp_path / "a.txt", encoding="shift_jis") == japanese + "</s>"


def test_documents_are_files_paragraphs_lines_or_rows(targets_of, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.md").write_text("one\ntwo\n \n\nthree")
    write_rows(tmp_path / "notes/b.jsonl", [{"text": "four", "id": 1}])
    assert targets_of(tmp_path / "notes") == "one\ntwo\n \n\nthree</s>four</s>"
    assert targets_of(tmp_path / "notes", document="paragraph") == "one\ntwo</s>three</s>four</s>"
    assert targets_of(tmp_path / "notes/*.md", document="line") == "one</s>two</s>three</s>"


def test_chat_data_trains_on_answers_only(targets_of, tmp_path, monkeypatch):
    monkeypatch.setattr(block_module, "COUNTING_WINDOW", 7)
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["q", "a </s> b", "r", "c"], strict=True)
    ]
    assert targets_of(write_rows(tmp_path / "a.jsonl", [{"messages": turns}])) == "a </s> b</s>c</s>"
    assert targets_of(write_rows(tmp_path / "b.jsonl", [{"prompt": turns[:3], "completion": "d"}])) == "d</s>"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "gemma2"])
def test_loss_and_gradients_equal_the_plain_forward_pass(kind, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK_LOGITS", 1)
    sources = find_text([str(SAMPLE)], "train")
    corpus = read_corpus(sources, "train", DocumentSettings(document="paragraph"), ENCODER, tmp_path)
    blocks = whole_blocks(corpus, 50, 0)[:6]
    spec = BackboneSpec(find_base_model(str(tiny(kind)), None, tmp_path), "fp32", "full", language_model=True)
    backbone, plain = Backbone(spec, torch.device("cpu")), AutoModelForCausalLM.from_pretrained(tiny(kind))
    ours, theirs = summed_loss(backbone, *collate(backbone, blocks)), 0
    for start, stop in zip(blocks.start, blocks.stop, strict=True):
        ids = torch.tensor(corpus["tokens"][start:stop]).long()[None]
        theirs = theirs + plain(ids, labels=ids).loss * (stop - start - 1)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = [
        torch.cat([g.flatten() for g in torch.autograd.grad(total, list(m.parameters()))])
        for total, m in ((ours, backbone), (theirs, plain))
    ]
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()


def test_the_account_adds_up_and_padding_never_changes_the_loss(tiny, tmp_path):
    def run(name, *flags):
        base = ["--model.name", tiny("llama", pad_token="</s>"), "--data.max_length", 64, "--train.epochs", 1]
        return train(CAUSAL, tmp_path / name, *base, *flags)["data"]

    total = len(ENCODER.tokenize([SAMPLE.read_text()])[0]) + 1
    default = run("default")
    assert (default["tokens_read"], default["tokens_used"], default["tokens_padded"], default["first_cut"]) == (
        total,
        total,
        0,
        None,
    )
    for padding in ("longest", "max_length"):
        assert run(padding, "--data.padding", padding)["tokens_padded"] == -total % 64
        assert losses(tmp_path / padding) == pytest.approx(losses(tmp_path / "default"), abs=1e-5)
    for side, at in (("right", 64), ("left", total - 64)):
        cut = run(side, "--data.truncation", side)
        assert (cut["tokens_used"], cut["tokens_cut"]) == (64, total - 64)
        assert f"after token {at}" in cut["first_cut"]
    held = run("held", "--data.validation", 0.1)
    assert (held["tokens_used"], held["tokens_held_out"]) == (round(0.9 * total), total - round(0.9 * total))
    with pytest.raises(UserError, match="256 positions"):
        run("long", "--data.max_length", 257)


@pytest.mark.parametrize("eos_token", ["</s>", "<beyond the table>"])
def test_one_sentence_trains_on_two_ranks_and_is_generated(eos_token, tiny, tmp_path, two_ranks, capsys):
    flags = ["--model.name", tiny("llama", eos_token=eos_token), "--train.epochs", 60, "--train.learning_rate", 1e-2]
    metrics = train(CAUSAL, tmp_path / "run", "--data.text", SENTENCE, *flags, ranks=two_ranks)["metrics"]
    assert metrics["train/perplexity"] < 3 < metrics["train/perplexity_before"]
    capsys.readouterr()
    here(CAUSAL, "generate", tmp_path / "run", "--prompt", "A dog", "--compare", "--max_new_tokens", 30)
    tuned, base = capsys.readouterr().out.split("Base model:")
    assert tuned.split("\n")[1:] == [SENTENCE, "", ""]
    assert SENTENCE not in base
    here(CAUSAL, "generate", tmp_path / "run", "--prompt", "A dog", "--precision", "bf16")
    assert capsys.readouterr().out.strip() == SENTENCE


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("llama", []), ("gpt2", []), ("gpt2", ["--model.tuning", "full"]), ("llama", ["--model.quantization", "4bit"])],
)
def test_evaluate_and_the_export_give_the_trained_loss(kind, flags, tiny, tmp_path):
    (tmp_path / "a.txt").write_text(GERMAN)
    run, export = tmp_path / "run", tmp_path / "export"
    seen = train(CAUSAL, run, "--model.name", tiny(kind), "--data.train", tmp_path / "a.txt", *flags)["metrics"]
    assert seen["train/loss"] < seen["train/loss_before"]
    here(CAUSAL, "evaluate", run, tmp_path / "a.txt", "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["bits_per_byte"] == pytest.approx(
        seen["train/loss"] * report["tokens"] / np.log(2) / len(GERMAN.encode())
    )
    here(CAUSAL, "export", run, export)
    ids = AutoTokenizer.from_pretrained(export)(GERMAN + "</s>", return_tensors="pt").input_ids
    models = [AutoModelForCausalLM.from_pretrained(export)]
    models += (
        [] if flags else [PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny(kind)), run / "model")]
    )
    for model in models:
        assert model(ids, labels=ids).loss.item() == pytest.approx(seen["train/loss"], abs=1e-4)


def test_a_chat_export_is_a_base_for_the_reward_recipe(tiny, pairs, tmp_path):
    train(
        CAUSAL,
        tmp_path / "sft",
        "--model.name",
        tiny("llama", template=None),
        "--data.train",
        pairs,
        "--data.columns",
        "completion=chosen",
    )
    here(CAUSAL, "export", tmp_path / "sft", tmp_path / "export")
    assert (
        train(REWARD, tmp_path / "run", "--model.name", tmp_path / "export", "--data.train", pairs)["data"]["rows_used"]
        == 45
    )


def test_evaluate_never_replaces_a_file_that_it_reads(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for named in (tmp_path, tmp_path / "*.txt"):
        with pytest.raises(UserError, match="would replace"):
            here(CAUSAL, "evaluate", tmp_path / "run", named, "--output", tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"
