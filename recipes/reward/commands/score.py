"""The `score` command: each row again, in order, with its scores."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import IO, Any

from torch import Tensor

from launcher import console
from launcher.runtime.world import World
from recipes.common.data.accounts import show_encodings
from recipes.common.data.rows import BrokenRow, Skipped
from recipes.common.data.sources import check_not_input, find_sources, unusual_encodings
from recipes.common.data.writers import check_writable, row_writer
from recipes.reward.data.encoding import Encoded
from recipes.reward.data.prepare import ROWS_PER_CHUNK
from recipes.reward.data.records import Steps
from recipes.reward.data.unlabelled import Request, read_requests
from recipes.reward.model import RewardModel
from recipes.reward.settings import ScoreSettings


def _added_columns(
    model: RewardModel, request: Request, encoded: list[Encoded], outputs: list[Tensor], standardize: bool
) -> dict[str, Any]:
    rewards = [model.rewards(output, standardize) for output in outputs]
    added = request.name_scores([values[-1] for values in rewards])
    if "scores" in added:
        added["best"] = added["scores"].index(max(added["scores"]))
    if isinstance(request.texts[0], Steps):
        added["step_scores"] = rewards[0] + [None] * (len(request.texts[0].steps) - len(rewards[0]))
    if len(model.attributes) > 1:
        values = [dict(zip(model.attributes, output[-1].tolist(), strict=True)) for output in outputs]
        added["attribute_scores"] = values if len(values) > 1 else values[0]
    if any(text.truncated for text in encoded):
        added["truncated"] = True
    return added


def _with_columns(values: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A column of the user's that has an added one's name is kept, as input_NAME."""
    row = dict(values)
    for name in added.keys() & values.keys():
        kept = f"input_{name}"
        while kept in row:
            kept = f"input_{kept}"
        row[kept] = row.pop(name)
    return row | added


def score(settings: ScoreSettings, world: World) -> None:
    rows_out = sys.stdout
    with redirect_stdout(sys.stdout if settings.output else sys.stderr):  # standard output may be for the rows
        _score(settings, world, rows_out)


def _checked_rows(requests: Iterator[Request], model: RewardModel, skipped: Skipped) -> Iterator[dict[str, Any]]:
    """Meets every fault that scoring would, so that none can come after hours of it."""
    for chunk in itertools.batched(requests, ROWS_PER_CHUNK, strict=False):
        for request, result in zip(chunk, _encoded(chunk, model), strict=True):
            if isinstance(result, BrokenRow):
                skipped.broken(request.row, result)
            yield request.row.values


def _encoded(chunk: Sequence[Request], model: RewardModel) -> list[list[Encoded] | BrokenRow]:
    sound = iter(model.rows.encode([request.texts for request in chunk if not request.problem], together=False))
    return [request.problem or next(sound) for request in chunk]


def _score(settings: ScoreSettings, world: World, standard_output: IO[str]) -> None:
    sources = find_sources([settings.file], None)
    check_not_input(sources, settings.output)
    model = RewardModel.for_command(settings, world)
    model.check_standardize(settings.standardize)

    def requests() -> Iterator[Request]:
        return itertools.islice(read_requests(sources, settings.data, model.scores_steps), settings.data.max_rows)

    skipped, truncated = Skipped(settings.data.skip_broken), 0
    count = world.from_main(lambda: check_writable(settings.output, _checked_rows(requests(), model, skipped)))
    show_encodings(unusual_encodings(sources, settings.data.encoding))
    writer = row_writer(settings.output, standard_output) if world.is_main else nullcontext(lambda _: None)
    with writer as write, console.Bar("Scoring", count, "rows") as bar:
        for chunk in itertools.batched(requests(), ROWS_PER_CHUNK * world.size, strict=False):
            encoded = _encoded(chunk, model)
            outputs = iter(model.outputs([text for result in encoded if isinstance(result, list) for text in result]))
            for request, result in zip(chunk, encoded, strict=True):
                added: dict[str, Any] = (
                    {"error": f"{request.row.where}: {result}"} if isinstance(result, BrokenRow) else {}
                )
                if isinstance(result, list):
                    own = [next(outputs) for _ in result]
                    added = _added_columns(model, request, result, own, settings.standardize)
                truncated += "truncated" in added
                write(_with_columns(request.row.values, added))
            bar.advance(len(chunk))
    counts = f"{truncated:,} cut to {model.rows.max_length:,} tokens, {len(skipped.rows):,} broken"
    console.say(f"Wrote {count:,} rows to {settings.output or 'standard output'}: {counts}.")
