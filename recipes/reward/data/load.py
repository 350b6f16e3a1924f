"""A run's training, validation and test examples, and the account of them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from launcher import console
from launcher.errors import UserError
from recipes.common.data.accounts import quoted, show_skipped
from recipes.common.data.sources import find_sources
from recipes.common.text.encoder import Encoder
from recipes.reward.data.encoding import RowEncoder
from recipes.reward.data.examples import Examples
from recipes.reward.data.prepare import prepare
from recipes.reward.data.records import Kind
from recipes.reward.data.split import hold_out
from recipes.reward.evaluation.metrics import longer_wins
from recipes.reward.losses import Targets
from recipes.reward.settings import RewardSettings

SAMPLE = Path(__file__).parents[1] / "sample.jsonl"
DEFAULT_HOLD_OUT, MOST_HELD_OUT = 0.1, 2000


@dataclass(frozen=True)
class Data:
    files: dict[str, Examples]  # all that --data.train, --data.validation and --data.test held
    train: Examples
    validation: Examples
    test: Examples

    def counts(self) -> dict[str, Any]:
        whole = self.files["train"]
        counts = row_counts(whole) | {"rows_held_out": len(whole) - len(self.train)}
        counts |= {"tokens_read": int(whole.arrays["full_length"].sum())}
        counts |= {"tokens_used": int(whole.arrays["length"][self.train.text_rows].sum())}
        return counts | {name: row_counts(examples) for name, examples in self.files.items() if name != "train"}


def row_counts(examples: Examples) -> dict[str, Any]:
    skipped = examples.skipped()
    return {
        "rows_read": examples.arrays.facts["rows_read"],
        "rows_used": len(examples),
        "rows_truncated": examples.truncated,
        "rows_skipped": len(skipped),
        "tokens_cut": int(examples.arrays["full_length"].sum() - examples.arrays["length"].sum()),
        "skipped_for": dict(Counter(row["reason"] for row in skipped)),
    }


def show_account(title: str, examples: Examples, max_length: int) -> None:
    counts = row_counts(examples)
    console.say(
        f"{title}: {counts['rows_read']:,} rows read, {counts['rows_used']:,} used, "
        f"{counts['rows_skipped']:,} skipped; {counts['rows_truncated']:,} cut to {max_length:,} tokens."
    )
    layouts = examples.arrays.facts["layouts"]
    for layout in layouts[:10]:
        unused = f"; not used: {', '.join(layout['unused'])}" if layout["unused"] else ""
        name = examples.source_names[layout["source"]]
        console.say(f"  {name}: {layout['name']} ({', '.join(layout['used'])}){unused}")
    if len(layouts) > 10:
        console.say(f"  and {len(layouts) - 10} more files")
    show_skipped(examples.skipped())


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
    if any(layout["name"].startswith("pre-tokenised") for layout in whole.arrays.facts["layouts"]):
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
    elif shared := _shared_prompts(train, validation):
        console.say(
            f"{shared:,} validation rows open with a prompt that is also trained on, which flatters the result."
        )
    if settings.train.patience and not len(validation):
        raise UserError("--train.patience needs validation rows. Give --data.validation a file or a fraction.")
    return Data(files, train, validation, files.get("test", whole[:0]))


def _shared_prompts(train: Examples, validation: Examples) -> int:
    openings = validation.column("opening")
    return int((np.isin(openings, train.column("opening")) & (openings != 0)).sum())


def _repeats(examples: Examples) -> tuple[int, int]:
    """Rows that repeat an earlier one, and rows whose texts an earlier row labelled differently."""
    hashes = iter([xxhash.xxh3_64_intdigest(text.tobytes()) for text in examples.texts()])
    seen: dict[int, set[int]] = {}
    duplicates = contradictions = 0
    for kind, count, labels in zip(
        examples.column("kind"), examples.column("text_count"), examples.labels(), strict=True
    ):
        texts = [next(hashes) for _ in range(count)]
        marks = [labels[0], 1 - labels[0]] if kind == Kind.PAIR else labels if count > 1 else [labels.tobytes()]
        verdict = hash(frozenset(zip(texts, marks, strict=True)))
        earlier = seen.setdefault(hash(frozenset(texts)), set())
        duplicates += verdict in earlier
        contradictions += bool(earlier) and verdict not in earlier
        earlier.add(verdict)
    return duplicates, contradictions


def show_checks(data: Data, encoder: Encoder) -> None:
    whole = data.files["train"]
    lengths = np.percentile(whole.arrays["full_length"], [50, 90, 99, 100])
    duplicates, contradictions = _repeats(whole)
    rows = [
        ("tokens per text: median, 90%, 99%, longest", ", ".join(f"{length:,.0f}" for length in lengths)),
        ("rows that would be cut", whole.truncated),
        ("duplicate rows", duplicates),
        ("contradictory rows", contradictions),
        ("validation rows whose prompt is shared with training", _shared_prompts(data.train, data.validation)),
        ("work saved by prefix sharing", f"{1 - whole.arrays['cost'].sum() / whole.arrays['length'].sum():.0%}"),
    ]
    if (share := longer_wins(Targets.of(whole), whole.read_lengths)) is not None:
        rows.append(("the longer answer wins", f"{share:.0%}"))
    console.show_table(["check", "result"], rows)
    console.say(f"As the model sees {whole.where(0)}:")
    for text in whole[:1].texts()[:4]:
        console.say(f"  {quoted(encoder.decode(text), 1200)}")
