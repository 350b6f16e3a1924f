"""A run's training, validation and test examples, and the account of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from recipes.common.data.accounts import quoted
from recipes.common.data.sources import Source, find_sources
from recipes.common.feedback.account import row_counts, show_account
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.overlap.groups import group_prompts
from recipes.common.feedback.overlap.leaks import TrainedTexts, leak_note, rows_to_measure
from recipes.common.feedback.prepare import prepare
from recipes.common.feedback.settings import FeedbackRunSettings
from recipes.common.feedback.split import hold_out

SAMPLE = Path(__file__).parents[2] / "reward/sample.jsonl"
DEFAULT_HOLD_OUT, MOST_HELD_OUT = 0.1, 2000


@dataclass(frozen=True)
class Data:
    files: dict[str, Examples]  # all that --data.train, --data.validation and --data.test held
    train: Examples
    validation: Examples
    test: Examples
    sources: dict[str, list[Source]]
    trained: TrainedTexts  # by this run, and those that it continues
    leaked: int
    weightless: int
    notes: list[str]

    def counts(self) -> dict[str, Any]:
        whole = self.files["train"]
        counts = row_counts(whole) | {"rows_held_out": len(whole) - len(self.train) - self.weightless}
        counts |= {"rows_leaked": self.leaked} | ({"rows_of_weight_0": self.weightless} if self.weightless else {})
        counts |= {"tokens_read": int(whole.arrays["full_length"].sum())}
        counts |= {"tokens_used": int(whole.arrays["length"][self.train.text_rows].sum())}
        return counts | {name: row_counts(examples) for name, examples in self.files.items() if name != "train"}


def load_data(
    settings: FeedbackRunSettings, rows: RowEncoder, earlier: TrainedTexts | None = None, *, as_format_1: bool = False
) -> Data:
    """`earlier` are the texts of the run that this one continues. `as_format_1` divides rows as the first runs did."""
    data, fraction = settings.data, settings.data.validation_fraction()
    if not data.train:
        console.say("No --data.train given: using the shipped sample, which is small and model-written.")
    names = {
        "train": data.train or (str(SAMPLE),),
        "validation": data.validation * (fraction is None),
        "test": data.test,
    }
    sources = {split: find_sources(given, split) for split, given in names.items() if given}
    files: dict[str, Examples] = {}
    for split, found in sources.items():
        attributes = files["train"].attributes if files else None
        files[split] = prepare(found, data, rows, settings.cache_dir, attributes)
        show_account(split.capitalize(), files[split], rows.max_length)
    whole = train = files["train"] = weighted(files["train"], data.weights)
    if data.max_rows:
        console.say(f"--data.max_rows: read at most {data.max_rows:,} rows of each.")
    if any(layout.name.startswith("pre-tokenised") for layout in whole.arrays.facts.layouts):
        if not (settings.model.name or settings.model.init_from):
            raise UserError("Pre-tokenised rows only suit the tokenizer that made them. Name its model: --model.name.")
        console.say(
            f"Check that the first row decodes to your text: {quoted(rows.encoder.decode(whole[:1].texts()[0]))}"
        )
    validation = files.get("validation", whole[:0])
    if "validation" not in files and fraction != 0:
        wanted = fraction * len(whole) if fraction else min(DEFAULT_HOLD_OUT * len(whole), MOST_HELD_OUT)
        train, validation = hold_out(whole, max(round(wanted), bool(fraction)), data.split_seed, exact=as_format_1)
        note = "no prompt is on both sides" if len(validation) else "there are too few prompts to spare one"
        console.say(f"Held out {len(validation):,} of the rows for validation: {note}.")
    if not train.weights.any():
        raise UserError("Every training row has a weight of 0. Check the weight column and --data.weights.")
    if weightless := int((train.weights == 0).sum()):
        console.say(f"Left out {weightless:,} training rows, whose weight is 0.")
        train = train[train.weights > 0]
    trained, leaked, notes = (earlier or TrainedTexts()).including(train), 0, []
    measured = {"validation": validation, "test": files.get("test", whole[:0])}
    for split, given in () if as_format_1 else measured.items():
        kept = rows_to_measure(known := trained.cover(given))
        measured[split], leaked = given[kept], leaked + int(known.sum())
        if leak := leak_note(f"{split} rows", known, kept):
            notes.append(leak)
            console.say(leak)
    if "validation" in files and (shared := shared_prompts(train, measured["validation"])):
        console.say(f"{shared:,} validation rows have a prompt that is also trained on, which flatters the result.")
    if settings.train.patience and not len(validation):
        raise UserError("--train.patience needs validation rows. Give --data.validation a file or a fraction.")
    return Data(files, train, measured["validation"], measured["test"], sources, trained, leaked, weightless, notes)


def weighted(examples: Examples, weights: Mapping[str, float]) -> Examples:
    """A name is a source's, the end of its path, a glob, or a folder that holds it. The last that fits decides."""
    paths, found = [Path(name) for name in examples.source_names], np.ones(len(examples.source_names))
    for name, weight in weights.items():
        named = [path.match(name) or path.absolute().is_relative_to(name) or str(path) == name for path in paths]
        if not any(named):
            raise UserError(
                f"--data.weights names {name}, which is not among the training data: "
                f"{', '.join(examples.source_names[:10])}. Name one of those."
            )
        found[named] = weight
    return examples.reweighted(found[examples.column("source")])


def shared_prompts(train: Examples, validation: Examples) -> int:
    """Validation rows whose prompt, or a near-copy of it, is among the training rows."""
    if not len(validation):
        return 0
    openings, signatures = (np.concatenate([train.table(n), validation.table(n)]) for n in ("openings", "signature"))
    trained, held = np.split(group_prompts(openings, signatures), [len(train)])
    return int((np.isin(held, trained) & (held != 0)).sum())
