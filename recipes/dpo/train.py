"""Aligning a language model with feedback, top to bottom."""

import shlex
from collections import Counter
from pathlib import Path

import numpy as np
from torch import Tensor

from launcher import console
from launcher.runtime.world import World
from launcher.statistics import write_row_scores
from launcher.training.loop import train
from launcher.training.run import show_settings
from launcher.training.schedule import Schedule
from recipes.common.feedback.account import show_checks
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.load import load_data, shared_prompts
from recipes.common.feedback.records import Kind
from recipes.common.model import memory
from recipes.common.model.backbone import training_backbone
from recipes.common.model.likelihood import most_tokens
from recipes.common.model.saved import LanguageRecord, save_backbone, trained_fingerprint
from recipes.common.opening import open_model, open_run
from recipes.common.rewards.answers import Answers, as_preferences, mean_ratings
from recipes.common.rewards.likelihoods import AnsweredTexts, cached_likelihoods
from recipes.common.rewards.passes import workload
from recipes.dpo.settings import DpoSettings
from recipes.dpo.task import DpoRecord, DpoTask

DEFAULT_MAX_LENGTH = 4096


def align_language_model(settings: DpoSettings, world: World) -> None:
    settings = settings.resolved()
    opening = open_model(
        settings, world, LanguageRecord, settings.model.tuning, DEFAULT_MAX_LENGTH, language_model=True
    )
    spec, earlier, encoder = opening.spec, opening.earlier, opening.encoder
    rows = RowEncoder(encoder, opening.max_length, spec.table_rows, settings.data.truncation)
    data, most = load_data(settings, rows), most_tokens(spec.base, opening.max_length)
    if np.isin(data.train.column("kind"), (Kind.RATING, Kind.STEPS)).any():
        console.say(
            "Ratings above the mean, and solutions whose steps are all right, count as liked; others as disliked."
        )
    ratings = mean_ratings(data.train)
    examples, validation, test = (as_preferences(part, ratings) for part in (data.train, data.validation, data.test))
    if settings.dry_run:
        show_checks(data.files["train"], shared_prompts(data.train, data.validation), encoder)
        show_settings(settings, world)
        memory.estimate(spec, world.plan, settings, workload(examples, spec.pad_to), most)
        return

    skipped = [row for whole in data.files.values() for row in whole.skipped()]
    with open_run(settings, world, opening, data.sources, data.counts(), skipped, dict) as run:
        backbone, passes = training_backbone(spec, settings, world, opening.weights(), most)
        task = DpoTask(examples, Answers(rows), settings.loss, backbone, passes)
        start, counts = trained_fingerprint(earlier, spec) if earlier else None, Counter[str]()

        def reference(texts: AnsweredTexts) -> np.ndarray:
            """Until the loop begins, the model is its own reference, also in a run that is about to resume."""
            values, done = cached_likelihoods(
                texts, task.answers, spec, start, lambda: (backbone, passes), settings.cache_dir, world
            )
            counts.update(done.counts())
            run.side_metrics["speed/feature_seconds"] = run.side_metrics.get("speed/feature_seconds", 0) + done.seconds
            return values

        task.take_references(
            reference, Schedule(len(examples), settings.seed, settings.train).reached(), validation, test
        )
        run.summary["data"] |= counts
        metrics = train(task, run)
        is_current = metrics.get("train/best_step") in (None, metrics["train/steps"])
        judged = (task.latest if is_current else None) or (
            task.judge(validation, "Validating") if len(validation) else None
        )
        metrics |= task.judge(test, "Testing").metrics("test/") if len(test) else {}

        def write(folder: Path, trained: dict[str, Tensor]) -> None:
            weights = {name.removeprefix("model."): value for name, value in trained.items()}
            origin = str(earlier.folder) if earlier else None
            details = DpoRecord(rows.max_length, 0, True, settings.loss.model_dump(), origin, start, ratings.tolist())
            save_backbone(folder, spec, encoder, weights, details)
            data.trained.write(run.folder)
            write_row_scores(run.folder, judged.row_scores("validation/") if judged else {})

        run.save_model(backbone, write)
        run.finish(metrics, model={"name": spec.base.name, "revision": spec.base.revision})
        if judged and (verdict := judged.verdict()):
            console.say(verdict)
        console.say(f'Use it: python -m recipes.dpo generate {shlex.quote(str(run.folder))} --prompt "..."')
