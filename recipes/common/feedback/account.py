"""Telling the user what their feedback held, and what became of it."""

from collections import Counter
from typing import Any

import numpy as np
import xxhash

from launcher import console
from recipes.common.data.accounts import quoted, show_encodings, show_skipped, show_unused_fields
from recipes.common.feedback.examples import Examples
from recipes.common.feedback.records import Kind
from recipes.common.rewards.losses import Targets
from recipes.common.rewards.metrics import longer_wins
from recipes.common.text.encoder import Encoder


def row_counts(examples: Examples) -> dict[str, Any]:
    skipped = examples.skipped()
    return {
        "rows_read": examples.arrays.facts.rows_read,
        "rows_used": len(examples),
        "rows_truncated": examples.truncated,
        "rows_skipped": len(skipped),
        "tokens_cut": int(examples.arrays["full_length"].sum() - examples.arrays["length"].sum()),
        "skipped_for": dict(Counter(row.reason for row in skipped)),
    }


def show_account(title: str, examples: Examples, max_length: int) -> None:
    counts = row_counts(examples)
    console.say(
        f"{title}: {counts['rows_read']:,} rows read, {counts['rows_used']:,} used, "
        f"{counts['rows_skipped']:,} skipped; {counts['rows_truncated']:,} cut to {max_length:,} tokens."
    )
    layouts = examples.arrays.facts.layouts
    for layout in layouts[:10]:
        unused = f"; not used: {', '.join(layout.unused)}" if layout.unused else ""
        name = examples.source_names[layout.source]
        console.say(f"  {name}: {layout.name} ({', '.join(layout.used)}){unused}")
    if len(layouts) > 10:
        console.say(f"  and {len(layouts) - 10} more files")
    show_encodings(examples.encodings())
    show_skipped(examples.skipped())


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


def show_checks(whole: Examples, shared_prompts: int, encoder: Encoder) -> None:
    lengths = np.percentile(whole.arrays["full_length"], [50, 90, 99, 100])
    duplicates, contradictions = _repeats(whole)
    rows = [
        ("tokens per text: median, 90%, 99%, longest", ", ".join(f"{length:,.0f}" for length in lengths)),
        ("rows that would be cut", whole.truncated),
        ("duplicate rows", duplicates),
        ("contradictory rows", contradictions),
        ("validation rows whose prompt is shared with training", shared_prompts),
        ("work saved by prefix sharing", f"{1 - whole.arrays['cost'].sum() / whole.arrays['length'].sum():.0%}"),
    ]
    if (share := longer_wins(Targets.of(whole), whole.read_lengths)) is not None:
        rows.append(("the longer answer wins", f"{share:.0%}"))
    console.show_table(["check", "result"], rows)
    show_unused_fields(encoder.template.unused(whole.arrays.facts.message_fields))
    console.say(f"As the model sees {whole.where(0)}:")
    for label, text in zip(_labels_in_words(whole[:1]), whole[:1].texts()[:4], strict=False):
        console.say(f"  {label}: {quoted(encoder.decode(text), 1200)}")


def _labels_in_words(example: Examples) -> list[str]:
    """What each text of the example is labelled as."""
    labels = example.labels()[0].tolist()
    match Kind(example.column("kind")[0]):
        case Kind.PAIR:
            chance = "" if labels[0] == 1 else f" with probability {labels[0]:g}"
            return ["tied", "tied"] if labels[0] == 0.5 else [f"preferred{chance}", "not preferred"]
        case Kind.RANKING:
            return [f"place {1 + sum(other > label for other in labels)}" for label in labels]
        case Kind.THUMBS:
            return ["liked" if labels[0] else "disliked"]
        case Kind.RATING:
            rated = zip(example.attributes, labels, strict=False)
            return [", ".join(f"{name} {label:g}" for name, label in rated if not np.isnan(label))]
    return [f"steps {', '.join('right' if label else 'wrong' for label in labels)}"]
