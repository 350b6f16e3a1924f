"""Using a fine-tuned language model: evaluate, generate and export."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
lazy from transformers import AutoModelForCausalLM, GenerationConfig, TextStreamer

from launcher import console
from launcher.errors import UserError
from launcher.runtime.cuda import release_memory
from launcher.runtime.world import DTYPES, World
from launcher.storage import atomic, write_json
from recipes.causal_lm.data.corpus import start_id
from recipes.causal_lm.data.load import find_text, read_corpus, whole_blocks
from recipes.causal_lm.settings import EvaluateSettings, GenerateSettings
from recipes.causal_lm.task import LanguageRecord, measure, most_tokens
from recipes.common.data.sources import check_not_input
from recipes.common.model.backbone import Backbone
from recipes.common.model.exporting import check_export_target, stock_config, write_stock_model
from recipes.common.model.saved import SavedModel
from recipes.common.settings import ExportSettings
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat, message


def evaluate(settings: EvaluateSettings, world: World) -> None:
    sources = find_text([settings.file], "test")
    check_not_input(sources, settings.output)
    saved = SavedModel.of(settings.run, LanguageRecord)
    encoder, length = saved.encoder(), saved.details.max_length
    corpus = read_corpus(sources, "test", settings.data, encoder, settings.cache_dir)
    blocks, backbone = whole_blocks(corpus, length, saved.details.overlap), saved.for_command(settings, world)
    passes = backbone.pass_runner(world, most_tokens(backbone.spec.base, length))
    metrics = measure(backbone, blocks, encoder, passes, "") | {"tokens": int(blocks.targets.sum())}
    console.show_table(["result", "value"], metrics.items())
    if settings.output and world.is_main:
        write_json(settings.output, metrics)


def _end_ids(encoder: Encoder) -> list[int]:
    return sorted({encoder.end_id, encoder.end_of_turn_id or encoder.end_id})


def generate(settings: GenerateSettings, world: World) -> None:
    saved = SavedModel.of(settings.run, LanguageRecord)
    encoder = saved.encoder()
    if settings.format == "chat" or (settings.format == "auto" and saved.details.chat):
        (ids,) = encoder.tokenize([encoder.render(Chat([message("user", settings.prompt)]), for_answer=True)])
        shown = ""
    else:
        # In training a space belonged to the word after it, so the model has never seen a text end with one.
        shown = settings.prompt.rstrip(" ")
        ids = np.r_[start_id(encoder), encoder.tokenize([shown])[0]]
    backbone = saved.for_command(settings, world, padded=True)
    positions = backbone.spec.base.positions or len(ids) + settings.max_new_tokens
    if len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model has {positions:,} positions. Shorten it.")
    limit = min(settings.max_new_tokens, positions - len(ids))
    if settings.compare:
        console.say("Fine-tuned:")
    _stream(backbone, encoder, ids, shown, limit, settings)
    if settings.compare:
        spec = replace(backbone.spec, tuning="frozen", trained_tokens=())
        del backbone
        release_memory()
        console.say("\nBase model:")
        _stream(Backbone(spec, world.device), encoder, ids, shown, limit, settings)


def _stream(
    backbone: Backbone, encoder: Encoder, ids: np.ndarray, shown: str, limit: int, settings: GenerateSettings
) -> None:
    sampling: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": settings.top_k}
    model, ends = backbone.for_generation(), _end_ids(encoder)
    model.generation_config = GenerationConfig(
        max_new_tokens=limit,
        repetition_penalty=settings.repetition_penalty,
        eos_token_id=ends,
        pad_token_id=ends[0],
        do_sample=settings.temperature > 0,
        **(sampling if settings.temperature else {}),
    )
    torch.manual_seed(settings.seed)
    # Decoded together with its continuation, the prompt keeps the space between them.
    streamer = TextStreamer(encoder.tokenizer, skip_prompt=not shown, skip_special_tokens=True)
    inputs = torch.from_numpy(ids).long()[None].to(backbone.device)
    with torch.inference_mode():
        model.generate(inputs, attention_mask=torch.ones_like(inputs), streamer=streamer)


def export(settings: ExportSettings, world: World) -> None:
    check_export_target(settings.folder)
    saved = SavedModel.of(settings.run, LanguageRecord)
    backbone, encoder = saved.for_command(settings, world), saved.encoder()
    state, config = backbone.merged_state(DTYPES[settings.dtype]), stock_config(backbone)
    config.eos_token_id = _end_ids(encoder) if len(_end_ids(encoder)) > 1 else encoder.end_id
    generation = copy.deepcopy(backbone.model.generation_config)
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [id_ for id_ in dict.fromkeys([*_end_ids(encoder), *known]) if id_ is not None]
    remote = backbone.spec.base.trust_remote_code
    with atomic(settings.folder) as draft:
        write_stock_model(draft, AutoModelForCausalLM, config, lambda _: state, encoder, remote, generation)
    console.say(f"Exported to {settings.folder} in {settings.dtype}. Load it with AutoModelForCausalLM.")
    if not saved.details.chat:
        console.say(f"In training, a document began with {encoder.decode([start_id(encoder)])}.")
