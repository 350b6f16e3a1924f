"""DPO and KTO against TRL on the same batch, and as runs."""

import json
import random
import shutil

import datasets
import numpy as np
import pytest
import torch
from helpers import CAUSAL, Ranks, assert_same_weights, here, losses, planted, read_rows, summary, train, write_rows
from tiny_models import build_tokenizer
from transformers import AutoModelForCausalLM

from launcher import run_folder
from launcher.runtime.passes import PassRunner
from recipes.common.data.sources import find_sources
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec
from recipes.common.rewards.answers import Answers
from recipes.common.text.encoder import Encoder
from recipes.dpo.settings import DpoLossSettings
from recipes.dpo.task import DpoTask

DPO, CPU = "recipes.dpo", torch.device("cpu")
ROWS = RowEncoder(Encoder(build_tokenizer()), 256, 500)


def turn(role, content):
    return [{"role": role, "content": content}]


def examples_of(rows, folder):
    return prepare(find_sources([str(write_rows(folder / "a.jsonl", rows))]), FeedbackSettings(), ROWS, folder)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"kind": "ipo"}, {"loss_type": "ipo"}),
        ({"length_normalized": True, "beta": 2}, {"loss_type": "sigmoid_norm", "beta": 2}),
        ({"likelihood": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ({"liked_weight": 1.5}, {"desirable_weight": 1.5}),
    ],
)
def test_losses_and_gradients_equal_trls(ours, theirs, llama, tiny, pairs, tmp_path):
    import trl

    is_kto, rows = "liked_weight" in ours, []
    for number, row in enumerate(read_rows(pairs)[:6]):
        sides = {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
        thumbs = {"completion": sides["chosen"], "label": number % 3 > 0}
        rows.append({"prompt": turn("user", row["prompt"])} | (thumbs if is_kto else sides))
    policy, reference = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    for weight in policy.parameters():
        weight.data *= 0.9  # it moves towards even odds, which makes KTO's divergence positive
    config, kind = (trl.KTOConfig, trl.KTOTrainer) if is_kto else (trl.DPOConfig, trl.DPOTrainer)
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    arguments = config(str(tmp_path), per_device_train_batch_size=6, **plain, **theirs)
    data, tokenizer = datasets.Dataset.from_list(rows), build_tokenizer(pad_token="</s>")
    trainer = kind(policy, ref_model=reference, args=arguments, train_dataset=data, processing_class=tokenizer)
    rows = trainer.train_dataset.select_columns(list(rows[0])).to_list()  # in the order that TRL has put them

    spec = BackboneSpec(find_base_model(str(llama), None, tmp_path), "fp32", "full", language_model=True)
    backbone, everything = Backbone(spec, CPU), np.arange(6)
    task = DpoTask(
        examples := examples_of(rows, tmp_path), Answers(ROWS), DpoLossSettings(**ours), backbone, PassRunner(CPU)
    )
    with torch.no_grad():
        task.take_references(
            lambda texts: task.answers.collate(backbone, texts.ids, texts.starts).log_likelihoods(backbone).numpy(),
            *(everything, examples[:0], examples[:0]),
        )
    backbone.model.load_state_dict(policy.state_dict())
    task.begin_step(everything)
    loss = sum(task.loss(task.collate(part))["loss"][0] for part in np.split(everything, [2])) / 6

    expected = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and (task.divergence > 0) == is_kto
    got, wanted = (
        torch.cat([g.flatten() for g in torch.autograd.grad(total, list(model.parameters()))])
        for total, model in ((loss, backbone), (expected, policy))
    )
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


def test_only_answers_count_where_conversations_part_early(tmp_path):
    def side(first, last):
        return turn("user", "q") + turn("assistant", first) + turn("user", "r") + turn("assistant", last)

    rows = [
        {"chosen": side("a b", "c"), "rejected": side("a d", "e")},
        {"chosen": side("a", "c"), "rejected": side("a", "e")},
    ]
    examples, answers = examples_of([*rows, {"chosen": "x y z", "rejected": "x y w"}], tmp_path), Answers(ROWS)
    texts = zip(examples.texts(), answers.starts(examples), strict=True)
    found = [ROWS.encoder.decode(ids[answers.positions(ids, start)]).strip() for ids, start in texts]
    assert found == ["a b</s>c</s>", "a d</s>e</s>", "c</s>", "e</s>", "z</s>", "w</s>"]


@pytest.mark.parametrize("kind", ["pairs", "rankings", "thumbs", "ratings", "steps"])
def test_every_kind_of_feedback_is_learned(kind, llama, tmp_path):
    rng = random.Random(0)
    data = write_rows(tmp_path / "data.jsonl", [planted(kind, rng) for _ in range(120)])
    flags = ["--model.name", llama, "--data.train", data, "--data.validation", 0.25, "--train.learning_rate", 3e-3]
    assert train(DPO, tmp_path / "run", *flags, "--train.epochs", 3)["metrics"]["validation/accuracy_low"] > 0.5


def test_ranks_resuming_and_the_cache_change_nothing(llama, pairs, tmp_path, two_ranks):
    thumbs = write_rows(tmp_path / "b.jsonl", [planted("thumbs", random.Random(n)) for n in range(20)])
    flags = ["--model.name", llama, "--data.train", pairs, thumbs, "--train.max_steps", 4, "--train.save_every", 2]
    flags += ["--train.learning_rate", 3e-3, "--loss.likelihood", 0.1, "--cache_dir", tmp_path / "cache"]
    first = train(DPO, tmp_path / "one", *flags)
    second = train(DPO, tmp_path / "two", *flags, "--train.micro_batch_tokens", 150, ranks=two_ranks)
    assert first["data"]["texts_computed"] > 0 == second["data"]["texts_computed"]
    shutil.copytree(
        tmp_path / "one", resumed := tmp_path / "resumed", ignore=shutil.ignore_patterns("model", "step-*4")
    )
    run_folder.write_summary(resumed, summary(resumed) | {"status": "running"})
    train(DPO, resumed, *flags, "--resume", "--cache_dir", tmp_path / "empty")
    for other in ("two", "resumed"):
        assert losses(tmp_path / other) == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
        assert_same_weights(tmp_path / "one", tmp_path / other, 5e-3)


def test_it_starts_from_a_causal_run_and_is_measured_against_that(llama, pairs, tmp_path):
    shared = ["--data.train", pairs, "--train.learning_rate", 3e-3, "--train.max_steps", 3]
    train(CAUSAL, tmp_path / "sft", "--model.name", llama, *shared, "--data.columns", "completion=chosen")
    seen = train(DPO, tmp_path / "dpo", "--model.init_from", tmp_path / "sft", *shared, "--data.validation", pairs)
    assert losses(tmp_path / "dpo")[0] == pytest.approx(np.log(2), abs=1e-5)
    here(DPO, "evaluate", tmp_path / "dpo", pairs, "--output", tmp_path / "a.json", "--cache_dir", tmp_path / "empty")
    assert json.loads((tmp_path / "a.json").read_text())["loss"] == pytest.approx(
        seen["metrics"]["validation/loss"], abs=1e-4
    )


def test_sharded_ranks_equal_one(tiny, pairs, tmp_path):
    thumbs = write_rows(tmp_path / "b.jsonl", [planted("thumbs", random.Random(n)) for n in range(9)])
    shared = ["--model.name", tiny("llama", hidden=64), "--data.train", pairs, thumbs, "--train.max_steps", 3]
    with Ranks(processes=2, shard=True) as sharded:
        for name, value in (("tuning", "full"), ("quantization", "4bit")):
            flags, folder = [*shared, f"--model.{name}", value, "--train.learning_rate", 1e-3], tmp_path / name
            train(DPO, folder / "sharded", *flags, "--cache_dir", folder / "cache", ranks=sharded)
            train(DPO, folder / "one", *flags)
            assert losses(folder / "sharded") == pytest.approx(losses(folder / "one"), abs=1e-4)
