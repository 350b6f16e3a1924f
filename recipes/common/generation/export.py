"""The `export` command: a stock language model that needs nothing of this package."""

import copy
from pathlib import Path

lazy from transformers import AutoModelForCausalLM

from launcher import console
from launcher.runtime.world import DTYPES, World
from launcher.storage import atomic
from recipes.common.generation.prompts import end_ids, start_id
from recipes.common.model.exporting import check_export_target, pushing, stock_config, write_card, write_stock_model
from recipes.common.model.saved import LanguageRecord, SavedModel
from recipes.common.settings import ExportSettings

CARD = Path(__file__).parent / "model_card.md.jinja"


@pushing
def export(settings: ExportSettings, world: World) -> None:
    check_export_target(settings.folder)
    saved = SavedModel.of(settings.run, LanguageRecord)
    backbone, encoder = saved.for_command(settings, world), saved.encoder()
    state, config, ends = backbone.merged_state(DTYPES[settings.dtype]), stock_config(backbone), end_ids(encoder)
    config.eos_token_id = ends if len(ends) > 1 else encoder.end_id
    generation = copy.deepcopy(backbone.model.generation_config)
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [id_ for id_ in dict.fromkeys([*ends, *known]) if id_ is not None]
    remote, start = backbone.spec.base.trust_remote_code, encoder.decode([start_id(encoder)])
    with atomic(settings.folder) as draft:
        write_stock_model(draft, AutoModelForCausalLM, config, lambda _: state, encoder, remote, generation)
        write_card(draft, CARD, saved, settings, start=start)
    console.say(f"Exported to {settings.folder} in {settings.dtype}. Load it with AutoModelForCausalLM.")
    if not saved.details.chat:
        console.say(f"In training, a document began with {start}.")
