"""Fine-tuning a causal language model, top to bottom."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from launcher import console
from launcher.runtime.batching import balance, micro_batches
from launcher.runtime.world import World
from launcher.training.loop import train
from launcher.training.run import show_settings
from launcher.training.schedule import Schedule
from recipes.causal_lm.data.blocks import Blocks
from recipes.causal_lm.data.load import load_data, marked, show_account
from recipes.causal_lm.settings import CausalSettings
from recipes.causal_lm.task import CausalTask, measure, workload
from recipes.common import format_1
from recipes.common.model import memory
from recipes.common.model.backbone import training_backbone
from recipes.common.model.footprint import Footprint
from recipes.common.model.likelihood import most_tokens
from recipes.common.model.loading import BackboneSpec, with_end_token_trained
from recipes.common.model.saved import LanguageRecord, save_backbone
from recipes.common.opening import open_model, open_run

DEFAULT_BLOCK_LENGTH, DEFAULT_CHAT_LENGTH = 1024, 8192


def train_language_model(settings: CausalSettings, world: World) -> None:
    settings = settings.resolved()
    opening = open_model(
        settings, world, LanguageRecord, settings.model.tuning, DEFAULT_BLOCK_LENGTH, language_model=True
    )
    base, encoder = opening.spec.base, opening.encoder
    chat_length = base.max_length(settings.data.max_length, DEFAULT_CHAT_LENGTH)
    data = load_data(settings, encoder, opening.max_length, chat_length, opening.spec.packed)
    length = data.counts["block_length"]
    spec = replace(opening.spec, pad_to=opening.spec.pad_to and length)
    if data.train.corpus["is_chat"].any():
        spec = with_end_token_trained(spec, encoder.end_of_turn_id)
    most = most_tokens(base, max(opening.max_length, int(data.train.lengths.max())))
    counts = data.counts | {"tokens_padded": _padding(data.train, settings, world, most, spec)}
    show_account(counts)
    if settings.dry_run:
        console.say("The first block, with its trained tokens between ⟦ and ⟧:")
        for branch in marked(data.train, encoder):
            console.say(f"  {branch}")
        show_settings(settings, world)
        memory.estimate(spec, world.plan, settings, workload(data.train, spec.pad_to), most)
        return

    former_inputs = partial(format_1.text_inputs, data.sources, settings.data, encoder)
    with open_run(
        settings, world, opening, data.sources, counts, data.train.corpus.facts.skipped, former_inputs
    ) as run:
        backbone, passes = training_backbone(spec, settings, world, opening.weights(), most)
        task = CausalTask(backbone, data.train, data.validation, encoder, passes)
        # Without validation text, progress is shown on the training text, and labelled as that.
        reached = data.train[Schedule(len(data.train), settings.seed, settings.train).reached()]
        sample = data.train[:0] if len(data.validation) else _sample(reached)
        start = task.evaluate()
        before = start | measure(backbone, sample, encoder, passes, "train/")
        metrics = train(task, run, start)
        metrics |= measure(backbone, sample, encoder, passes, "train/")
        metrics |= measure(backbone, data.test, encoder, passes, "test/")

        def write(folder: Path, trained: dict[str, Tensor]) -> None:
            weights = {name.removeprefix("model."): value for name, value in trained.items()}
            details = LanguageRecord(length, settings.data.overlap, bool(data.train.corpus["is_chat"].any()))
            save_backbone(folder, spec, encoder, weights, details)

        run.save_model(backbone, write)
        measured = data.validation if len(data.validation) else sample
        kind = "validation text" if len(data.validation) else "training text, which shows memory rather than skill"
        console.say(f"Before and after, on {measured.targets.sum():,} tokens of {kind}:")
        run.finish(
            {key: value for name in before for key, value in ((f"{name}_before", before[name]), (name, metrics[name]))}
            | metrics,
            model={"name": base.name, "revision": base.revision},
            measured_tokens=int(measured.targets.sum()),
        )
        console.say(f'Use it: python -m recipes.causal_lm generate {shlex.quote(str(run.folder))} --prompt "..."')


def _sample(blocks: Blocks) -> Blocks:
    """Evenly spaced blocks: all of a short text, and a twentieth of a long one, within bounds."""
    tokens = int(blocks.lengths.sum())
    count = max(1, round(len(blocks) * min(max(2048, tokens / 20), 2**18, tokens) / tokens))
    return blocks[np.unique(np.linspace(0, len(blocks) - 1, count).astype(int))]


def _padding(blocks: Blocks, settings: CausalSettings, world: World, most: int | None, spec: BackboneSpec) -> int:
    """Pad tokens in the first epoch."""
    lengths, schedule = blocks.lengths, Schedule(len(blocks), settings.seed, settings.train)
    if spec.pad_to:
        return int((spec.pad_to - lengths).sum())
    if spec.packed:
        return 0
    budget = min(
        world.gather([memory.pass_tokens(Footprint(spec, world.plan, settings.train.optimizer), settings.train, most)])
    )
    shares = (s for step in range(schedule.steps_per_epoch) for s in balance(schedule.batch(step), lengths, world.size))
    passes = (lengths[chosen] for share in shares for chosen in micro_batches(share, lengths, budget))
    return int(sum((part.max() - part).sum() for part in passes))
