"""The `evaluate` command."""

from launcher import console
from launcher.runtime.world import World
from launcher.storage import write_json
from launcher.training.run import rows_with_intervals
from recipes.common.data.sources import check_not_input, find_sources
from recipes.reward.data.load import row_counts, show_account
from recipes.reward.data.prepare import prepare
from recipes.reward.evaluation import rewardbench
from recipes.reward.evaluation.metrics import Judgement
from recipes.reward.evaluation.report import write_report
from recipes.reward.model import RewardModel
from recipes.reward.settings import EvaluateSettings
from recipes.reward.task import outputs_in_order


def evaluate(settings: EvaluateSettings, world: World) -> None:
    sources = find_sources([settings.file], "test")
    page = settings.output and settings.output.with_suffix(".html")
    figures = page.with_suffix(".json") if page and page == settings.output else settings.output
    check_not_input(sources, figures, page)
    model = RewardModel.for_command(settings, world)
    examples = prepare(sources, settings.data, model.rows, settings.cache_dir, model.attributes)
    show_account("Data", examples, model.rows.max_length)
    outputs = outputs_in_order(
        examples, lambda part: model.network(part.texts(), part.reads()), model.packs, world, "Evaluating"
    )
    if not world.is_main:
        return
    judgement = Judgement(examples, outputs, model.objective)
    metrics = judgement.metrics() | rewardbench.benchmark_scores(judgement)
    notes = [judgement.length_verdict(), rewardbench.NOT_COVERED if "Ties" in judgement.subsets else None]
    console.show_table(["result", "value"], rows_with_intervals(metrics))
    for note in filter(None, notes):
        console.say(note)
    if figures and page:
        about = {"run": settings.run, "file": settings.file, "data": row_counts(examples)}
        write_json(figures, metrics | about | {"notes": list(filter(None, notes))})
        write_report(page, f"{settings.run} on {settings.file}", metrics, judgement, model.rows.encoder, [])
        console.say(f"Report: {page}")
