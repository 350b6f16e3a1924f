"""What `doctor --full` runs on each rank: a random LLaMA, packed against plain, and then timed against its estimate."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
lazy from transformers import AutoModel, LlamaConfig

from launcher.doctor.checks import Unhealthy, product_rate
from launcher.runtime.cuda import release_memory
from launcher.runtime.world import World
from launcher.settings.base import Precision
from recipes.common.model import memory
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec
from recipes.common.packing.trees import tree_size
from recipes.common.settings import Quantization

# hidden, MLP, layers, heads, key heads. LARGE is LLaMA 3.2 1B's width at half of its depth.
SMALL, LARGE = (128, 256, 3, 2, 1), (2048, 8192, 8, 32, 8)
TOLERANCES = frozendict(fp32=1e-3, fp16=0.02, bf16=0.1)
WORDS = 1000


def _random_model(folder: Path, shape: tuple[int, ...]) -> BackboneSpec:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(vocab_size=WORDS, **dict(zip(names, shape, strict=True)))
    folder.mkdir()
    config.to_json_file(folder / "config.json")  # save_pretrained would write on the first rank only
    save_file(AutoModel.from_config(config, dtype=torch.bfloat16).state_dict(), folder / "model.safetensors")
    return BackboneSpec(find_base_model(str(folder), None, folder), "fp32", "lora")


def _pairs(count: int) -> list[np.ndarray]:
    """Lengths as in chat feedback: on average 135 shared tokens and two answers of 50."""
    rng = np.random.default_rng(0)

    def tokens(mean: float) -> np.ndarray:
        return rng.integers(3, WORDS, 2 + int(rng.gamma(1.3, mean / 1.3)), np.int32)

    return [np.r_[prompt, tokens(50)] for prompt in (tokens(135) for _ in range(count)) for _ in range(2)]


def _loss(backbone: Backbone, texts: list[np.ndarray]) -> Tensor:
    states = backbone(backbone.collate(texts, [np.array([len(text) - 1]) for text in texts])).float()
    return (states[:, :8].sum(1) - 1).square().sum()


def _against_plain(
    spec: BackboneSpec, device: torch.device, precision: Precision, quantization: Quantization
) -> dict[str, Any]:
    """The reference is the stock model in fp32, with the same dequantised weights, on one text at a time."""
    ours = Backbone(replace(spec, precision=precision, quantization=quantization), device)
    plain, texts = Backbone(replace(spec, plain=True), device), _pairs(3)
    weights = [[weight for weight in backbone.parameters() if weight.requires_grad] for backbone in (ours, plain)]
    with torch.no_grad():
        for own, theirs in zip(ours.projections.values(), plain.projections.values(), strict=True):
            theirs.weight().copy_(own.weight())
        for own_weight, their_weight in zip(
            *weights, strict=True
        ):  # a second half of zeros would hide the first's gradient
            their_weight.copy_(own_weight.normal_(0, 0.02))
    losses = _loss(ours, texts), torch.stack([_loss(plain, [text]) for text in texts]).sum()
    got, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(*pair)]) for pair in zip(losses, weights, strict=True)
    )
    errors = {
        "loss_error": (losses[0] / losses[1] - 1).abs().item(),
        "gradient_error": ((got - expected).norm() / expected.norm()).item(),
    }
    if not all(error < TOLERANCES[precision] for error in errors.values()):
        raise Unhealthy(f"the packed result is not the plain one: {errors}")
    return errors


def _speed_and_memory(folder: Path, world: World) -> dict[str, Any]:
    device, on_gpu = world.device, world.device.type == "cuda"
    rate = product_rate(world.dtype, device)
    shape, texts = (LARGE, _pairs(32)) if on_gpu and rate > 1e12 else (SMALL, _pairs(4))
    spec = replace(_random_model(folder, shape), precision=world.precision)
    footprint = Footprint(spec, replace(world.plan, shard=False), "adamw")
    release_memory()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    backbone = Backbone(spec, device, fitter=memory.Fitter(footprint, min(memory.room(footprint), 2.0**62)))
    optimizer = torch.optim.AdamW([weight for weight in backbone.parameters() if weight.requires_grad], fused=True)
    for _ in range(3):  # the last one counts
        started, loss = time.perf_counter(), _loss(backbone, texts)
        loss.backward()
        optimizer.step()
        loss.item()
    speed = tree_size(texts) / (time.perf_counter() - started)
    figures = {
        "parameters": footprint.parameters,
        "tokens_per_second": speed,
        "share_of_matrix_rate": 4 * speed * footprint.counts.linear / rate,
    }
    if on_gpu:
        need = max(part.need for part in backbone.fitter.fit(texts))
        figures |= {
            "peak_gib": torch.cuda.max_memory_reserved() / memory.GIB,
            "estimate_gib": memory.reserved(footprint, need) / memory.GIB,
        }
    return figures


def checks(world: World, scratch: Path) -> dict[str, Callable[[], dict[str, Any]]]:
    spec, oldest = (
        _random_model(scratch / "small", SMALL),
        min((gpu.capability or 7 for gpu in world.plan.gpus), default=8),
    )
    precisions: list[Any] = [name for name in TOLERANCES if name != "bf16" or oldest >= 8]
    quantizations: tuple[Quantization, ...] = ("none", "8bit", "4bit")
    found: dict[str, Callable[[], dict[str, Any]]] = {
        f"packed, {precision}{f', {q}' * (q != 'none')}": partial(_against_plain, spec, world.device, precision, q)
        for precision in precisions
        for q in quantizations
    }
    return found | {"LoRA speed and memory": partial(_speed_and_memory, scratch / "large", world)}
