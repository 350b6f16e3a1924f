"""Training a reward model, top to bottom."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from launcher import console
from launcher.run_folder import CHECKPOINTS, read_summary
from launcher.runtime.trial_memory import reused
from launcher.runtime.world import World
from launcher.storage import digest
from launcher.training.loop import train
from launcher.training.run import Run, show_settings
from recipes.common import format_1
from recipes.common.feedback.account import show_checks
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.load import Data, load_data, shared_prompts
from recipes.common.feedback.overlap.leaks import TrainedTexts
from recipes.common.model import memory
from recipes.common.model.backbone import training_backbone
from recipes.common.model.loading import BackboneSpec
from recipes.common.opening import open_model, open_run
from recipes.common.rewards.features import Features, with_shallower
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.passes import workload
from recipes.common.rewards.readout import Readout
from recipes.reward.conclusion import Outcome, conclude
from recipes.reward.linear.frozen import frozen_features
from recipes.reward.linear.selection import HeadChoice, LinearHead
from recipes.reward.network import RewardRecord
from recipes.reward.settings import RewardSettings
from recipes.reward.start import Start, find_start, readout_to_try, with_stock_start_as_base
from recipes.reward.task import BackboneTask, FeatureTask, Head, RewardTask

DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True)
class Setup:
    """All that is decided before any weights are loaded."""

    settings: RewardSettings
    spec: BackboneSpec
    readout: Readout
    data: Data
    objective: Objective
    start: Start | None


def train_reward_model(settings: RewardSettings, world: World) -> None:
    settings = settings.resolved()
    as_format_1 = world.from_main(lambda: _resumes_format_1(settings))
    opening = open_model(
        with_stock_start_as_base(settings), world, RewardRecord, settings.model.tuning, DEFAULT_MAX_LENGTH
    )
    base, earlier = opening.spec.base, opening.earlier
    limits = opening.max_length, settings.data.truncation, max(opening.spec.vocabulary, base.text_config.vocab_size)
    rows = RowEncoder(opening.encoder, limits[0], limits[2], limits[1])
    seen = TrainedTexts.of_run(earlier.folder) if earlier else TrainedTexts()
    data = load_data(settings, rows, seen, as_format_1=as_format_1)
    start = None
    if earlier or not as_format_1:
        start = find_start(settings, opening, rows, data.train.attributes, seen, world)
    readout = start.readout if start else readout_to_try(settings, base, rows, as_format_1)
    objective = Objective.for_data(data.train, settings.loss, world.device)
    setup = Setup(settings, replace(opening.spec, layers=max(readout.layers)), readout, data, objective, start)
    if settings.dry_run:
        _dry_run(setup, world, rows)
        return

    former_inputs = partial(
        format_1.feedback_inputs, data.sources, settings.data, rows.encoder, limits, data.train.attributes
    )
    skipped = [row for whole in data.files.values() for row in whole.skipped()]
    with open_run(settings, world, opening, data.sources, data.counts(), skipped, former_inputs) as run:
        task, linear, start_metrics = _build_task(setup, run)
        if settings.train.solver == "fit":
            assert linear
            metrics = _finish_fit(run, task, linear, start_metrics)
        else:
            metrics = train(task, run, start_metrics)
        readout = linear.readout if linear else readout
        spec, inherited = replace(setup.spec, layers=max(readout.layers)), {}
        if earlier and spec.tuning == "frozen":  # the backbone stays as the earlier run left it
            spec, inherited = replace(spec, tuning=earlier.record.backbone.tuning), earlier.weights()
        conclude(run, Outcome(task, spec, rows, readout, linear, inherited), metrics)


def _resumes_format_1(settings: RewardSettings) -> bool:
    """Such a run must go on with the rows, the layer and the head that it began with."""
    folder = settings.output_dir
    if not (settings.resume and folder and any(folder.glob(f"{CHECKPOINTS}/step-*"))):
        return False
    return "rows_leaked" not in (read_summary(folder) or {}).get("data", {"rows_leaked": 0})


def _dry_run(setup: Setup, world: World, rows: RowEncoder) -> None:
    settings, spec, data = setup.settings, setup.spec, setup.data
    show_checks(
        data.files["train"], shared_prompts(data.train, data.files.get("validation", data.validation)), rows.encoder
    )
    show_settings(settings, world)
    memory.estimate(spec, world.plan, settings, workload(data.train, spec.pad_to))
    if spec.tuning == "frozen":
        reads = sum(len(whole.arrays["reads"]) for whole in data.files.values())
        size = reads * len(with_shallower(setup.readout, spec.base).channels) * spec.base.width * spec.dtype.itemsize
        console.say(f"Estimated feature cache: {size / 1e6:,.1f} MB on disk, in {settings.cache_dir}")


def _build_task(setup: Setup, run: Run) -> tuple[RewardTask[Any], LinearHead | None, dict[str, float]]:
    """The task, what was learned from frozen features if they were used, and the start's validation metrics."""
    settings, spec, data, objective, start = setup.settings, setup.spec, setup.data, setup.objective, setup.start
    world, device, frozen = run.world, run.world.device, spec.tuning == "frozen"
    fit = settings.train.solver == "fit" or settings.model.head_init == "fit"
    earlier = start.run if start else None
    linear, features, weight = None, {}, start.weight_AH if start else None
    if frozen or fit:
        store, done = frozen_features(list(data.files.values()), spec, setup.readout, earlier, settings, world)
        run.summary["data"] |= done.counts()
        if done.seconds:
            run.side_metrics["speed/feature_tokens_per_second"] = done.tokens / done.seconds
            run.side_metrics["speed/feature_seconds"] = done.seconds
        of_train = partial(Features.of_file, store, examples=data.train)
        seen = start.seen.cover(data.train) if start else None
        choice = HeadChoice(
            of_train, data.train, objective, world, settings.data.split_seed, settings.train.l2, weight, seen
        )
        key = digest(store.folder.name, choice.fingerprint(), repr(setup.readout), fit)
        linear = reused("head", key, partial(choice.choose, setup.readout, fit=fit, curve=True))
        channels, spec = linear.readout.channels, replace(spec, layers=max(linear.readout.layers))
        features = {whole.arrays.key: Features.of_file(store, channels, whole) for whole in data.files.values()}
    scale = objective.spreads_A[:, None] * (linear.scale_H if linear else torch.ones(spec.base.width)).to(device)

    def head_with(weight_AH: torch.Tensor | None) -> Head:
        return Head(torch.zeros_like(scale) if weight_AH is None else weight_AH.to(device), scale)

    task: RewardTask[Any] = FeatureTask(data, head_with(weight), objective, features)
    # A new adapter changes nothing yet, so the frozen features give the start's figures.
    start_metrics = task.evaluate() if start and linear else {}
    if fit and linear:
        fitted = FeatureTask(data, head_with(linear.weight_AH), objective, features)
        metrics = fitted.evaluate()
        is_worse = bool(start_metrics) and not metrics["validation/loss"] <= start_metrics["validation/loss"]
        if settings.train.keep_best and world.from_main(lambda: is_worse):
            console.say("Keeping the head that this run began with, whose validation loss is lower than the fit's.")
        else:
            task, start_metrics = fitted, metrics
    if frozen:
        return task, linear, start_metrics
    backbone, passes = training_backbone(spec, settings, world, earlier.weights() if earlier else None)
    task = BackboneTask(data, task.head, objective, backbone, passes)
    return task, linear, task.evaluate() if start and not linear and not run.checkpoint else start_metrics


def _finish_fit(run: Run, task: RewardTask[Any], linear: LinearHead, metrics: dict[str, float]) -> dict[str, float]:
    assert linear.l2
    for step, (layer, point) in enumerate(linear.path, 1):
        run.log(step, {"fit/layer": layer, "fit/l2": point.l2, "fit/cv_loss": point.loss})
    on_train = task.judge(task.data.train, "")
    weights, judged = task.data.train.weights, on_train.judged
    metrics = metrics | {"train/loss": float(np.average(on_train.losses, weights=weights))}
    if judged.any():
        metrics["train/accuracy"] = float(np.average(on_train.right[judged], weights=weights[judged]))
    run.log(len(linear.path) + 1, metrics)
    return metrics | {"fit/layer": max(linear.readout.layers), "fit/l2": linear.l2}
