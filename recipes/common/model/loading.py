"""Loading a stock Hugging Face model onto one device: cut, quantised, with LoRA, or empty for sharding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
lazy from peft import LoraConfig, inject_adapter_in_model
lazy from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig
lazy from transformers.utils import logging

from launcher import private_apis
from launcher.errors import UserError, first_line, optional_import
from launcher.runtime.world import DTYPES
from launcher.settings.base import Precision
from recipes.common.model.base_model import BaseModel, hub_errors
from recipes.common.settings import LoraSettings, Quantization, Tuning


@dataclass(frozen=True)
class BackboneSpec:
    base: BaseModel
    precision: Precision
    tuning: Tuning = "frozen"
    quantization: Quantization = "none"
    lora: LoraSettings = LoraSettings()
    layers: int | None = None  # keep only the first ones
    language_model: bool = False  # keep the output embedding
    vocabulary: int = 0  # grow the embedding table to this, for a tokenizer with ids beyond it
    trained_tokens: tuple[int, ...] = ()  # ids whose embedding rows train beside an adapter
    padded: bool = False  # ordinary batches instead of token trees
    pad_to: int | None = None  # and of this length, rather than the longest text's
    plain: bool = False  # the stock model throughout
    attention: str = "varlen"

    @property
    def packed(self) -> bool:
        return self.base.packs and not (self.padded or self.plain)

    @property
    def table_rows(self) -> int:
        """Of the embedding table, which grows if the tokenizer has more tokens."""
        return int(max(self.vocabulary, self.base.text_config.vocab_size))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.tuning == "full" else self.dtype

    @property
    def auto_class(self) -> Any:
        return AutoModelForCausalLM if self.language_model else AutoModel


def empty_model(auto_class: Any, config: Any, **options: Any) -> Any:
    """A model whose parameters are on the meta device, and whose buffers are real."""
    with init_empty_weights(include_buffers=False), hub_errors(config.name_or_path):
        model = auto_class.from_config(config, **options)
    model.tie_weights()
    return model


def _quantization_config(spec: BackboneSpec) -> Any:
    optional_import("bitsandbytes", "bitsandbytes")
    if spec.quantization == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=spec.dtype)


def load_pretrained(auto_class: Any, base: BaseModel, device: torch.device, **options: Any) -> Any:
    logging.disable_progress_bar()
    options.setdefault("config", base.cut_config(None))
    try:
        with hub_errors(base.name):
            model, report = auto_class.from_pretrained(
                base.name,
                revision=base.revision,
                trust_remote_code=base.trust_remote_code,
                use_kernels=False,  # they would be fetched from the hub
                device_map={"": device},  # without it, quantised weights go to the first card
                output_loading_info=True,
                **options,
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {base.name} are damaged ({error}). Download them again.") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{base.name} lacks {missing[0]}, which would be left random. Name a complete model.")
    return model


def load_model(spec: BackboneSpec, device: torch.device | None, *, mapped: bool = False) -> Any:
    """With no device, the parameters stay on the meta device. `mapped` leaves them in their files, unconverted."""
    config = spec.base.cut_config(spec.layers)
    if device is None:
        options = {"dtype": spec.weight_dtype, "trust_remote_code": spec.base.trust_remote_code}
        model = empty_model(spec.auto_class, config, **options)
    else:
        options = {"dtype": "auto" if mapped else spec.weight_dtype}
        if spec.quantization != "none" and not mapped:
            options["quantization_config"] = _quantization_config(spec)
        model = load_pretrained(spec.auto_class, spec.base, device, config=config, **options)
    model.requires_grad_(spec.tuning == "full")
    if spec.tuning == "lora":
        _add_lora(model, spec, mapped)
    _grow_vocabulary(model, spec)
    _add_trained_rows(model, spec)
    return model.eval()


def copy_weights(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """On the CPU they are taken as they are, so that mapped ones stay mapped."""
    for name, value in weights.items():
        weight = model.get_parameter(name)
        if weight.shape != value.shape:
            raise UserError(
                f"The saved {name} has the shape {list(value.shape)}, not {list(weight.shape)}. Restore it."
            )
        weight.data = value if weight.is_cpu else weight.data.copy_(value)


def _add_lora(model: Any, spec: BackboneSpec, mapped: bool) -> None:
    lora = spec.lora
    targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    linear = {
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not model.get_output_embeddings()
    }
    for target in targets if isinstance(targets, list) else []:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"--lora.targets {target} matches no linear layer of {spec.base.name}. It has: {choices}.")
    transposed = spec.base.config.model_type == "gpt2" and (mapped or spec.quantization == "none")
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=transposed)
    try:
        with private_apis.peft_without_bitsandbytes():
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA to {spec.base.name}: {first_line(error)} See --lora.targets.") from error
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def _grow_vocabulary(model: Any, spec: BackboneSpec) -> None:
    """Some tokenizers, such as German GPT-2's, have their end token just beyond the table."""
    rows = model.get_input_embeddings().num_embeddings
    if spec.vocabulary <= rows:
        return
    model.resize_token_embeddings(spec.vocabulary, mean_resizing=False)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table.weight.data[rows:] = table.weight.data[:rows].float().mean(0)
        # A frozen average row could never be the likeliest token, so the model could not learn to end.
        table.weight.requires_grad_(spec.tuning == "full" or spec.language_model)
        if table.weight.requires_grad:
            table.weight.data = table.weight.data.float()
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.to(spec.weight_dtype))
    if head := model.get_output_embeddings():
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(head.weight.dtype))


def _add_trained_rows(model: Any, spec: BackboneSpec) -> None:
    rows: dict[Any, torch.nn.Parameter] = {}
    for table in (model.get_input_embeddings(), model.get_output_embeddings()) if spec.trained_tokens else ():
        start = torch.nn.Parameter(table.weight.data[list(spec.trained_tokens)].float())
        table.trained_rows = rows.setdefault(table.weight, start)
        device = None if table.weight.is_meta else table.weight.device
        table.register_buffer("token_ids", torch.tensor(spec.trained_tokens, device=device), persistent=False)


def with_end_token_trained(spec: BackboneSpec, end_of_turn_id: int | None) -> BackboneSpec:
    """A base model has never seen a template's end token. Its frozen row could never become the likeliest."""
    config = spec.base.text_config
    known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if (
        spec.tuning != "lora"
        or end_of_turn_id is None
        or end_of_turn_id in known
        or spec.vocabulary > config.vocab_size
    ):
        return spec
    return replace(spec, trained_tokens=spec.trained_tokens or (end_of_turn_id,))
