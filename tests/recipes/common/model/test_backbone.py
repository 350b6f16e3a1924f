"""The packed, fused path against one plain Hugging Face forward pass per text."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import command, flash_on_the_cpu
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoConfig, AutoModel, BitsAndBytesConfig, LlavaConfig

from launcher.runtime.world import DTYPES
from recipes.common.fused import projection
from recipes.common.model.backbone import GPU_ROW_MULTIPLE, Backbone
from recipes.common.model.base_model import PACKED_TYPES, find_base_model
from recipes.common.model.loading import BackboneSpec
from recipes.common.packing import attention
from recipes.common.packing.trees import KEYS_PER_TOKEN, pack, related_groups, rounded_up, tree_size
from recipes.common.settings import LoraSettings

CPU = torch.device("cpu")


def texts():
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(3, 500, count).tolist()

    prompt, answer = tokens(20), tokens(6)
    rows = [prompt + answer, prompt + tokens(11), prompt + answer[:3] + tokens(2), prompt, prompt + answer]
    return [
        np.array(row, np.int32) for row in [*rows, prompt[:2] + tokens(30), tokens(1), tokens(17), prompt + tokens(150)]
    ]


def backbone_of(folder, precision="fp32", **spec):
    return Backbone(BackboneSpec(find_base_model(str(folder), None, folder / "cache"), precision, **spec), CPU)


def last_states(backbone, batch, *layers):
    return backbone(backbone.collate(batch, [np.array([len(text) - 1]) for text in batch]), *layers)


def plain_states(model, batch):
    return torch.stack([model(torch.tensor(text).long()[None]).last_hidden_state[0, -1] for text in batch])


def error(ours, theirs):
    return float(((ours - theirs).norm() / theirs.norm()).detach())


def assert_equals_plain(backbone, plain):
    for name, weight in plain.named_parameters():
        weight.data += 0.05 * torch.randn_like(weight) * ("lora_B" in name)
    backbone.model.load_state_dict(plain.state_dict())
    ours, theirs = last_states(backbone.train(), texts()), plain_states(plain.eval(), texts())
    assert error(ours, theirs) < 1e-4
    direction = torch.randn_like(ours)
    gradients = [
        torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(states, [p for p in m.parameters() if p.requires_grad], direction)
            ]
        )
        for states, m in ((ours, backbone), (theirs, plain))
    ]
    assert error(*gradients) < 1e-4


@pytest.mark.parametrize(("tuning", "gpu_kernel"), [("lora", False), ("lora", True), ("full", False)])
@pytest.mark.parametrize("kind", [*sorted(PACKED_TYPES), "gemma2", "bloom"])
def test_states_and_gradients_equal_the_plain_model(tiny, kind, tuning, gpu_kernel, monkeypatch):
    backbone, plain = backbone_of(tiny(kind), tuning=tuning), AutoModel.from_pretrained(tiny(kind))
    if gpu_kernel:
        monkeypatch.setattr(attention, "varlen_attn", flash_on_the_cpu)
        backbone.kernel, backbone.row_multiple = attention.flash_kernel, GPU_ROW_MULTIPLE
    assert backbone.packed == (kind in PACKED_TYPES)
    if tuning == "lora":
        inject_adapter_in_model(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), plain)
    assert_equals_plain(backbone, plain)


@pytest.mark.parametrize("kind", sorted(PACKED_TYPES))
def test_an_inner_layer_equals_the_model_cut_there(tiny, kind):
    whole, cut = backbone_of(tiny(kind)), backbone_of(tiny(kind), layers=2)
    assert len(cut.layers) == 2
    assert error(last_states(whole, texts(), [2, 4])[:, 0], last_states(cut, texts())) < 1e-5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_half_precision_is_near_fp32_and_trains_in_fp32(llama, precision, tuning):
    half = backbone_of(llama, precision, tuning=tuning)
    assert 0 < error(last_states(half, texts()).float(), last_states(backbone_of(llama), texts())) < 0.06
    assert {weight.dtype for weight in half.parameters() if weight.requires_grad} == {torch.float32}


@torch.no_grad()
def test_8bit_ignores_batch_mates_and_is_more_faithful_than_the_default(tiny):
    folder = tiny("llama", hidden=64)
    backbone, exact = backbone_of(folder, quantization="8bit"), plain_states(AutoModel.from_pretrained(folder), texts())
    assert backbone.layers[0].mlp.up_proj.weight.dtype == torch.int8
    together = last_states(backbone, texts())
    assert error(torch.cat([last_states(backbone, [text]) for text in texts()]), together) < 1e-5
    default = AutoModel.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu"
    )
    assert 0 < error(together, exact) < error(plain_states(default, texts()).float(), exact)


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_quantised_gradients_equal_those_of_the_dequantised_model(tiny, quantization):
    folder = tiny("llama", hidden=64)
    backbone, plain = backbone_of(folder, tuning="lora", quantization=quantization), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        last_states(backbone, texts())  # bitsandbytes' own forward would now spoil later gradients
    plain.load_state_dict(backbone.merged_state(torch.float32))
    inject_adapter_in_model(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), plain)
    adapter = {name: weight for name, weight in backbone.model.named_parameters() if weight.requires_grad}
    for weight in adapter.values():
        weight.data.normal_(0, 0.05)
    plain.load_state_dict(adapter, strict=False)
    last_states(backbone, texts()).sin().sum().backward()
    plain_states(plain, texts()).sin().sum().backward()
    assert max(error(weight.grad, plain.get_parameter(name).grad) for name, weight in adapter.items()) < 1e-3


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10), st.integers(1, 20))
def test_a_tree_holds_each_prefix_once_and_gives_every_text_back(rows, budget):
    arrays = [np.array(row, np.int32) for row in rows]
    tree = pack(arrays)
    assert [tree.tokens[path].tolist() for path in tree.paths] == rows
    assert all(tree.positions[path].tolist() == list(range(len(path))) for path in tree.paths)
    assert len(tree.tokens) == tree_size(arrays) == len({tuple(r[: n + 1]) for r in rows for n in range(len(r))})
    groups, sizes = related_groups(arrays, np.array([len(row) for row in rows]), budget // 2, budget)
    assert sorted(np.concatenate(groups)) == list(range(len(rows)))
    for group, size in zip(groups, sizes, strict=True):
        members = [arrays[index] for index in group]
        assert size == max(tree_size(members), sum(map(len, members)) // KEYS_PER_TOKEN)
        assert size <= budget or len(group) == 1


@pytest.mark.parametrize("size", [1, 127, 128, 129])
def test_a_gpus_row_is_rounded_up_with_tokens_that_compute_what_the_first_does(llama, size):
    tree, backbone = rounded_up(pack([text := np.arange(5, 5 + size)]), 128), backbone_of(llama)
    assert len(tree.tokens) == sum(tree.branch_lengths) == (128 if size <= 128 else 256)
    backbone.row_multiple = 128
    batch = backbone.collate([text], [np.arange(size)])
    states = backbone.decoder(**batch.inputs, use_cache=False)[0][0]
    torch.testing.assert_close(states[size:], states[:1].expand_as(states[size:]))


def test_a_norm_weight_of_zero_keeps_the_plain_gradient(llama):
    ours, plain = backbone_of(llama).decoder.norm, AutoModel.from_pretrained(llama).norm
    ours.weight.data[3] = plain.weight.data[3] = 0
    x, direction = torch.randn(5, 32, requires_grad=True), torch.randn(5, 32)
    assert error(*(torch.autograd.grad(norm(x), x, direction)[0] for norm in (ours, plain))) < 1e-5


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("k_proj", "down_proj"), ("up_proj",), ("o_proj",)])
def test_adapters_on_some_projections_get_the_plain_gradients(tiny, targets):
    backbone = backbone_of(tiny("qwen2"), tuning="lora", lora=LoraSettings(rank=3, alpha=5, targets=targets))
    plain = AutoModel.from_pretrained(tiny("qwen2"))
    inject_adapter_in_model(LoraConfig(r=3, lora_alpha=5, target_modules=list(targets)), plain)
    assert_equals_plain(backbone, plain)


def test_a_window_on_some_layers_is_applied_to_those(tiny, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 8}
    plain = AutoModel.from_pretrained(tiny("qwen3"), **windows, layer_types=["sliding_attention", "full_attention"] * 2)
    plain.save_pretrained(tmp_path)
    ours = last_states(backbone_of(tmp_path), texts())
    assert (
        error(ours, plain_states(plain, texts())) < 1e-4 < error(ours, last_states(backbone_of(tiny("qwen3")), texts()))
    )


def test_a_llama_inside_a_larger_model_runs_padded(llama, tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlavaConfig(text_config=AutoConfig.from_pretrained(llama), vision_config=vision | {"num_hidden_layers": 1})
    plain = AutoModel.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    backbone = backbone_of(tmp_path)
    assert not backbone.packed and error(last_states(backbone, texts()), plain_states(plain, texts())) < 1e-4


def test_lora_without_quantisation_does_not_wait_for_bitsandbytes(llama):
    build = f"backbone_of(pathlib.Path('{llama}'), tuning='lora')"
    program = (
        f"import pathlib, sys; from test_backbone import backbone_of; {build}; print('bitsandbytes' in sys.modules)"
    )
    assert command("-c", program, env={"PYTHONPATH": "tests:tests/recipes/common/model"}).endswith("False\n")


@pytest.mark.parametrize("quantization", ["none", "8bit", "4bit"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_products_as_on_a_gpu_give_fp32_gradients(tiny, precision, quantization, tmp_path, monkeypatch):
    # Rounded beforehand, the weights are quantised alike in both precisions.
    AutoModel.from_pretrained(tiny("llama", hidden=64), dtype=DTYPES[precision]).save_pretrained(tmp_path)

    def gradients(precision):
        torch.manual_seed(0)
        backbone = backbone_of(tmp_path, precision, tuning="lora", quantization=quantization)
        for weight in (weight for weight in backbone.parameters() if weight.requires_grad):
            weight.data.normal_(0, 0.02)  # with lora_B at zero, lora_A has no gradient
        last_states(backbone, texts()).float()[:, :8].sum().backward()
        return torch.cat([weight.grad.flatten() for weight in backbone.parameters() if weight.requires_grad])

    monkeypatch.setattr(projection, "product_dtype", lambda dtype, _: dtype)
    assert torch.cosine_similarity(gradients(precision), gradients("fp32"), 0) > 0.98


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_plain_switch_leaves_the_stock_modules_and_changes_no_result(tiny, kind):
    fast, plain = (backbone_of(tiny(kind), tuning="lora", plain=plain) for plain in (False, True))
    changed = {module for module in plain.model.modules() if type(module).forward.__module__.startswith("recipes")}
    assert changed == set(plain.layers) and not plain.packed
    assert not any("forward" in vars(module) for module in fast.modules())
    assert error(last_states(fast, texts(), [2, 4]), last_states(plain, texts(), [2, 4])) < 1e-5


def test_loading_asks_for_no_kernel_from_the_hub(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation"), "nobody/kernel")
    (folder / "config.json").write_text(json.dumps(config | kernels))
    model = backbone_of(folder, padded=True).model
    assert not model.use_kernels and model.config._attn_implementation == "sdpa"
