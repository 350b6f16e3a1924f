"""The `compare` command: two models on the same rows, with a paired test."""

from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from launcher.runtime.cuda import release_memory
from launcher.runtime.world import World
from launcher.statistics import paired_test
from launcher.storage import write_json
from recipes.common.data.accounts import quoted
from recipes.common.data.sources import check_not_input, find_sources
from recipes.common.feedback.overlap.leaks import TrainedTexts, leak_note, rows_to_measure
from recipes.common.model.saved import SavedModel
from recipes.common.packing.trees import common_length
from recipes.common.rewards.metrics import Judgement
from recipes.common.text.encoder import Encoder
from recipes.reward.commands.cached import measure
from recipes.reward.network import RewardRecord, is_stock_model
from recipes.reward.settings import CompareSettings

ROWS_SHOWN = 5


def _depth(run: str) -> int:
    return 0 if is_stock_model(run) else SavedModel.of(run, RewardRecord).record.backbone.layers or 0


def compare(settings: CompareSettings, world: World) -> None:
    sources, runs = find_sources([settings.file], "test"), (settings.run, settings.other)
    check_not_input(sources, settings.output)
    judgements, encoders, counts = {}, {}, {"texts_computed": 0, "texts_cached": 0}
    for run in sorted(dict.fromkeys(runs), key=_depth, reverse=True):  # a deeper pass also caches shallower layers
        measured = measure(settings.model_copy(update={"run": run}), sources, world, f"Data for {run}")
        judgements[run], encoders[run] = measured.judgement, measured.model.rows.encoder
        counts = {name: counts[name] + count for name, count in measured.extraction.counts().items()}
        del measured
        release_memory()
    if not world.is_main:
        return
    first, second = (judgements[run] for run in runs)
    records = [found.examples.column("record") for found in (first, second)]
    both = np.intersect1d(records[0][first.judged], records[1][second.judged])
    if not len(both):
        raise UserError(f"No row of {settings.file} has a right answer. Compare on pairs, rankings, thumbs or steps.")
    first, second = first.among(np.isin(records[0], both)), second.among(np.isin(records[1], both))
    leaked = TrainedTexts.of_run(runs[0]).cover(first.examples) | TrainedTexts.of_run(runs[1]).cover(second.examples)
    kept = rows_to_measure(leaked, settings.keep_leaked)
    result = _paired(first.among(kept), second.among(kept), encoders[runs[0]])
    notes = [*filter(None, [_verdict(result), leak_note("rows", leaked, kept)])]
    counts |= {"rows_compared": int(kept.sum()), "rows_leaked": int(leaked.sum())}
    console.say(f"A is {runs[0]}, and B is {runs[1]}.")
    for change in ("fixed", "broken"):
        for row in result[f"{change}_rows"][:ROWS_SHOWN]:
            console.say(f"  {change}: {row['file']}, line {row['line']}: {quoted(row['answers'][0], 100)}")
    figures = {name: value for name, value in result.items() if not isinstance(value, list)}
    console.show_table(["result", "value"], console.rows_with_intervals(figures))
    for note in notes:
        console.say(note)
    if settings.output:
        about = {"run_a": runs[0], "run_b": runs[1], "file": settings.file, "data": counts, "notes": notes}
        write_json(settings.output, figures | about | result)


def _paired(first: Judgement, second: Judgement, encoder: Encoder) -> dict[str, Any]:
    test, gains = paired_test(first.right, second.right, first.clusters), second.right - first.right

    def described(index: int) -> dict[str, Any]:
        example = first.examples[index : index + 1]
        texts = example.texts()
        shared = min(common_length(texts[0], text) for text in texts) if len(texts) > 1 else 0
        return {
            "file": example.source_names[example.column("source")[0]],
            "line": int(example.column("line")[0]),
            "answers": [encoder.decode(text[shared:]) for text in texts],
            "rewards_a": first.rewards_by_example[index].tolist(),
            "rewards_b": second.rewards_by_example[index].tolist(),
        }

    by_change = np.argsort(-np.abs(second.losses - first.losses), kind="stable")
    fixed, broken = by_change[gains[by_change] > 0], by_change[gains[by_change] < 0]
    return {
        "accuracy_a": first.accuracy(),
        "accuracy_b": second.accuracy(),
        "difference": test.difference,
        "difference_low": max(test.low, -1.0),
        "difference_high": min(test.high, 1.0),
        "p_value": test.p_value,
        "fixed": len(fixed),
        "broken": len(broken),
        "fixed_rows": [*map(described, fixed)],
        "broken_rows": [*map(described, broken)],
    }


def _verdict(result: dict[str, Any]) -> str:
    figures = f"{result['accuracy_b']:.1%} against {result['accuracy_a']:.1%}, p = {result['p_value']:.2g}"
    if not result["p_value"] < 0.05:
        return f"B and A differ by no more than noise on these rows ({figures})."
    return f"B is {'more' if result['difference'] > 0 else 'less'} accurate than A ({figures})."
