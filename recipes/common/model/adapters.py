"""An adapter in peft's format, so that plain peft loads it onto the stock language model or classifier."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
lazy from peft import LoraConfig
lazy from transformers import MODEL_MAPPING

from recipes.common.fused.token_rows import ROWS
from recipes.common.model.loading import BackboneSpec

ADAPTER = "adapter_model.safetensors"
PEFT_PREFIX, PEFT_ROWS, PEFT_HEAD = (
    "base_model.model.",
    "token_adapter.trainable_tokens_delta",
    "base_model.model.score.weight",
)


def decoder_prefix(spec: BackboneSpec) -> str:
    """Where a stock classifier holds what is here the whole model."""
    decoder = None if spec.language_model else MODEL_MAPPING.get(type(spec.base.config), None)
    return f"{decoder.base_model_prefix}." if decoder else ""


def write_adapter(folder: Path, spec: BackboneSpec, weights: dict[str, Tensor], head_AH: Tensor | None) -> None:
    weights = {decoder_prefix(spec) + name: weight for name, weight in weights.items()}
    targets: Any = sorted({name.partition(".lora_")[0] for name in weights if ".lora_" in name})
    if spec.base.experts_per_token:  # peft works out the experts' parameters and ranks from what the user named
        targets = "all-linear" if spec.lora.targets == ("all-linear",) else list(spec.lora.targets)
    tables = {name.removesuffix(f".{ROWS}"): list(spec.trained_tokens) for name in weights if name.endswith(ROWS)}
    LoraConfig(
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        target_modules=targets,
        fan_in_fan_out=spec.base.config.model_type == "gpt2",
        # Otherwise peft would read the head after the last layer.
        layer_replication=[(0, spec.layers)] if spec.layers and spec.layers < spec.base.layers else None,
        trainable_token_indices=tables or None,
        base_model_name_or_path=spec.base.name,
        revision=spec.base.revision,
        task_type="CAUSAL_LM" if spec.language_model else None if head_AH is None else "SEQ_CLS",
    ).save_pretrained(folder)
    tensors = {PEFT_PREFIX + name.replace(".default.", ".").replace(ROWS, PEFT_ROWS): w for name, w in weights.items()}
    save_file(tensors | ({} if head_AH is None else {PEFT_HEAD: head_AH}), folder / ADAPTER)


def own_names(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    weights = {}
    for name, weight in tensors.items():
        if name != PEFT_HEAD:
            name = name.removeprefix(PEFT_PREFIX + prefix).replace(PEFT_ROWS, ROWS)
            weights[name.removesuffix("weight") + "default.weight" if ".lora_" in name else name] = weight
    return weights
