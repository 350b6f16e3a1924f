"""Fine-tuning a causal language model, top to bottom."""

import shlex
from pathlib import Path

import numpy as np
from torch import Tensor

from launcher import console
from launcher.runtime.world import World
from launcher.training.loop import train
from launcher.training.run import Run, show_settings
from launcher.training.schedule import Schedule, balance, micro_batches
from recipes.causal_lm.data.blocks import Blocks
from recipes.causal_lm.data.load import load_data, show_account
from recipes.causal_lm.settings import CausalSettings
from recipes.causal_lm.task import CausalTask, limit_budget, measure
from recipes.common.data.accounts import quoted, write_skipped
from recipes.common.model import memory
from recipes.common.model.backbone import training_backbone
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import save_backbone, starting_point

DEFAULT_BLOCK_LENGTH = 1024


def train_language_model(settings: CausalSettings, world: World) -> None:
    settings = settings.resolved()
    model = settings.model
    base, encoder, earlier = starting_point(settings, "causal_lm", model.tuning)
    spec = BackboneSpec(
        base,
        world.precision,
        model.tuning,
        model.quantization,
        settings.lora,
        language_model=True,
        vocabulary=len(encoder.tokenizer),
    )
    length = base.max_length(settings.data.max_length, DEFAULT_BLOCK_LENGTH)
    data = load_data(settings, encoder, length)
    counts = data.counts | {"tokens_padded": _padding(data.train, settings, world, length, spec)}
    show_account(counts)
    if settings.dry_run:
        console.say(f"The first block: {quoted(encoder.decode(data.train[:1].unpack()[0][0]))}")
        console.say(f"Its targets: {quoted(encoder.decode(data.train[:1].unpack()[2]))}")
        show_settings(settings, world)
        memory.show_estimate(spec, world.plan, settings.train, int(data.train.lengths.max()))
        return

    memory.check_fits(spec, world.plan, settings.train.optimizer)  # before --overwrite deletes anything
    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    inputs = {"base model's weights": base.fingerprint} | {f"{name} data": p.corpus.key for name, p in parts.items()}
    with Run(settings, world, inputs, counts) as run:
        if world.is_main:
            write_skipped(run.folder, data.train.corpus.facts["skipped"])
        backbone = training_backbone(spec, settings, world, length, earlier.weights() if earlier else None)
        limit_budget(world, base, length)
        task = CausalTask(backbone, data.train, data.validation, encoder, world)
        # Without validation text, progress is shown on the training text, and labelled as that.
        sample = data.train[:0] if len(data.validation) else _sample(data.train)
        start = task.evaluate()
        before = start | measure(backbone, sample, encoder, world, "train/")
        metrics = train(task, run, start)
        metrics |= measure(backbone, sample, encoder, world, "train/")
        metrics |= measure(backbone, data.test, encoder, world, "test/")

        def write(folder: Path, trained: dict[str, Tensor]) -> None:
            weights = {name.removeprefix("model."): value for name, value in trained.items()}
            facts = {"recipe": "causal_lm", "max_length": length, "overlap": settings.data.overlap}
            save_backbone(folder, spec, encoder, weights, facts | {"chat": bool(data.train.corpus["is_chat"].any())})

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


def _padding(blocks: Blocks, settings: CausalSettings, world: World, length: int, spec: BackboneSpec) -> int:
    """Pad tokens in the first epoch."""
    lengths, schedule = blocks.lengths, Schedule(len(blocks), settings.seed, settings.train)
    if settings.data.padding == "max_length":
        return int((length - lengths).sum())
    if settings.data.padding == "none" and spec.base.packs:
        return 0
    memory.set_token_budget(spec, world, settings.train)
    limit_budget(world, spec.base, length)
    shares = (s for step in range(schedule.steps_per_epoch) for s in balance(schedule.batch(step), lengths, world.size))
    passes = (lengths[chosen] for share in shares for chosen in micro_batches(share, lengths, world.token_budget))
    return int(sum((part.max() - part).sum() for part in passes))
