"""The `evaluate` command."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher import console
from launcher.runtime.world import World
from launcher.storage import is_stream, write_json
from recipes.common.data.sources import Source, check_not_input, find_sources
from recipes.reward.data.account import row_counts, show_account
from recipes.reward.data.prepare import prepare
from recipes.reward.evaluation import rewardbench
from recipes.reward.evaluation.metrics import Judgement
from recipes.reward.evaluation.report import write_report
from recipes.reward.model import RewardModel
from recipes.reward.settings import EvaluateSettings
from recipes.reward.task import outputs_in_order

GENERATOR = "reward-launcher evaluate"


def _is_our_output(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        text = "" if is_stream(path) else path.read_text(encoding="utf-8")
        if path.suffix == ".html":
            return f'<meta name="generator" content="{GENERATOR}">' in text[:1000]
        return {"run", "file", "data", "notes", "loss"} <= set(json.loads(text))
    return False


def output_paths(named: Path | None, sources: Sequence[Source]) -> tuple[Path | None, Path | None]:
    """The figures and the page. The one that the user did not name never takes the place of a file of theirs."""
    if named is None or is_stream(named):
        return named, None
    suffix = ".json" if named.suffix == ".html" else ".html"
    check_not_input(sources, named, named.with_suffix(suffix))
    others = (named.with_name(f"{named.stem}{f'-{n}' * (n > 1)}{suffix}") for n in itertools.count(1))
    other = next(path for path in others if not path.exists(follow_symlinks=False) or _is_our_output(path))
    return (other, named) if suffix == ".json" else (named, other)


def evaluate(settings: EvaluateSettings, world: World) -> None:
    sources = find_sources([settings.file], "test")
    figures, page = output_paths(settings.output, sources)
    model = RewardModel.for_command(settings, world)
    examples = prepare(sources, settings.data, model.rows, settings.cache_dir, model.attributes)
    show_account("Data", examples, model.rows.max_length)
    outputs = outputs_in_order(
        examples, lambda part: model.network(part.texts(), part.reads()), model.packs, model.passes, "Evaluating"
    )
    if not world.is_main:
        return
    judgement = Judgement(examples, outputs, model.objective)
    metrics = judgement.metrics() | rewardbench.benchmark_scores(judgement)
    notes = [judgement.length_verdict(), rewardbench.NOT_COVERED if "Ties" in judgement.subsets else None]
    console.show_table(["result", "value"], console.rows_with_intervals(metrics))
    for note in filter(None, notes):
        console.say(note)
    if figures:
        about = {"run": settings.run, "file": settings.file, "data": row_counts(examples)}
        write_json(figures, metrics | about | {"notes": list(filter(None, notes))})
    if page:
        write_report(page, f"{settings.run} on {settings.file}", metrics, judgement, model.rows.encoder, [], GENERATOR)
        console.say(f"Report: {page}")
