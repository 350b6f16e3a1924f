"""The `score` command: each row again, in order, with its scores."""

import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from typing import IO, Any

from torch import Tensor

from launcher import console
from launcher.runtime.world import World
from launcher.storage import atomic, finite
from recipes.common.data.columns import ColumnNames, cells_by_role, peek_columns
from recipes.common.data.rows import BrokenRow, Row, Skipped
from recipes.common.data.sources import Source, check_not_input, find_sources
from recipes.reward.data import texts
from recipes.reward.data.encoding import Encoded
from recipes.reward.data.prepare import MAX_ROW_CHARACTERS, ROWS_PER_CHUNK
from recipes.reward.data.records import Steps, Text
from recipes.reward.model import RewardModel
from recipes.reward.settings import ScoreSettings


@dataclass(frozen=True)
class Request:
    row: Row
    texts: list[Text]
    name_scores: Callable[[list[Any]], dict[str, Any]]  # from one value per text to the columns that hold them
    problem: BrokenRow | None = None


def _as_single(values: list[Any]) -> dict[str, Any]:
    return {"score": values[0]}


def _as_several(values: list[Any]) -> dict[str, Any]:
    return {"scores": values}


def _texts_of(cells: dict[str, Any], steps: bool) -> tuple[list[Text], Callable[[list[Any]], dict[str, Any]]]:
    if {"chosen", "rejected"} <= set(cells) or {"chosen_input_ids", "rejected_input_ids"} <= set(cells):
        found, _ = texts.sides(cells)
        if len(found) > 2:
            return found, _as_several
        return found, lambda values: {"chosen_score": values[0], "rejected_score": values[1]}
    if "answers" in cells:
        return (texts.steps(cells), _as_single) if steps else (texts.list_of_answers(cells), _as_several)
    if len(texts.answer_roles(cells)) > 1:
        return texts.columns_of_answers(cells), _as_several
    if texts.has_single_text(cells):
        return texts.single_text(cells), _as_single
    raise BrokenRow("it has no text, messages, completion, answers, or chosen and rejected; see --data.columns")


def _requests(sources: Sequence[Source], settings: ScoreSettings, steps: bool) -> Iterator[Request]:
    names = ColumnNames(texts.TEXT_ROLES, settings.data.columns, texts.ANSWER)
    for source in sources:
        columns, rows = peek_columns(source.rows(names.known, settings.data.encoding, MAX_ROW_CHARACTERS))
        if len(sources) == 1 and columns:
            names.check_renames_used(columns)
        for row in rows:
            try:
                # Row by row, so that one file may mix layouts.
                roles = names.match([name for name, value in row.values.items() if value is not None])
                yield Request(row, *_texts_of(cells_by_role(row, roles), steps))
            except BrokenRow as error:
                yield Request(row, [], _as_single, error)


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


def _with_columns(values: dict[str, Any], added: dict[str, Any]) -> str:
    """A column of the user's that has an added one's name is kept, as input_NAME."""
    row = dict(values)
    for name in added.keys() & values.keys():
        kept = f"input_{name}"
        while kept in row:
            kept = f"input_{kept}"
        row[kept] = row.pop(name)
    return json.dumps(finite(row | added), ensure_ascii=False, default=str) + "\n"


def score(settings: ScoreSettings, world: World) -> None:
    rows_out = sys.stdout
    with redirect_stdout(sys.stdout if settings.output else sys.stderr):  # standard output may be for the rows
        _score(settings, world, rows_out)


def _score(settings: ScoreSettings, world: World, file: IO[str]) -> None:
    sources = find_sources([settings.file])
    check_not_input(sources, settings.output)
    model = RewardModel.for_command(settings, world)
    model.check_standardize(settings.standardize)
    requests = itertools.islice(_requests(sources, settings, model.scores_steps), settings.data.max_rows)
    skipped, written, truncated = Skipped(settings.data.skip_broken), 0, 0
    with ExitStack() as stack, console.Bar("Scoring", None, "rows") as bar:
        if settings.output and world.is_main:
            draft = stack.enter_context(atomic(settings.output))
            file = stack.enter_context(draft.open("w", encoding="utf-8", errors="backslashreplace"))
        while chunk := list(itertools.islice(requests, ROWS_PER_CHUNK * world.size)):
            sound = iter(model.rows.encode([r.texts for r in chunk if not r.problem], together=False))
            encoded = [request.problem or next(sound) for request in chunk]
            for request, result in zip(chunk, encoded, strict=True):
                if isinstance(result, BrokenRow):
                    skipped.broken(request.row, result)
            outputs = iter(model.outputs([text for result in encoded if isinstance(result, list) for text in result]))
            for request, result in zip(chunk, encoded, strict=True) if world.is_main else ():
                added: dict[str, Any] = (
                    {"error": f"{request.row.where}: {result}"} if isinstance(result, BrokenRow) else {}
                )
                if isinstance(result, list):
                    added = _added_columns(
                        model, request, result, [next(outputs) for _ in result], settings.standardize
                    )
                truncated += "truncated" in added
                file.write(_with_columns(request.row.values, added))
            written += len(chunk)
            bar.advance(len(chunk))
    counts = f"{truncated:,} cut to {model.rows.max_length:,} tokens, {len(skipped.rows):,} broken"
    console.say(f"Wrote {written:,} rows to {settings.output or 'standard output'}: {counts}.")
