"""How every text recipe begins: its base model and tokenizer, or the run that it starts from, and then its own run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.errors import UserError
from launcher.runtime.trial_memory import reused
from launcher.runtime.world import World
from launcher.storage import digest
from launcher.training.run import Run
from recipes.common.data.accounts import write_skipped
from recipes.common.data.rows import SkippedRow
from recipes.common.data.sources import Source, content_digest
from recipes.common.model.base_model import BaseModel, find_base_model
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import RecipeRecord, SavedModel
from recipes.common.settings import DEFAULT_MODEL, LoraSettings, ModelSettings, TextRunSettings, Tuning
from recipes.common.text.encoder import Encoder, load_tokenizer


@dataclass(frozen=True)
class Opening[Details: RecipeRecord]:
    spec: BackboneSpec
    encoder: Encoder
    max_length: int
    earlier: SavedModel[Details] | None

    def weights(self) -> dict[str, Tensor] | None:
        return self.earlier.weights() if self.earlier else None


def _earlier_run[Details: RecipeRecord](
    settings: TextRunSettings, kind: type[Details], tuning: Tuning
) -> SavedModel[Details] | None:
    if not (run := settings.model.init_from):
        return None
    if settings.output_dir and Path(run).resolve().is_relative_to(settings.output_dir.resolve()):
        raise UserError("--model.init_from is inside --output_dir, which this run would replace. Use a new folder.")
    saved = SavedModel.of(run, kind)
    was = saved.record.backbone.tuning
    if "frozen" not in (was, tuning) and was != tuning:
        raise UserError(f"{run} was trained as `{was}`. Train the same way, or export it and name that.")
    return saved


def _adapter(settings: TextRunSettings, earlier: SavedModel[Any] | None) -> LoraSettings:
    """An earlier run's adapter keeps its shape."""
    if not earlier or earlier.record.backbone.tuning != "lora":
        return settings.lora
    for name, value in settings.lora:
        if value not in (getattr(LoraSettings(), name), was := getattr(earlier.record.lora, name)):
            raise UserError(f"The adapter of {settings.model.init_from} has {name} {was}. Drop --lora.{name}.")
    return earlier.record.lora


def _own_encoder(base: BaseModel, model: ModelSettings) -> Encoder:
    key = digest(base.name, base.revision, model.tokenizer, model.chat_template)
    return reused("encoder", key, lambda: Encoder(load_tokenizer(base, model)))


def open_model[Details: RecipeRecord](
    settings: TextRunSettings, world: World, kind: type[Details], tuning: Tuning, default_length: int, **shape: Any
) -> Opening[Details]:
    """Loads no weights. `shape` goes to the BackboneSpec."""
    model, padding, earlier = settings.model, settings.data.padding, _earlier_run(settings, kind, tuning)
    if earlier:
        base = earlier.base(settings.cache_dir, model.name)
    else:
        base = find_base_model(model.name or DEFAULT_MODEL, model.revision, settings.cache_dir, model.trust_remote_code)
    inherits = earlier and not (model.tokenizer or model.chat_template)
    encoder = earlier.encoder() if earlier and inherits else _own_encoder(base, model)
    length = base.max_length(settings.data.max_length, default_length)
    shape |= {"padded": padding != "none", "pad_to": length if padding == "max_length" else None}
    shape |= {"vocabulary": len(encoder.tokenizer), "plain": model.plain, "attention": model.attention}
    shape |= {"trained_tokens": earlier.record.backbone.trained_tokens} if earlier else {}
    spec = BackboneSpec(base, world.precision, tuning, model.quantization, _adapter(settings, earlier), **shape)
    return Opening(spec, encoder, length, earlier)


@contextmanager
def open_run(
    settings: TextRunSettings,
    world: World,
    opening: Opening[Any],
    sources: Mapping[str, Sequence[Source] | str],
    counts: dict[str, Any],
    skipped: Sequence[SkippedRow],
    former_inputs: Callable[[], dict[str, str]],
) -> Iterator[Run]:
    inputs = {
        "base model's weights": opening.spec.base.fingerprint,
        "tokenizer or template": opening.encoder.fingerprint,
    }
    inputs |= {f"{split} data": content_digest(found) for split, found in sources.items()}
    with Run(settings.model_copy(update={"lora": opening.spec.lora}), world, inputs, counts, former_inputs) as run:
        if world.is_main:
            write_skipped(run.folder, skipped)
        yield run
