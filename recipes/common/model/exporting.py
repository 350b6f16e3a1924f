"""Writing a backbone as a stock model, in safetensors."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.errors import UserError
from recipes.common.model.backbone import Backbone
from recipes.common.model.loading import empty_model
from recipes.common.text.encoder import Encoder


def check_export_target(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Export into a new folder.")


def stock_config(backbone: Backbone) -> Any:
    """The config of the model that `Backbone.merged_state` describes."""
    config = copy.deepcopy(backbone.model.config)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    if not backbone.spec.base.trust_remote_code and hasattr(config, "auto_map"):
        del config.auto_map
    return config


def write_stock_model(
    folder: Path,
    auto_class: Any,
    config: Any,
    state_for: Callable[[Any], dict[str, Tensor]],
    encoder: Encoder,
    trust_remote_code: bool,
    generation_config: Any = None,
) -> None:
    """`state_for` gets the empty model, and returns all of its weights."""
    model = empty_model(auto_class, config, attn_implementation="eager", trust_remote_code=trust_remote_code)
    model.load_state_dict(state_for(model), assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    if generation_config:  # written as it is: transformers refuses to save some that it ships with
        generation_config.to_json_file(folder / "generation_config.json")
    encoder.tokenizer.save_pretrained(folder)
