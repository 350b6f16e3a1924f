"""Rows that workers encode come out as one process gives them, broken and skipped ones included."""

import random

import pytest
from helpers import REWARD, here, read_rows, sentence, train, write_rows
from tiny_models import build_tokenizer

from launcher.errors import UserError
from recipes.causal_lm.data.corpus import prepare_corpus
from recipes.causal_lm.data.load import find_text
from recipes.causal_lm.settings import DocumentSettings
from recipes.common.data.sources import find_sources
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.prepare import ROWS_PER_CHUNK, prepare
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.text.encoder import Encoder

ENCODER, COUNT = Encoder(build_tokenizer()), 4 * ROWS_PER_CHUNK
TOO_LONG, NO_SIDE, EQUAL_SIDES = 600, 900, 700  # the rows' numbers


@pytest.fixture
def alike(monkeypatch, workers_at_once, tmp_path):
    """The result of compute(folder), which must be the same with and without workers."""

    def check(compute):
        on_workers = compute(tmp_path / "workers")
        monkeypatch.delenv("RAYON_NUM_THREADS")
        assert on_workers == compute(tmp_path / "alone")
        return on_workers

    return check


@pytest.fixture
def flawed_pairs(tmp_path):
    rng = random.Random(0)
    rows = [{name: f"{name[0]} {sentence(rng)}" for name in ("prompt", "chosen", "rejected")} for _ in range(COUNT)]
    rows[TOO_LONG - 1]["prompt"] *= 200
    rows[EQUAL_SIDES - 1]["rejected"] = rows[EQUAL_SIDES - 1]["chosen"]
    rows[NO_SIDE - 1]["chosen"] = None
    return write_rows(tmp_path / "pairs.jsonl", rows)


def content(arrays):
    return {name: column.tobytes() for name, column in arrays.columns.items()}, arrays.facts


def prepared(path, cache, **settings):
    rows = RowEncoder(ENCODER, 200, 500, "none")
    return content(prepare(find_sources([str(path)]), FeedbackSettings(**settings), rows, cache).arrays)


def test_pairs(alike, flawed_pairs):
    _, facts = alike(lambda cache: prepared(flawed_pairs, cache, skip_broken=True))
    assert [row.line for row in facts.skipped] == [TOO_LONG, EQUAL_SIDES, NO_SIDE]


def test_the_first_broken_pair_is_the_one_reported(workers_at_once, flawed_pairs, tmp_path):
    with pytest.raises(UserError, match=f"line {TOO_LONG}: it has"):
        prepared(flawed_pairs, tmp_path)


def test_conversations_among_texts(alike, tmp_path):
    rng = random.Random(0)
    turns = ([{"role": role, "content": sentence(rng)} for role in ("user", "assistant") * 3] for _ in range(400))
    rows = [{"messages": messages} for messages in turns]
    rows[149]["messages"], rows[169]["messages"] = rows[149]["messages"][:1], [7]
    files = [rows[:200], [{"text": "water"}], rows[200:]]
    sources = find_text([str(write_rows(tmp_path / f"{n}.jsonl", part)) for n, part in enumerate(files)], "train")
    settings = DocumentSettings(skip_broken=True)
    _, facts = alike(lambda cache: content(prepare_corpus(sources, settings, ENCODER, cache)))
    assert [(row.line, row.reason) for row in facts.skipped] == [(150, "no answer"), (170, "broken")]


def test_score(alike, llama, pairs, flawed_pairs, tmp_path):
    train(REWARD, run := tmp_path / "run", "--model.name", llama, "--data.train", pairs, "--model.layer", 1)

    def scored(path):
        here(REWARD, "score", run, flawed_pairs, "--data.skip_broken", "--output", path.with_suffix(".jsonl"))
        return read_rows(path.with_suffix(".jsonl"))

    rows = alike(scored)
    assert len(rows) == COUNT and [n for n, row in enumerate(rows, 1) if "error" in row] == [NO_SIDE]
