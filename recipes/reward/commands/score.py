"""The `score` command: each row again, in order, with its scores."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher import console
from launcher.errors import UserError
from launcher.runtime.workers import in_workers
from launcher.runtime.world import World
from recipes.common.data.accounts import show_encodings
from recipes.common.data.rows import BrokenRow, Skipped
from recipes.common.data.sources import check_not_input, find_sources, unusual_encodings
from recipes.common.data.spool import Spool
from recipes.common.data.writers import check_writable
from recipes.common.feedback.encoding import Encoded, RowEncoder
from recipes.common.feedback.prepare import ROWS_PER_CHUNK
from recipes.common.feedback.records import Steps
from recipes.common.feedback.unlabelled import Request, read_requests
from recipes.common.output import Writer, rows_output, with_columns
from recipes.reward.model import RewardModel
from recipes.reward.network import HeadOnBackbone
from recipes.reward.settings import ScoreSettings

type Chunk = tuple[Sequence[Request], list[list[Encoded] | BrokenRow]]


def _added_columns(
    model: RewardModel, request: Request, encoded: list[Encoded], outputs: list[Tensor], standardize: bool
) -> dict[str, Any]:
    width = len(model.objective.weights_A)
    doubts_TK, outputs = torch.stack([output[-1, width:] for output in outputs]), [part[:, :width] for part in outputs]
    rewards = [model.rewards(output, standardize) for output in outputs]
    added = request.name_scores([values[-1] for values in rewards])
    if "scores" in added:
        added["best"] = added["scores"].index(max(added["scores"]))
    if doubts_TK.numel():
        unit = model.statistics[1] if standardize and model.statistics else 1.0
        added["uncertainty"] = _uncertainty([values[-1] for values in rewards], doubts_TK) / unit
    if isinstance(request.texts[0], Steps):
        added["step_scores"] = rewards[0] + [None] * (len(request.texts[0].steps) - len(rewards[0]))
    if len(model.attributes) > 1:
        values = [dict(zip(model.attributes, output[-1].tolist(), strict=True)) for output in outputs]
        added["attribute_scores"] = values if len(values) > 1 else values[0]
    if any(text.truncated for text in encoded):
        added["truncated"] = True
    return added


def _uncertainty(rewards: list[float], doubts_TK: Tensor) -> float:
    """Of the one reward, or of the lead that the best answer has over the next."""
    best, *others = sorted(range(len(rewards)), key=lambda index: -rewards[index])
    return float((doubts_TK[best] - (doubts_TK[others[0]] if others else 0)).norm())


def _add_doubts(model: RewardModel, run: str) -> None:
    """They become further outputs of the same pass."""
    if (doubts_KH := model.doubts()) is None or not isinstance(model.network, HeadOnBackbone):
        raise UserError(f"--uncertainty needs a head that was fitted, and {run} has none. Train with the defaults.")
    model.network.weight_AH = torch.cat([model.network.weight_AH, doubts_KH])


def score(settings: ScoreSettings, world: World) -> None:
    with rows_output(settings.output, world) as writer, Spool[Chunk]() as spool:
        _score(settings, world, writer, spool)


def encoded_chunks(requests: Iterator[Request], size: int, rows: RowEncoder, *, together: bool) -> Iterator[Chunk]:
    chunks = itertools.batched(requests, size, strict=False)
    tasks = ((chunk, [request.texts for request in chunk if not request.problem]) for chunk in chunks)
    for chunk, encoded in in_workers(partial(rows.encode, together=together), tasks):
        sound = iter(encoded)
        yield chunk, [request.problem or next(sound) for request in chunk]


def _checked_rows(chunks: Iterator[Chunk], skipped: Skipped, spool: Spool[Chunk]) -> Iterator[dict[str, Any]]:
    """Meets every fault that scoring would, so that none can come after hours of it. The chunks go to `spool`."""
    for chunk, encoded in chunks:
        spool.append((chunk, encoded))
        for request, result in zip(chunk, encoded, strict=True):
            if isinstance(result, BrokenRow):
                skipped.broken(request.row, result)
            yield request.row.values


def _score(settings: ScoreSettings, world: World, writer: Callable[[], Writer], spool: Spool[Chunk]) -> None:
    sources = find_sources([settings.file], None)
    check_not_input(sources, settings.output)
    model = RewardModel.for_command(settings, world)
    model.check_standardize(settings.standardize)
    if settings.uncertainty:
        _add_doubts(model, settings.run)

    requests = itertools.islice(read_requests(sources, settings.data, model.scores_steps), settings.data.max_rows)
    chunks = encoded_chunks(requests, ROWS_PER_CHUNK * world.size, model.rows, together=False)
    skipped, truncated = Skipped(settings.data.skip_broken), 0
    count = world.from_main(lambda: check_writable(settings.output, _checked_rows(chunks, skipped, spool)))
    show_encodings(unusual_encodings(sources, settings.data.encoding))
    waiting = iter(spool)
    with writer() as write, console.Bar("Scoring", count, "rows") as bar:
        while checked := world.from_main(lambda: next(waiting, None)):
            chunk, encoded = checked
            outputs = iter(model.outputs([text for result in encoded if isinstance(result, list) for text in result]))
            for request, result in zip(chunk, encoded, strict=True):
                added: dict[str, Any] = (
                    {"error": f"{request.row.where}: {result}"} if isinstance(result, BrokenRow) else {}
                )
                if isinstance(result, list):
                    own = [next(outputs) for _ in result]
                    added = _added_columns(model, request, result, own, settings.standardize)
                truncated += "truncated" in added
                write(with_columns(request.row.values, added))
            bar.advance(len(chunk))
    counts = f"{truncated:,} cut to {model.rows.max_length:,} tokens, {len(skipped.rows):,} broken"
    console.say(f"Wrote {count:,} rows to {settings.output or 'standard output'}: {counts}.")
