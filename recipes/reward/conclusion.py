"""The end of a run: the saved model, the final figures and the report."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from launcher import console
from launcher.run_folder import REPORT
from launcher.settings.base import without_folders
from launcher.statistics import RowScores, write_row_scores
from launcher.training.run import Run
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.load import Data
from recipes.common.feedback.records import Kind
from recipes.common.model.loading import BackboneSpec
from recipes.common.model.saved import save_backbone
from recipes.common.rewards.metrics import Judgement
from recipes.common.rewards.readout import Readout
from recipes.reward.evaluation.curve import learning_curve
from recipes.reward.evaluation.length import LengthTrend
from recipes.reward.evaluation.report import Heading, write_report
from recipes.reward.linear.selection import LinearHead
from recipes.reward.network import DOUBTS, HEAD, RewardRecord
from recipes.reward.task import BackboneTask, RewardTask


@dataclass(frozen=True)
class Outcome:
    task: RewardTask[Any]
    spec: BackboneSpec
    rows: RowEncoder
    readout: Readout
    linear: LinearHead | None
    inherited: dict[str, Tensor]  # weights of an earlier run that this one left as they were


def conclude(run: Run, outcome: Outcome, metrics: dict[str, float]) -> None:
    task, data, base = outcome.task, outcome.task.data, outcome.spec.base
    on_train = _judge_training_rows(task)
    trend = LengthTrend.of(on_train)
    run.save_model(task.model, partial(_write_model, outcome, on_train, trend))
    judgements = {}
    if len(data.validation):
        # The last validation is of the final weights, unless earlier ones were kept or this run resumed after it.
        is_current = metrics.get("train/best_step") in (None, metrics.get("train/steps"))
        latest = task.latest if is_current else None
        judgements["validation/"] = latest or task.judge(data.validation, "Validating")
    if len(data.test):
        judgements["test/"] = task.judge(data.test, "Testing")
        metrics = metrics | judgements["test/"].metrics("test/")
    details: dict[str, Any] = {"model": {"name": base.name, "revision": base.revision, "layer": outcome.spec.layers}}
    if not run.world.is_main:
        run.finish(metrics)
        return
    scores: dict[str, RowScores] = {}
    for prefix, found in judgements.items():
        metrics, scores = metrics | trend.metrics(found, prefix), scores | found.row_scores(prefix)
    judgement = judgements.get("test/") or judgements.get("validation/")
    verdict = judgement.verdict() if judgement else "Nothing was held out, so there is nothing to judge it by."
    curve, outlook = learning_curve(outcome.linear.held_out if outcome.linear else {}, data.train, task.objective)
    heading = Heading(run.home.name, _about(outcome, data), [*filter(None, [verdict, *data.notes, outlook])])
    write_report(run.folder / REPORT, heading, metrics, judgement, outcome.rows.encoder, run.history(), curve)
    write_row_scores(run.folder, scores)
    data.trained.write(run.folder)
    run.finish(metrics, **details, **({"learning_curve": curve} if curve else {}))
    for note in heading.notes:
        console.say(note)
    console.say(f"Report: {run.folder / REPORT}")
    console.say(f"Use it: python -m recipes.reward score {shlex.quote(str(run.folder))} FILE --output scores.jsonl")


def _judge_training_rows(task: RewardTask[Any]) -> Judgement:
    """A live backbone gets an evenly spaced tenth of them."""
    examples = task.data.train
    if isinstance(task, BackboneTask):
        count = min(len(examples), max(16, len(examples) // 10), 1024)
        examples = examples[np.linspace(0, len(examples) - 1, count).astype(int)]
    return task.judge(examples, "Measuring rewards")


def _about(outcome: Outcome, data: Data) -> dict[str, str]:
    spec = outcome.spec
    about = {"model": f"{without_folders(spec.base.name)}, {spec.layers} layers, {spec.tuning}, {spec.precision}"}
    for split, examples in (("training", data.train), ("validation", data.validation), ("test", data.test)):
        if len(examples):
            names = ", ".join(without_folders(examples.source_names[:10]))
            about[split] = f"{len(examples):,} rows of {names}{' and others' * (len(examples.source_names) > 10)}"
    return about


def _write_model(
    outcome: Outcome, on_train: Judgement, trend: LengthTrend, folder: Path, trained: dict[str, Tensor]
) -> None:
    task, rows, readout = outcome.task, outcome.rows, outcome.readout
    save_file({"weight": (head_AH := task.head.matrix().detach().cpu().contiguous())}, folder / HEAD)
    if outcome.linear and outcome.linear.doubts_KH is not None:
        (folder / DOUBTS).parent.mkdir()
        save_file({"doubts": outcome.linear.doubts_KH}, folder / DOUBTS)
    train, objective = task.data.train, task.objective
    details = RewardRecord(
        rows.max_length,
        rows.truncation,
        train.attributes,
        objective.weights_A.tolist(),
        objective.spreads_A.tolist(),
        steps=bool((train.column("kind") == Kind.STEPS).all()),
        reward_mean=float(on_train.rewards.mean()),
        reward_std=float(on_train.rewards.std()) or 1.0,
        pooled_layers=None if readout.mean_after is None else list(readout.layers),
        length_trend=trend,
    )
    weights = {name.removeprefix("backbone.model."): value for name, value in trained.items() if name != "head.weight"}
    stock_head_AH = head_AH if readout.mean_after is None else None  # a classifier reads the last token alone
    save_backbone(folder, outcome.spec, rows.encoder, outcome.inherited | weights, details, stock_head_AH)
