"""A pass is made to fit, with the same result."""

import numpy as np
import pytest
import torch
from helpers import REWARD, assert_same_weights, losses, train, write_rows
from transformers import LlamaConfig

from launcher.errors import UserError
from launcher.launch.gpus import Gpu
from launcher.launch.plan import Plan
from launcher.settings.base import TrainSettings
from recipes.common.model import memory, placing
from recipes.common.model.backbone import Backbone, DividedBatch
from recipes.common.model.base_model import find_base_model
from recipes.common.model.fitting import Fitter
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec, load_model

CPU, GIB = torch.device("cpu"), 2**30


def card(gib):
    return Plan(gpus=(Gpu(0, "GPU-0", "Fake", int(gib * GIB), int(gib * GIB), 9),))


def ranking(prompt, answers, length):
    rng = np.random.default_rng(0)
    return [np.r_[np.full(prompt, 7), rng.integers(8, 500, length)].astype(np.int32) for _ in range(answers)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(folder)
    return BackboneSpec(find_base_model(str(folder), None, folder), "bf16", "lora")


def test_layers_are_recomputed_by_need_and_the_flag_wins(large):
    def fit(gib, texts, **flags):
        parts = memory.fitter(Footprint(large, card(gib), "adamw"), TrainSettings(**flags)).fit(texts)
        return len(parts), parts[0].recomputed

    assert fit(80, ranking(3000, 2, 100)) == (1, 0)
    assert fit(80, ranking(3000, 2, 100), gradient_checkpointing=True) == (1, 32)
    assert 0 < fit(24, ranking(3000, 2, 100))[1] < fit(20, ranking(3000, 2, 100))[1] < 32
    assert fit(24, ranking(2000, 16, 2000))[0] > 1
    parts, recomputed = fit(24, ranking(1000, 16, 200), gradient_checkpointing=False)
    assert parts > 1 and recomputed == 0


def test_a_load_counts_keys(large):
    workload = memory.Workload(np.array([3600, 3600]), np.array([3600, 33600]), None, None)
    alone, ranked = workload.loads(Footprint(large, card(80), "adamw"))
    assert (alone, ranked) == (3600, pytest.approx(3600 + 30000 / 28, rel=0.01))


def test_a_model_that_cannot_fit_is_told_what_would(large):
    with pytest.raises(UserError, match="would fit: --model.quantization 4bit; accelerate_configs/fsdp.yaml on 4"):
        memory.check_fits(Footprint(large, card(9), "adamw"))


def test_the_estimate_is_what_the_layers_keep(tiny):
    spec = BackboneSpec(find_base_model(str(folder := tiny("llama", hidden=64)), None, folder), "fp32", "lora")
    backbone, kept, texts = Backbone(spec, CPU), {}, ranking(0, 3, 200)
    own = {weight.data_ptr() for weight in backbone.parameters()}
    backbone.layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0].requires_grad_())

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone(backbone.collate(texts, [np.arange(200)] * 3))
    held = sum(size for address, size in kept.items() if address not in own)
    assert held <= Footprint(spec, Plan(), "adamw").activations(600, 600) < 1.6 * held


@pytest.mark.parametrize("padded", [False, True])
def test_a_divided_example_has_the_same_loss_and_gradients(llama, padded):
    spec = BackboneSpec(find_base_model(str(llama), None, llama), "fp32", "lora", padded=padded)
    backbone, texts = Backbone(spec, CPU), ranking(30, 7, 20)
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data.normal_(0, 0.05)

    def results():
        batch = backbone.collate(texts, [np.arange(49 - n % 3, 50) for n in range(7)])
        loss = (backbone(batch)[:, 0] * torch.arange(13)).logsumexp(0)
        return isinstance(batch, DividedBatch), [loss, *torch.autograd.grad(loss, weights)]

    was_divided, whole = results()
    backbone.fitter = Fitter(backbone.fitter.footprint, most_tokens=110, checkpointing=True)
    divided, parts = results()
    assert divided and not was_divided
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-4)


def test_running_out_of_memory_recomputes_then_divides_and_only_then_stops(llama, tmp_path, monkeypatch):
    rows = [
        {"prompt": f"{n} " + "time " * 9, "answers": [f"{k} " + "water " * 9 for k in range(6)], "scores": [*range(6)]}
        for n in range(3)
    ]
    flags = ["--model.name", llama, "--data.train", write_rows(tmp_path / "a.jsonl", rows), "--model.head", "lora"]
    flags += ["--train.max_steps", 2, "--data.validation", "none"]
    train(REWARD, tmp_path / "roomy", *flags)
    forward, most = Backbone.forward, 100

    def tight(self, batch, *arguments, **options):
        trains = not isinstance(batch, DividedBatch) and torch.is_grad_enabled()
        if trains and (batch.inputs["input_ids"].numel() > most or batch.part.recomputed < 3):
            raise torch.OutOfMemoryError
        return forward(self, batch, *arguments, **options)

    monkeypatch.setattr(Backbone, "forward", tight)
    train(REWARD, tmp_path / "tight", *flags)
    assert losses(tmp_path / "tight") == pytest.approx(losses(tmp_path / "roomy"), abs=1e-5)
    assert_same_weights(tmp_path / "roomy", tmp_path / "tight", 1e-3)
    most = 5
    with pytest.raises(UserError, match="one example"):
        train(REWARD, tmp_path / "hopeless", *flags)


@pytest.mark.parametrize("quantization", ["none", "8bit", "4bit"])
@torch.no_grad()
def test_a_model_placed_layer_by_layer_gives_the_same_states(tiny, quantization):
    spec = BackboneSpec(
        find_base_model(str(folder := tiny("llama", hidden=64)), None, folder), "fp32", quantization=quantization
    )
    usual, placed, texts = (
        Backbone(spec, CPU),
        Backbone(spec, CPU, load_model(spec, CPU, mapped=True)),
        ranking(9, 2, 9),
    )
    placing.park_layers(placed.model, list(placed.layers), Footprint(spec, card(0.5)), CPU)
    for layer in placed.layers:
        layer.parked = True
    ours, theirs = (backbone(backbone.collate(texts, [np.array([17])] * 2)) for backbone in (placed, usual))
    torch.testing.assert_close(ours, theirs)
