"""Writing a backbone as a stock model, in safetensors, with its card, and uploading that."""

import copy
import functools
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from torch import Tensor
lazy from huggingface_hub import HfApi

from launcher import console
from launcher.errors import UserError, first_line
from launcher.run_folder import read_summary
from launcher.runtime.world import World
from recipes.common.model.backbone import Backbone
from recipes.common.model.loading import empty_model
from recipes.common.model.saved import SavedModel
from recipes.common.settings import ExportSettings
from recipes.common.text.encoder import Encoder

type Export = Callable[[ExportSettings, World], None]
# What an earlier upload may have left, and loading would prefer to the new files.
RIVAL_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.*")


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


def write_card(folder: Path, template: Path, saved: SavedModel[Any], settings: ExportSettings, **facts: Any) -> None:
    """It has the run's held-out figures, without those that name its files or subsets."""
    metrics = (read_summary(saved.folder.parent) or {}).get("metrics", {})
    held_out = {n: v for n, v in metrics.items() if re.fullmatch(r"(validation|test)/\w+", n) and v is not None}
    facts |= {"recipe": saved.recipe, "dtype": settings.dtype, "location": settings.push or "."}
    facts |= vars(saved.record) | vars(saved.details) | {"figures": console.rows_with_intervals(held_out)}
    (folder / "README.md").write_text(jinja2.Template(template.read_text()).render(facts), encoding="utf-8")


@contextmanager
def _hub_errors(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # its own, httpx's and its uploader's
        raise UserError(f"Cannot upload to {name}: {first_line(error)}\n{remedy}") from error


def pushing(export: Export) -> Export:
    """Gives an export command its --push. What the hub would refuse is found before the weights are loaded."""

    @functools.wraps(export)
    def export_and_push(settings: ExportSettings, world: World) -> None:
        if not (name := settings.push):
            return export(settings, world)
        hub = HfApi()
        with _hub_errors(name, "Check the network, and run `hf auth login` with a token that may write."):
            hub.whoami()
            is_private = hub.model_info(name).private if hub.repo_exists(name) else not settings.public
        if not is_private and not settings.public:
            raise UserError(f"{name} exists, and everyone can see it. Pass --public to upload there, or name another.")
        export(settings, world)
        again = shlex.join(["hf", "upload", name, str(settings.folder), *["--private"] * (not settings.public)])
        with _hub_errors(name, f"The export is whole. Once that is mended, run: {again}"):
            url = hub.create_repo(name, private=not settings.public, exist_ok=True)
            hub.upload_folder(
                repo_id=name, folder_path=settings.folder, commit_message="Upload model", delete_patterns=[*RIVAL_FILES]
            )
        return console.say(f"Uploaded to {url}, which is {'private' if is_private else 'public'}.")

    return export_and_push
