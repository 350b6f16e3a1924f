"""The `audit` command: a run's labelled rows, with those first that the other rows contradict most."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from launcher.run_folder import SETTINGS
from launcher.runtime.world import World
from launcher.settings.parse import read_yaml
from recipes.common.data.sources import Source, check_not_input, find_sources
from recipes.common.data.spool import Spool
from recipes.common.data.writers import check_writable
from recipes.common.feedback.account import show_account
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.load import SAMPLE, weighted
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.reading import RecordReader
from recipes.common.model.saved import SavedModel, chosen_precision
from recipes.common.output import rows_output, with_columns
from recipes.common.rewards.features import Features
from recipes.common.rewards.losses import Objective
from recipes.common.rewards.readout import Readout
from recipes.reward.linear.frozen import frozen_features
from recipes.reward.linear.selection import HeadChoice
from recipes.reward.linear.suspicion import suspicions_of
from recipes.reward.network import RewardRecord, saved_rows
from recipes.reward.settings import AuditSettings, RewardSettings
from recipes.reward.start import has_stock_head, stock_head

LIKELY_WRONG = 0.8


def audit(settings: AuditSettings, world: World) -> None:
    with rows_output(settings.output, world) as writer:
        saved = SavedModel.of(settings.run, RewardRecord)
        if not (path := saved.folder.parent / SETTINGS).is_file():
            raise UserError(f"{settings.run} has no {SETTINGS}, which names its data. Name the run's whole folder.")
        trained = RewardSettings.model_validate(read_yaml(path) | {"cache_dir": settings.cache_dir})
        sources = find_sources(trained.data.train or [str(SAMPLE)], "train")
        check_not_input(sources, settings.output)
        check_writable(settings.output, ())
        examples, suspicions = _judge_labels(settings, trained, saved, sources, world)
        if not world.is_main:
            return
        with Spool[dict[str, Any]]() as spool:
            places = _spool_rows(examples, suspicions, RecordReader(sources, trained.data, None), settings.where, spool)
            count = check_writable(settings.output, map(spool.at, places[: settings.count]))
            with writer() as write:
                for place in places[: settings.count]:
                    write(spool.at(place))
        console.say(
            f"Wrote {count:,} rows to {settings.output or 'standard output'}, the most suspect first. "
            f"{(suspicions > LIKELY_WRONG).sum():,} have a suspicion above {LIKELY_WRONG}."
        )


def _judge_labels(
    settings: AuditSettings,
    trained: RewardSettings,
    saved: SavedModel[RewardRecord],
    sources: list[Source],
    world: World,
) -> tuple[Examples, np.ndarray]:
    """By linear heads on the untouched base model, since whatever the run trained has seen these labels."""
    spec = saved.spec(saved.base(settings.cache_dir, settings.base), chosen_precision(settings, world))
    rows = saved_rows(saved, spec)
    examples = weighted(prepare(sources, trained.data, rows, settings.cache_dir), trained.data.weights)
    show_account("Train", examples, rows.max_length)
    readout = saved.details.readout(spec.layers or spec.base.layers, rows)
    store, _ = frozen_features([examples], spec, readout, None, trained, world)
    objective = Objective.for_data(examples, trained.loss, world.device)
    suits = readout == Readout((spec.base.layers,)) and spec.base.config.num_labels == len(objective.weights_A)
    towards = world.from_main(partial(stock_head, spec.base)) if suits and has_stock_head(spec.base) else None
    features = partial(Features.of_file, store, examples=examples)
    choice = HeadChoice(features, examples, objective, world, trained.data.split_seed, trained.train.l2, towards)
    return examples, suspicions_of(choice, readout)


def _spool_rows(
    examples: Examples, suspicions: np.ndarray, reader: RecordReader, where: bool, spool: Spool[dict[str, Any]]
) -> np.ndarray:
    """Their places in the spool, the most suspect first. A row is as suspect as its worst example."""
    by_record = dict(zip(examples.column("record").tolist(), suspicions.tolist(), strict=True))
    judged = ((by_record[n], row) for n, (_, row, _, _) in enumerate(reader.records()) if n in by_record)
    places, values = [], []
    for _, of_row in itertools.groupby(judged, lambda _: reader.rows_read):
        value, row = max(of_row, key=lambda entry: entry[0])
        added = {"suspicion": value} | ({"where": row.where} if where else {})
        places.append(spool.append(with_columns(row.values, added)))
        values.append(value)
    return np.array(places)[np.argsort(np.negative(values), kind="stable")]
