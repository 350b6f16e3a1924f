"""A run's model/ folder: what was trained, the tokenizer, and how to put them back on the base model."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
lazy from transformers import AutoTokenizer

from launcher.errors import UserError
from launcher.launch.plan import Plan
from launcher.run_folder import MODEL
from launcher.runtime.world import World
from launcher.settings.base import Precision
from launcher.storage import digest, file_digest, read_versioned, write_json
from recipes.common.model import adapters, placing
from recipes.common.model.adapters import ADAPTER
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import BaseModel, find_base_model
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec, copy_weights, load_model
from recipes.common.settings import LoraSettings, Quantization, SavedRunSettings, Tuning
from recipes.common.text.encoder import Encoder

FORMAT_VERSION = 2  # 1 lacks the fields that have defaults below
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


@dataclass(frozen=True)
class BaseRecord:
    name: str
    revision: str | None
    fingerprint: str
    trust_remote_code: bool


@dataclass(frozen=True)
class ShapeRecord:
    tuning: Tuning
    quantization: Quantization
    layers: int | None
    language_model: bool
    vocabulary: int
    trained_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class BackboneRecord:
    base: BaseRecord
    precision: Precision
    backbone: ShapeRecord
    lora: LoraSettings
    adapter_prefix: str = ""


@dataclass(frozen=True)
class RecipeRecord:
    """What a recipe adds to model.json."""

    RECIPE: ClassVar[str]
    max_length: int

    @classmethod
    def describes(cls, content: dict[str, Any]) -> bool:
        return bool(content["recipe"] == cls.RECIPE)


@dataclass(frozen=True)
class LanguageRecord(RecipeRecord):
    """Opens any run that trained a language model. Another recipe saves a subclass with its own RECIPE."""

    RECIPE = "causal_lm"
    overlap: int
    chat: bool  # trained on conversations

    @classmethod
    def describes(cls, content: dict[str, Any]) -> bool:
        return super().describes(content) or bool(content.get("backbone", {}).get("language_model"))


def _copied[T](kind: type[T], source: object) -> T:
    return kind(*(getattr(source, field.name) for field in fields(kind)))  # type: ignore[arg-type]


def save_backbone(
    folder: Path,
    spec: BackboneSpec,
    encoder: Encoder,
    weights: dict[str, Tensor],
    details: RecipeRecord,
    head_AH: Tensor | None = None,
) -> None:
    """`weights` are the trained ones, by their names in the stock model. A classifier's head joins its adapter."""
    if spec.tuning == "lora":
        adapters.write_adapter(folder, spec, weights, head_AH)
    elif weights:
        save_file(weights, folder / WEIGHTS)
    encoder.tokenizer.save_pretrained(folder)
    record = BackboneRecord(
        _copied(BaseRecord, spec.base),
        spec.precision,
        _copied(ShapeRecord, spec),
        spec.lora,
        adapters.decoder_prefix(spec),
    )
    content = {"format_version": FORMAT_VERSION, "recipe": details.RECIPE} | asdict(details)
    write_json(folder / DESCRIPTION, content | TypeAdapter(BackboneRecord).dump_python(record))


def model_folder(run: str | Path) -> Path | None:
    return next((folder for folder in (Path(run) / MODEL, Path(run)) if (folder / DESCRIPTION).is_file()), None)


def chosen_precision(settings: SavedRunSettings, world: World) -> Precision | None:
    """None leaves a model in the precision that it was trained in."""
    return world.precision if settings.precision or world.plan.config_precision else None


@dataclass(frozen=True)
class SavedModel[Details: RecipeRecord]:
    folder: Path
    record: BackboneRecord
    details: Details

    @classmethod
    def of(cls, run: str | Path, kind: type[Details]) -> Self:
        if (folder := model_folder(run)) is None:
            raise UserError(f"{run} holds no trained model. Name a finished run's folder, or finish it with --resume.")
        content = read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
        if not kind.describes(content):
            raise UserError(f"{run} is a {content['recipe']} run. Use python -m recipes.{content['recipe']}.")
        try:
            return cls(
                folder, TypeAdapter(BackboneRecord).validate_python(content), TypeAdapter(kind).validate_python(content)
            )
        except ValidationError as error:
            raise UserError(f"{folder / DESCRIPTION} is damaged at {error.errors()[0]['loc']}. Restore it.") from error

    @property
    def recipe(self) -> str:
        return str(read_versioned(self.folder / DESCRIPTION, FORMAT_VERSION)["recipe"])

    def base(self, cache_dir: Path, moved_to: str | None = None) -> BaseModel:
        was = self.record.base
        if not moved_to and not was.revision and not Path(was.name).is_dir():
            raise UserError(f"The base model's folder {was.name} is gone. Say where it is now with --base.")
        base = find_base_model(moved_to or was.name, was.revision, cache_dir, was.trust_remote_code)
        if base.fingerprint != was.fingerprint:
            raise UserError(
                f"The weights of {base.name} are not those that {self.folder} was trained on, so its results would "
                "be wrong. Point --base at the original weights, or train again."
            )
        return base

    def encoder(self) -> Encoder:
        return Encoder(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.record.base.trust_remote_code))

    def tensors(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder / name} is missing or damaged ({error}). Restore it.") from error

    def weights(self) -> dict[str, Tensor]:
        tuning = self.record.backbone.tuning
        weights = self.tensors(WEIGHTS) if tuning == "full" or (self.folder / WEIGHTS).is_file() else {}
        adapter = self.tensors(ADAPTER) if tuning == "lora" else {}
        return weights | adapters.own_names(adapter, self.record.adapter_prefix)

    def spec(self, base: BaseModel, precision: Precision | None = None) -> BackboneSpec:
        record = self.record
        return BackboneSpec(base, precision or record.precision, lora=record.lora, **asdict(record.backbone))

    def backbone(self, spec: BackboneSpec, device: torch.device, plan: Plan | None = None) -> Backbone:
        """With a plan, a model that is too large for its card has layers parked on other cards or in main memory."""
        footprint = Footprint(spec, plan or Plan())
        parks = device.type == "cuda" and bool(footprint.plan.gpus) and placing.needs_parking(footprint)
        model, weights = load_model(spec, placing.CPU if parks else device, mapped=parks), self.weights()
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        if different := trained ^ set(weights):
            raise UserError(f"{self.folder} does not match its base model at {min(different)}. Restore the folder.")
        copy_weights(model, weights)
        backbone = Backbone(spec, device, model)
        if parks:
            placing.park_layers(model, list(backbone.layers), footprint, device)
        backbone.requires_grad_(False)
        if (
            spec.precision == "fp32" and spec.quantization == "none" and not parks
        ):  # half precision would round the adapter away
            backbone.merge_adapter()
        return backbone

    def for_command(self, settings: SavedRunSettings, world: World, **changes: Any) -> Backbone:
        """`changes` are to the spec, such as padded=True."""
        spec = self.spec(self.base(settings.cache_dir, settings.base), chosen_precision(settings, world))
        return self.backbone(replace(spec, **changes), world.device, world.plan)


def trained_fingerprint(saved: SavedModel[Any], spec: BackboneSpec) -> str | None:
    """Of what the run has changed in its backbone, if anything."""
    files = [saved.folder / name for name in (ADAPTER, WEIGHTS) if (saved.folder / name).is_file()]
    return digest([file_digest(path) for path in files], spec.tuning, spec.lora.alpha) if files else None
