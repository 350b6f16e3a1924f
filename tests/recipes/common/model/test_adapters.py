"""What a run saves loads in plain peft and in plain transformers, with the same results."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CAUSAL, REWARD, train
from peft import PeftModel
from tiny_models import TEMPLATE, build_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from recipes.causal_lm.task import summed_loss
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec, with_end_token_trained
from recipes.common.model.saved import LanguageRecord, SavedModel, save_backbone
from recipes.common.text.encoder import Encoder
from recipes.reward import RewardModel

CPU, TEXT = torch.device("cpu"), np.array([0, 5, 2, 9, 40, 2, 7], np.int32)
IDS = torch.from_numpy(TEXT).long()[None]


def saved(base, folder, head=None, **shape):
    """A backbone with random trained weights, and the same as it loads from the folder."""
    spec = BackboneSpec(find_base_model(str(base), None, folder), "fp32", "lora", **shape)
    backbone = Backbone(spec, CPU)
    weights = {name: w.data.normal_(0, 0.05) for name, w in backbone.model.named_parameters() if w.requires_grad}
    save_backbone(folder, spec, Encoder(build_tokenizer()), weights, LanguageRecord(9, 0, False), head)
    model = SavedModel.of(folder, LanguageRecord)
    return backbone, model.backbone(model.spec(spec.base), CPU)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "mixtral"])
def test_a_reward_adapter_brings_its_head(kind, tiny, tmp_path):
    head = torch.randn(1, 32)
    stock = AutoModelForSequenceClassification.from_pretrained(tiny(kind), num_labels=1)
    backbones = saved(tiny(kind), tmp_path, head)
    expected = PeftModel.from_pretrained(stock, tmp_path).eval()(IDS).logits
    for backbone in backbones:
        torch.testing.assert_close(
            backbone(backbone.collate([TEXT], [np.array([6])])) @ head.T, expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("kind", ["llama", "gemma", "gemma2", "granite", "qwen3_moe"])
def test_an_end_tokens_rows_get_pefts_gradients_and_reach_the_export(kind, tiny, tmp_path):
    backbone, loaded = saved(tiny(kind), tmp_path, language_model=True, trained_tokens=(2,))
    plain = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny(kind)), tmp_path, is_trainable=True
    ).eval()
    merged = AutoModelForCausalLM.from_pretrained(tiny(kind))
    merged.load_state_dict(loaded.merged_state(torch.float32))
    ours = summed_loss(backbone, backbone.collate([TEXT[:-1]], [np.arange(6)]), IDS[0, 1:])
    theirs, exported = (
        F.cross_entropy(model(IDS).logits[0, :-1], IDS[0, 1:], reduction="sum") for model in (plain, merged)
    )
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5) == exported.item()
    gradients = [
        torch.autograd.grad(
            loss, [weight for name, weight in model.named_parameters() if word in name and weight.requires_grad]
        )
        for loss, model, word in ((ours, backbone, "trained_rows"), (theirs, plain, "tokens_delta"))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_only_an_end_token_that_the_model_does_not_know_is_trained(llama):
    spec = BackboneSpec(find_base_model(str(llama), None, llama), "fp32", "lora", language_model=True)
    assert [with_end_token_trained(spec, id_).trained_tokens for id_ in (1, 2)] == [(), (2,)]


def test_a_run_that_starts_from_trained_rows_goes_on_training_them(llama, tmp_path):
    (tmp_path / "chatml.jinja").write_text(TEMPLATE.replace("{{ eos_token }}", "<|turn|>"))
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    (tmp_path / "prose.txt").write_text("Some words. " * 20)
    flags = ["--model.name", llama, "--model.chat_template", tmp_path / "chatml.jinja"]
    train(CAUSAL, tmp_path / "a", *flags, "--data.train", tmp_path / "chats.jsonl")
    train(CAUSAL, tmp_path / "b", "--model.init_from", tmp_path / "a", "--data.train", tmp_path / "prose.txt")
    assert SavedModel.of(tmp_path / "b", LanguageRecord).record.backbone.trained_tokens == (2,)


@pytest.mark.parametrize(("kind", "layer"), [("llama", "last"), ("llama", 1), ("qwen3", 1)])
def test_a_reward_runs_adapter_scores_alike_in_plain_peft(kind, layer, tiny, pairs, tmp_path):
    flags = ["--model.head", "lora", "--train.max_steps", 3, "--train.learning_rate", 0.01, "--data.validation", "none"]
    train(REWARD, tmp_path, "--model.name", tiny(kind), "--model.layer", layer, "--data.train", pairs, *flags)
    stock = AutoModelForSequenceClassification.from_pretrained(tiny(kind), num_labels=1)
    plain, ours = PeftModel.from_pretrained(stock, tmp_path / "model"), RewardModel.load(tmp_path, "cpu")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "yes"}]
    ids = ours.rows.encoder.tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert plain(ids).logits.item() == pytest.approx(ours.score("Hi", ["yes"])[0], abs=1e-4) != 0
