"""A run's model/ folder: what was trained, the tokenizer, and how to put them back on the base model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from launcher.errors import UserError
from launcher.run_folder import MODEL
from launcher.settings.base import Precision
from launcher.storage import read_versioned, write_json
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import BaseModel, find_base_model
from recipes.common.model.loading import BackboneSpec, copy_weights, load_model
from recipes.common.settings import DEFAULT_MODEL, LoraSettings, TextRunSettings
from recipes.common.text.encoder import Encoder, load_tokenizer

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, ADAPTER = "model.json", "weights.safetensors", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def save_backbone(
    folder: Path, spec: BackboneSpec, encoder: Encoder, weights: dict[str, Tensor], facts: dict[str, Any]
) -> None:
    """`weights` are the trained ones, by their names in the stock model. An adapter is written in peft's format."""
    adapter = {PEFT_PREFIX + name.replace(".default.", "."): w for name, w in weights.items() if ".lora_" in name}
    if adapter:
        from peft import LoraConfig

        save_file(adapter, folder / ADAPTER)
        LoraConfig(
            r=spec.lora.rank,
            lora_alpha=spec.lora.alpha,
            target_modules=sorted({name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in adapter}),
            base_model_name_or_path=spec.base.name,
            revision=spec.base.revision,
            task_type="CAUSAL_LM" if spec.language_model else None,
        ).save_pretrained(folder)
    if others := {name: weight for name, weight in weights.items() if ".lora_" not in name}:
        save_file(others, folder / WEIGHTS)
    encoder.tokenizer.save_pretrained(folder)
    base = {name: getattr(spec.base, name) for name in ("name", "revision", "fingerprint", "trust_remote_code")}
    shape = {name: getattr(spec, name) for name in ("tuning", "quantization", "layers", "language_model", "vocabulary")}
    description = {"base": base, "precision": spec.precision, "backbone": shape, "lora": spec.lora.model_dump()}
    write_json(folder / DESCRIPTION, {"format_version": FORMAT_VERSION} | description | facts)


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    facts: dict[str, Any]

    @classmethod
    def find(cls, run: str | Path) -> Self | None:
        for folder in (Path(run) / MODEL, Path(run)):
            if (folder / DESCRIPTION).is_file():
                return cls(folder, read_versioned(folder / DESCRIPTION, FORMAT_VERSION))
        return None

    @classmethod
    def of(cls, run: str | Path, recipe: str) -> Self:
        saved = cls.find(run)
        if saved is None:
            raise UserError(f"{run} holds no trained model. Name a finished run's folder, or finish it with --resume.")
        if saved.facts["recipe"] != recipe:
            raise UserError(f"{run} is a {saved.facts['recipe']} run. Use python -m recipes.{saved.facts['recipe']}.")
        return saved

    def base(self, cache_dir: Path, moved_to: str | None = None) -> BaseModel:
        was = self.facts["base"]
        if not moved_to and not was["revision"] and not Path(was["name"]).is_dir():
            raise UserError(f"The base model's folder {was['name']} is gone. Say where it is now with --base.")
        base = find_base_model(moved_to or was["name"], was["revision"], cache_dir, was["trust_remote_code"])
        if base.fingerprint != was["fingerprint"]:
            raise UserError(
                f"The weights of {base.name} are not those that {self.folder} was trained on, so its results would "
                "be wrong. Point --base at the original weights, or train again."
            )
        return base

    def encoder(self) -> Encoder:
        from transformers import AutoTokenizer

        return Encoder(
            AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.facts["base"]["trust_remote_code"])
        )

    def tensors(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder / name} is missing or damaged ({error}). Restore it.") from error

    def weights(self) -> dict[str, Tensor]:
        tuning = self.facts["backbone"]["tuning"]
        weights = self.tensors(WEIGHTS) if tuning == "full" or (self.folder / WEIGHTS).is_file() else {}
        for name, weight in self.tensors(ADAPTER).items() if tuning == "lora" else ():
            weights[name.removeprefix(PEFT_PREFIX).removesuffix("weight") + "default.weight"] = weight
        return weights

    def spec(self, base: BaseModel, precision: Precision | None = None) -> BackboneSpec:
        lora = LoraSettings(**self.facts["lora"])
        return BackboneSpec(base, precision or self.facts["precision"], lora=lora, **self.facts["backbone"])

    def backbone(self, spec: BackboneSpec, device: torch.device) -> Backbone:
        model, weights = load_model(spec, device), self.weights()
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        if different := trained ^ set(weights):
            raise UserError(f"{self.folder} does not match its base model at {min(different)}. Restore the folder.")
        copy_weights(model, weights)
        backbone = Backbone(spec, device, model).requires_grad_(False)
        if spec.precision == "fp32" and spec.quantization == "none":  # half precision would round the adapter away
            backbone.merge_adapter()
        return backbone


def starting_point(settings: TextRunSettings, recipe: str, tuning: str) -> tuple[BaseModel, Encoder, SavedModel | None]:
    """The base model and tokenizer of a new run, and the earlier run that it starts from, if any."""
    model = settings.model
    if not model.init_from:
        base = find_base_model(model.name or DEFAULT_MODEL, model.revision, settings.cache_dir, model.trust_remote_code)
        return base, Encoder(load_tokenizer(base, model)), None
    if settings.output_dir and model.init_from.resolve().is_relative_to(settings.output_dir.resolve()):
        raise UserError("--model.init_from is inside --output_dir, which this run would replace. Use a new folder.")
    saved = SavedModel.of(model.init_from, recipe)
    was, lora = saved.facts["backbone"]["tuning"], LoraSettings(**saved.facts["lora"])
    if was not in ("frozen", tuning):
        raise UserError(f"{model.init_from} was trained as `{was}`. Train the same way, or export it and name that.")
    if was == "lora" and lora != settings.lora:
        raise UserError(
            f"{model.init_from} has another adapter. Pass --lora.rank {lora.rank} --lora.alpha {lora.alpha} "
            f"--lora.targets {','.join(lora.targets)}."
        )
    base = saved.base(settings.cache_dir, model.name)
    overridden = model.tokenizer or model.chat_template
    return base, Encoder(load_tokenizer(base, model)) if overridden else saved.encoder(), saved
