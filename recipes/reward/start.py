"""Where training starts: at the head of a run, an export or a published reward model, or with layers to try."""

from dataclasses import dataclass

import torch
from torch import Tensor
lazy from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from launcher import console
from launcher.errors import UserError
from launcher.runtime.world import World
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.overlap.leaks import TrainedTexts
from recipes.common.model.base_model import BaseModel
from recipes.common.model.loading import load_pretrained
from recipes.common.model.saved import SavedModel
from recipes.common.opening import Opening
from recipes.common.rewards.features import candidate_layers
from recipes.common.rewards.readout import Readout, answer_header
from recipes.reward.network import HEAD, RewardRecord, is_stock_model
from recipes.reward.settings import RewardSettings


@dataclass(frozen=True)
class Start:
    weight_AH: Tensor
    readout: Readout
    seen: TrainedTexts
    run: SavedModel[RewardRecord] | None = None


def with_stock_start_as_base(settings: RewardSettings) -> RewardSettings:
    """An export or a published model is a base model that brings a head."""
    model = settings.model
    if not model.init_from or not is_stock_model(model.init_from):
        return settings
    if model.name not in (None, model.init_from):
        raise UserError(f"--model.init_from {model.init_from} is no run, so it is the model itself. Drop --model.name.")
    return settings.model_copy(update={"model": model.model_copy(update={"name": model.init_from, "init_from": None})})


def find_start(
    settings: RewardSettings,
    opening: Opening[RewardRecord],
    rows: RowEncoder,
    attributes: list[str],
    seen: TrainedTexts,
    world: World,
) -> Start | None:
    """A head that --model.name brings is used where it suits. One that --model.init_from names has to."""
    model, base, earlier = settings.model, opening.spec.base, opening.earlier
    if earlier:
        readout = earlier.details.readout(earlier.record.backbone.layers or base.layers, rows)
        outputs = earlier.details.attributes
    elif has_stock_head(base):
        readout, outputs = Readout((base.layers,)), list(base.config.id2label.values())
    elif model.init_from:
        raise UserError(f"{base.name} has no reward head to continue from. Name it with --model.name instead.")
    else:
        return None
    problem = _mismatch(settings, base, readout, outputs, attributes)
    if earlier and not problem:
        return Start(earlier.tensors(HEAD)["weight"], readout, seen, earlier)
    if not problem:
        weight = (
            torch.zeros(len(outputs), base.width) if settings.dry_run else world.from_main(lambda: stock_head(base))
        )
        if weight is not None:
            console.say(f"Starting from the head of {base.name}.")
            return Start(weight, readout, seen)
        problem = "has a head that is not one linear layer without a bias", "Name it with --model.name for a new head"
    if model.init_from:
        raise UserError(f"{model.init_from} {problem[0]}. {problem[1]}.")
    console.say(f"{base.name} {problem[0]}, so training starts with a new head.")
    return None


def _mismatch(
    settings: RewardSettings, base: BaseModel, readout: Readout, outputs: list[str], attributes: list[str]
) -> tuple[str, str] | None:
    """Why the head does not suit this run, and the remedy."""
    model, layer, pooled = settings.model, max(readout.layers), readout.mean_after is not None
    if outputs != attributes and max(len(outputs), len(attributes)) > 1:
        remedy = "Use the same attributes, in that order"
        return f"has the outputs {', '.join(outputs) or 'reward'}, unlike the data", remedy
    if {"auto": layer, "last": base.layers}.get(str(model.layer), model.layer) != layer:
        return f"reads layer {layer}", "Drop --model.layer"
    if model.pooling != "last" and not pooled:
        return "reads the last token alone", "Drop --model.pooling"
    if pooled and model.head != "linear":
        return "reads the mean over the answer, which only a linear head can", "Drop --model.head"
    return None


def has_stock_head(base: BaseModel) -> bool:
    return any(f"For{unit}Classification" in str(base.config.architectures) for unit in ("Sequence", "Token"))


def stock_head(base: BaseModel) -> Tensor | None:
    by_token = "ForTokenClassification" in str(base.config.architectures)
    auto_class = AutoModelForTokenClassification if by_token else AutoModelForSequenceClassification
    config = base.cut_config(1)  # the layers are not needed
    model = load_pretrained(auto_class, base, torch.device("cpu"), config=config, dtype=torch.float32)
    heads = [part for part in model.children() if part is not model.base_model and list(part.parameters())]
    if len(heads) != 1 or not isinstance(head := heads[0], torch.nn.Linear) or hasattr(model.base_model, "encoder"):
        return None
    return None if head.bias is not None and head.bias.any() else head.weight.detach()


def readout_to_try(settings: RewardSettings, base: BaseModel, rows: RowEncoder, as_format_1: bool) -> Readout:
    model, layer = settings.model, settings.model.layer
    if isinstance(layer, str):
        chooses = model.head == "linear" or (model.head_init == "fit" and not as_format_1)
        layers = candidate_layers(base) if layer == "auto" and chooses else [base.layers]
    elif layer > base.layers or (layer < base.layers and not base.can_be_cut):
        allowed = f"1 to {base.layers}" if base.can_be_cut else "only its last layer"
        raise UserError(f"--model.layer {layer} does not suit {base.name}, which offers {allowed}.")
    else:
        layers = [layer]
    return Readout(tuple(layers), None if model.pooling == "last" else answer_header(rows))
