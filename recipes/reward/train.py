"""Training a reward model, top to bottom."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from launcher import console
from launcher.errors import UserError
from launcher.run_folder import REPORT
from launcher.runtime.world import World
from launcher.training.loop import train
from launcher.training.run import Run, show_settings
from recipes.common import format_1
from recipes.common.model import memory
from recipes.common.model.backbone import training_backbone
from recipes.common.model.base_model import BaseModel
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import SavedModel, save_backbone
from recipes.common.opening import open_model, open_run
from recipes.reward.data.account import show_checks
from recipes.reward.data.encoding import RowEncoder
from recipes.reward.data.load import Data, load_data, shared_prompts
from recipes.reward.data.records import Kind
from recipes.reward.evaluation.report import write_report
from recipes.reward.linear.features import candidate_layers
from recipes.reward.linear.selection import LinearHead, cached_features, choose_head
from recipes.reward.losses import Objective
from recipes.reward.network import HEAD, RewardRecord
from recipes.reward.settings import RewardSettings
from recipes.reward.task import BackboneTask, FeatureTask, Head, RewardTask

DEFAULT_MAX_LENGTH = 4096


def train_reward_model(settings: RewardSettings, world: World) -> None:
    settings = settings.resolved()
    opening = open_model(settings, world, RewardRecord, settings.model.tuning, DEFAULT_MAX_LENGTH)
    base, earlier = opening.spec.base, opening.earlier
    layers = _layers_to_try(settings, base, earlier)
    spec = replace(opening.spec, layers=max(layers))
    limits = opening.max_length, settings.data.truncation, max(spec.vocabulary, base.text_config.vocab_size)
    rows = RowEncoder(opening.encoder, limits[0], limits[2], limits[1])
    data = load_data(settings, rows)
    objective = Objective.for_data(data.train, settings.loss, world.device)
    if settings.dry_run:
        _dry_run(settings, world, spec, layers, data, rows)
        return

    former_inputs = partial(
        format_1.feedback_inputs, data.sources, settings.data, rows.encoder, limits, data.train.attributes
    )
    skipped = [row for whole in data.files.values() for row in whole.skipped()]
    with open_run(settings, world, opening, data.sources, data.counts(), skipped, former_inputs) as run:
        task, linear, start_metrics = _build_task(settings, run, spec, layers, data, objective, earlier)
        if settings.train.solver == "fit":
            assert linear
            metrics = _log_fit(run, task, linear)
        else:
            metrics = train(task, run, start_metrics)
        spec = replace(spec, layers=linear.layer if linear else spec.layers)
        details = {"model": {"name": base.name, "revision": base.revision, "layer": spec.layers}}
        run.save_model(task.model, partial(_write_model, task, spec, rows, _reward_statistics(task)))
        _conclude(run, task, rows, metrics, details)


def _layers_to_try(settings: RewardSettings, base: BaseModel, earlier: SavedModel[RewardRecord] | None) -> list[int]:
    layer = settings.model.layer
    if earlier:
        was = earlier.record.backbone.layers or base.layers
        if layer not in ("auto", was) and (layer, was) != ("last", base.layers):
            raise UserError(f"{settings.model.init_from} reads layer {was}. Drop --model.layer.")
        return [was]
    if isinstance(layer, str):
        return candidate_layers(base) if (layer, settings.model.head) == ("auto", "linear") else [base.layers]
    if layer > base.layers or (layer < base.layers and not base.can_be_cut):
        allowed = f"1 to {base.layers}" if base.can_be_cut else "only its last layer"
        raise UserError(f"--model.layer {layer} does not suit {base.name}, which offers {allowed}.")
    return [layer]


def _dry_run(
    settings: RewardSettings, world: World, spec: BackboneSpec, layers: list[int], data: Data, rows: RowEncoder
) -> None:
    show_checks(data.files["train"], shared_prompts(data.train, data.validation), rows.encoder)
    show_settings(settings, world)
    memory.show_estimate(spec, world.plan, settings.train, int(data.train.column("cost").max()))
    if spec.tuning == "frozen":
        reads = sum(len(whole.arrays["reads"]) for whole in data.files.values())
        kept = len({*layers, *(layer for layer in candidate_layers(spec.base) if layer < max(layers))})
        size = reads * kept * spec.base.text_config.hidden_size * spec.dtype.itemsize
        console.say(f"Estimated feature cache: {size / 1e6:,.1f} MB on disk, in {settings.cache_dir}")


def _build_task(
    settings: RewardSettings,
    run: Run,
    spec: BackboneSpec,
    layers: list[int],
    data: Data,
    objective: Objective,
    earlier: SavedModel[RewardRecord] | None,
) -> tuple[RewardTask[Any], LinearHead | None, dict[str, float]]:
    """The task, what was learned from frozen features if they were used, and the start's validation metrics."""
    world, device, frozen = run.world, run.world.device, spec.tuning == "frozen"
    fit = not earlier and (settings.train.solver == "fit" or settings.model.head_init == "fit")
    linear, features = None, {}
    if frozen or fit:
        caches = cached_features(data, spec, layers, settings, run)
        linear = world.from_main(partial(choose_head, caches["train"], data, layers, objective, settings, fit))
        features = {cache.examples.arrays.key: cache.read(linear.layer) for cache in caches.values()}
    if earlier and earlier.details.attributes != data.train.attributes:
        raise UserError(f"{settings.model.init_from} has the attributes {earlier.details.attributes}. Use the same.")
    scale = objective.spreads_A[:, None] * (linear.scale_H if linear else torch.ones(spec.base.width)).to(device)
    weight = earlier.tensors(HEAD)["weight"] if earlier else linear.weight_AH if linear else None
    head = Head(torch.zeros_like(scale) if weight is None else weight.to(device), scale)
    if frozen:
        return FeatureTask(data, head, objective, features), linear, {}
    # A new adapter changes nothing yet, so the frozen features give the start's figures.
    start_metrics = FeatureTask(data, head, objective, features).evaluate() if fit else {}
    backbone, passes = training_backbone(spec, settings, world, earlier.weights() if earlier else None)
    return BackboneTask(data, head, objective, backbone, passes), linear, start_metrics


def _log_fit(run: Run, task: RewardTask[Any], linear: LinearHead) -> dict[str, float]:
    assert linear.chosen
    for step, (layer, point) in enumerate(linear.path, 1):
        run.log(step, {"fit/layer": layer, "fit/l2": point.l2, "fit/cv_loss": point.loss})
    on_train = task.judge(task.data.train, "").metrics("train/")
    metrics = task.evaluate() | {name: on_train[name] for name in ("train/loss", "train/accuracy") if name in on_train}
    run.log(len(linear.path) + 1, metrics)
    return metrics | {"fit/layer": linear.layer, "fit/l2": linear.chosen.l2}


def _reward_statistics(task: RewardTask[Any]) -> tuple[float, float]:
    """Of the final model on the training rows; a live backbone gets an evenly spaced tenth of them."""
    examples = task.data.train
    if isinstance(task, BackboneTask):
        count = min(len(examples), max(16, len(examples) // 10), 1024)
        examples = examples[np.linspace(0, len(examples) - 1, count).astype(int)]
    rewards = task.judge(examples, "Measuring rewards").rewards
    return float(rewards.mean()), float(rewards.std()) or 1.0


def _write_model(
    task: RewardTask[Any],
    spec: BackboneSpec,
    rows: RowEncoder,
    statistics: tuple[float, float],
    folder: Path,
    trained: dict[str, Tensor],
) -> None:
    save_file({"weight": task.head.matrix().detach().cpu().contiguous()}, folder / HEAD)
    train, objective = task.data.train, task.objective
    outputs = train.attributes, objective.weights_A.tolist(), objective.spreads_A.tolist()
    steps = bool((train.column("kind") == Kind.STEPS).all())
    details = RewardRecord(rows.max_length, rows.truncation, *outputs, steps, *statistics)
    weights = {name.removeprefix("backbone.model."): value for name, value in trained.items() if name != "head.weight"}
    save_backbone(folder, spec, rows.encoder, weights, details)


def _conclude(
    run: Run, task: RewardTask[Any], rows: RowEncoder, metrics: dict[str, float], details: dict[str, dict]
) -> None:
    data, judgement = task.data, None
    if len(data.validation):
        # The last validation is of the final weights, unless earlier ones were kept or this run resumed after it.
        is_current = task.latest and metrics.get("train/best_step") in (None, metrics.get("train/steps"))
        judgement = task.latest if is_current else task.judge(data.validation, "Validating")
    if len(data.test):
        judgement = task.judge(data.test, "Testing")
        metrics = metrics | judgement.metrics("test/")
    if run.world.is_main:
        write_report(run.folder / REPORT, run.home.name, metrics, judgement, rows.encoder, run.history())
    run.finish(metrics, **details)
    if judgement and (verdict := judgement.length_verdict()):
        console.say(verdict)
    console.say(f"Report: {run.folder / REPORT}")
    console.say(f"Use it: python -m recipes.reward score {shlex.quote(str(run.folder))} FILE --output scores.jsonl")
