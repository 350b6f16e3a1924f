"""The `select` command: the rows of a pool whose labels would help the model most."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from launcher import console
from launcher.errors import UserError
from launcher.runtime.world import World
from recipes.common.data.accounts import show_skipped
from recipes.common.data.arrays import offsets, ranges
from recipes.common.data.rows import BrokenRow, Skipped
from recipes.common.data.sources import check_not_input, find_sources
from recipes.common.data.writers import check_writable
from recipes.common.feedback.encoding import Encoded
from recipes.common.feedback.overlap.groups import group_prompts
from recipes.common.feedback.overlap.hashes import PromptHashes, content_hash, prompt_hashes, token_hash
from recipes.common.feedback.overlap.leaks import TrainedTexts
from recipes.common.feedback.prepare import ROWS_PER_CHUNK
from recipes.common.feedback.unlabelled import Request, read_requests
from recipes.common.output import rows_output, with_columns
from recipes.common.rewards.features import Features, Texts
from recipes.reward.commands.cached import features_of
from recipes.reward.commands.score import encoded_chunks
from recipes.reward.linear.picking import pick, worth
from recipes.reward.linear.selection import DOUBTS
from recipes.reward.model import RewardModel
from recipes.reward.settings import SelectSettings


@dataclass
class Pool:
    """The rows that may be picked."""

    numbers: list[int] = field(default_factory=list)  # among the rows read
    encoded: list[list[Encoded]] = field(default_factory=list)
    hashes: list[np.ndarray] = field(default_factory=list)
    trained: list[np.ndarray] = field(default_factory=list)  # per text
    prompts: list[PromptHashes] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)

    def texts(self) -> Texts:
        texts = [text for row in self.encoded for text in row]
        rows = np.repeat(np.arange(len(self.encoded)), [*map(len, self.encoded)])
        return Texts([text.ids for text in texts], [text.reads for text in texts], np.concatenate(self.hashes), rows)

    def prompt_groups(self) -> np.ndarray:
        openings = np.array([prompt.openings for prompt in self.prompts], np.uint64)
        groups = group_prompts(openings, np.array([prompt.signature for prompt in self.prompts]))
        return np.where(groups == 0, np.arange(len(groups), dtype=np.uint64), groups)


def select(settings: SelectSettings, world: World) -> None:
    with rows_output(settings.output, world) as writer:
        sources = find_sources([settings.pool], None)
        check_not_input(sources, settings.output)
        check_writable(settings.output, ())
        model = RewardModel.for_command(settings, world, lazily=True)

        def requests() -> Iterator[Request]:
            return itertools.islice(read_requests(sources, settings.data, model.scores_steps), settings.data.max_rows)

        pool = _read_pool(requests(), model, settings)
        texts = pool.texts()
        features, _ = features_of(model, texts, settings, world)
        if not world.is_main:
            return
        pairs, gaps_N, doubts_NK = _best_pairs(pool, texts, features, model)
        picks = pick(gaps_N, doubts_NK, pool.prompt_groups(), settings.count)
        wanted = {pool.numbers[index] for index in picks}
        values = {number: request.row.values for number, request in enumerate(requests()) if number in wanted}
        rows = [with_columns(values[pool.numbers[n]], {"pair": pairs[n]} if pairs[n] else {}) for n in picks]
        check_writable(settings.output, rows)
        with writer() as write:
            for row in rows:
                write(row)
        place = settings.output or "standard output"
        console.say(f"Wrote {len(rows):,} of {len(pool.numbers):,} rows to {place}, the most useful first.")


def _read_pool(requests: Iterator[Request], model: RewardModel, settings: SelectSettings) -> Pool:
    pool, skipped, trained = Pool(), Skipped(settings.data.skip_broken), TrainedTexts.of_run(settings.run)
    seen: set[bytes] = set()
    numbers = itertools.count()
    for chunk in encoded_chunks(requests, ROWS_PER_CHUNK, model.rows, together=True):
        for request, encoded in zip(*chunk, strict=True):
            number = next(numbers)
            if isinstance(encoded, BrokenRow):
                skipped.broken(request.row, encoded)
                continue
            hashes = np.array([token_hash(text.ids, text.reads) for text in encoded], np.uint64)
            known = trained.has(hashes) | trained.has(np.array([*map(content_hash, request.texts)], np.uint64))
            distinct = np.unique(hashes)
            if known.all():
                pool.left_out["trained on"] += 1
            elif len(distinct) == 1 < len(hashes):
                pool.left_out["with equal answers"] += 1
            elif distinct.tobytes() in seen:
                pool.left_out["repeated"] += 1
            else:
                seen.add(distinct.tobytes())
                pool.numbers.append(number)
                pool.encoded.append(encoded)
                pool.hashes.append(hashes)
                pool.trained.append(known)
                pool.prompts.append(prompt_hashes(request.texts[0]))
    left_out = "".join(f", {count:,} {reason}" for reason, count in pool.left_out.items())
    console.say(f"Pool: {next(numbers):,} rows read, {len(pool.numbers):,} to pick from{left_out}.")
    show_skipped(skipped.rows)
    if not pool.numbers:
        raise UserError(f"{settings.pool} has no row left to pick{left_out}. Name a pool with new rows.")
    return pool


def _best_pairs(
    pool: Pool, texts: Texts, features: Features, model: RewardModel
) -> tuple[list[list[int]], Tensor, Tensor]:
    """For each row, its most useful pair, with the gap in reward and its doubts. One answer is compared with zero."""
    weight_AH, doubts_KH = model.network.weight_AH, model.doubts()
    fitted = doubts_KH is not None
    if doubts_KH is None:
        console.say("This model's head was not fitted here, so pairs go by how close their rewards are.")
        doubts_KH = torch.randn(DOUBTS, weight_AH.shape[1], generator=torch.Generator().manual_seed(0)).to(weight_AH)
    heads = torch.cat([weight_AH, doubts_KH])
    first_texts, last_reads = offsets(np.bincount(texts.rows)), offsets(texts.read_counts)[1:] - 1
    pairs: list[list[int]] = [[] for _ in pool.numbers]
    best = torch.empty(len(pairs), 1 + len(doubts_KH))
    order = np.argsort(features.places(last_reads[first_texts[:-1]]), kind="stable")
    for rows in np.array_split(order, len(order) // 4096 + 1):
        members = ranges(first_texts[rows], first_texts[rows + 1])
        last = [Encoded(text.ids, text.reads[-1:], text.full_length) for row in rows for text in pool.encoded[row]]
        outputs = model.corrected(features.times(last_reads[members], heads), last)
        values = torch.cat(
            [model.objective.rewards(outputs[:, : len(weight_AH)])[:, None], outputs[:, len(weight_AH) :]], 1
        )
        for row, own in zip(rows.tolist(), values.split(np.diff(first_texts)[rows].tolist()), strict=True):
            best[row] = own[0]
            if len(own) > 1:
                hashes, known = pool.hashes[row], pool.trained[row]
                variances = torch.cdist(own[:, 1:], own[:, 1:]).square() if fitted else torch.ones(1)
                allowed = np.triu((hashes[:, None] != hashes) & ~(known[:, None] & known))
                gains = np.where(allowed, worth(own[:, :1] - own[:, 0], variances).numpy(), -1)
                pairs[row] = first, second = [int(index) for index in np.unravel_index(gains.argmax(), gains.shape)]
                best[row] = own[first] - own[second]
    return pairs, best[:, 0], best[:, 1:] if fitted else torch.nn.functional.normalize(best[:, 1:], dim=1)
