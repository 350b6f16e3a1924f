"""The `evaluate` command. The trained model and its reference are loaded one after the other, and only if needed."""

from dataclasses import replace
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from launcher.runtime.cuda import release_memory
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from launcher.storage import write_json
from recipes.common.data.sources import check_not_input, find_sources
from recipes.common.feedback.account import row_counts, show_account
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.overlap.leaks import TrainedTexts, leak_note, rows_to_measure
from recipes.common.feedback.prepare import prepare
from recipes.common.model.backbone import Backbone
from recipes.common.model.likelihood import most_tokens
from recipes.common.model.saved import LanguageRecord, SavedModel, chosen_precision, model_folder, trained_fingerprint
from recipes.common.rewards.answers import Answers, as_preferences
from recipes.common.rewards.likelihoods import cached_likelihoods
from recipes.dpo.settings import DpoLossSettings, EvaluateSettings
from recipes.dpo.task import DpoRecord, answered, judgement


def evaluate(settings: EvaluateSettings, world: World) -> None:
    sources, saved = find_sources([settings.file], "test"), SavedModel.of(settings.run, DpoRecord)
    check_not_input(sources, settings.output)
    details = saved.details
    spec = saved.spec(saved.base(settings.cache_dir, settings.base), chosen_precision(settings, world))
    rows = RowEncoder(saved.encoder(), details.max_length, spec.table_rows)
    whole = prepare(sources, settings.data, rows, settings.cache_dir)
    show_account("Data", whole, rows.max_length)
    kept = rows_to_measure(leaked := TrainedTexts.of_run(settings.run).cover(whole))
    examples, answers = as_preferences(whole[kept], np.array(details.ratings)), Answers(rows)

    def with_passes(backbone: Backbone) -> tuple[Backbone, PassRunner]:
        return backbone, backbone.pass_runner(world, most_tokens(spec.base, rows.max_length))

    def reference() -> tuple[Backbone, PassRunner]:
        start = details.started_from
        earlier: Any = SavedModel.of(start, LanguageRecord) if start and model_folder(start) else None
        if start and not (earlier and trained_fingerprint(earlier, spec) == details.start_fingerprint):
            raise UserError(f"This run is measured against {start}, which is gone or has changed. Restore that run.")
        untrained = replace(spec, tuning="frozen", trained_tokens=())
        return with_passes(
            earlier.backbone(spec, world.device, world.plan) if earlier else Backbone(untrained, world.device)
        )

    texts, likelihoods = answered(examples, answers), []
    for fingerprint, load in (
        (trained_fingerprint(saved, spec), lambda: with_passes(saved.backbone(spec, world.device, world.plan))),
        (details.start_fingerprint, reference),
    ):
        likelihoods.append(cached_likelihoods(texts, answers, spec, fingerprint, load, settings.cache_dir, world)[0])
        release_memory()
    judged = judgement(examples, answers, likelihoods[0] - likelihoods[1], DpoLossSettings.model_validate(details.loss))
    metrics, notes = judged.metrics(), [*filter(None, [judged.verdict(), leak_note("rows", leaked, kept)])]
    console.show_table(["result", "value"], console.rows_with_intervals(metrics))
    console.say("\n".join(notes))
    if settings.output and world.is_main:
        about = {
            "run": settings.run,
            "file": settings.file,
            "data": row_counts(whole) | {"rows_leaked": int(leaked.sum())},
        }
        write_json(settings.output, metrics | about | {"notes": notes})
