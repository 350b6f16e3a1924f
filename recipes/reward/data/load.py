"""A run's training, validation and test examples, and the account of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher import console
from launcher.errors import UserError
from recipes.common.data.accounts import quoted
from recipes.common.data.sources import Source, find_sources
from recipes.reward.data.account import row_counts, show_account
from recipes.reward.data.encoding import RowEncoder
from recipes.reward.data.examples import Examples
from recipes.reward.data.prepare import prepare
from recipes.reward.data.split import hold_out
from recipes.reward.settings import RewardSettings

SAMPLE = Path(__file__).parents[1] / "sample.jsonl"
DEFAULT_HOLD_OUT, MOST_HELD_OUT = 0.1, 2000


@dataclass(frozen=True)
class Data:
    files: dict[str, Examples]  # all that --data.train, --data.validation and --data.test held
    train: Examples
    validation: Examples
    test: Examples
    sources: dict[str, list[Source]]

    def counts(self) -> dict[str, Any]:
        whole = self.files["train"]
        counts = row_counts(whole) | {"rows_held_out": len(whole) - len(self.train)}
        counts |= {"tokens_read": int(whole.arrays["full_length"].sum())}
        counts |= {"tokens_used": int(whole.arrays["length"][self.train.text_rows].sum())}
        return counts | {name: row_counts(examples) for name, examples in self.files.items() if name != "train"}


def load_data(settings: RewardSettings, rows: RowEncoder) -> Data:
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
    whole = train = files["train"]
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
        train, validation = hold_out(whole, max(round(wanted), bool(fraction)), data.split_seed)
        note = "no prompt is on both sides" if len(validation) else "there are too few prompts to spare one"
        console.say(f"Held out {len(validation):,} of the rows for validation: {note}.")
    elif shared := shared_prompts(train, validation):
        console.say(
            f"{shared:,} validation rows open with a prompt that is also trained on, which flatters the result."
        )
    if settings.train.patience and not len(validation):
        raise UserError("--train.patience needs validation rows. Give --data.validation a file or a fraction.")
    return Data(files, train, validation, files.get("test", whole[:0]), sources)


def shared_prompts(train: Examples, validation: Examples) -> int:
    openings = validation.column("opening")
    return int((np.isin(openings, train.column("opening")) & (openings != 0)).sum())
