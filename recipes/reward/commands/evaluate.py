"""The `evaluate` command."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher import console
from launcher.runtime.world import World
from launcher.settings.base import without_folders
from launcher.storage import is_stream, write_json
from recipes.common.data.sources import Source, check_not_input, find_sources
from recipes.common.feedback.account import row_counts
from recipes.common.feedback.overlap.leaks import TrainedTexts, leak_note, rows_to_measure
from recipes.reward.commands.cached import measure
from recipes.reward.evaluation.benchmarks import benchmark_scores
from recipes.reward.evaluation.report import Heading, write_report
from recipes.reward.settings import EvaluateSettings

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
    measured = measure(settings, sources, world)
    if not world.is_main:
        return
    examples = measured.judgement.examples
    leaked = TrainedTexts.of_run(settings.run).cover(examples)
    kept = rows_to_measure(leaked, settings.keep_leaked)
    judgement = measured.judgement.among(kept)
    metrics = judgement.metrics() | (measured.trend.metrics(judgement) if measured.trend else {})
    metrics |= benchmark_scores(judgement)
    notes = [*filter(None, [judgement.verdict(), leak_note("rows", leaked, kept)])]
    console.show_table(["result", "value"], console.rows_with_intervals(metrics))
    for note in notes:
        console.say(note)
    if figures:
        counts = row_counts(examples) | {"rows_leaked": int(leaked.sum())} | measured.extraction.counts()
        write_json(figures, metrics | {"run": settings.run, "file": settings.file, "data": counts, "notes": notes})
    if page:
        run, file, base = without_folders([settings.run, settings.file, measured.model.network.spec.base.name])
        about = {"model": run if run == base else f"{run}, on {base}", "data": f"{kept.sum():,} rows of {file}"}
        heading = Heading(f"{run} on {file}", about, notes)
        write_report(page, heading, metrics, judgement, measured.model.rows.encoder, generator=GENERATOR)
        console.say(f"Report: {page}")
