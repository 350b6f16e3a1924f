"""Which split a file in a folder belongs to, so that test rows are never trained on, nor training rows tested."""

import re
from collections.abc import Mapping
from pathlib import Path

from launcher import console
from launcher.errors import UserError

SPLIT_WORDS = frozendict(
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
)


def _named_split(name: str, has_rows: bool) -> str | None:
    """Among prose, only a whole name tells: test-plan.md is no test split."""
    name = re.sub(r"(hold|held)[ _-]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    words = re.split(r"[^a-z]+" if has_rows else r"\.", name)
    return next(filter(None, (SPLIT_WORDS.get(re.sub("(set)?s?$", "", word)) for word in words)), None)


def split_of(relative: Path, has_rows: bool) -> str:
    """By the innermost name that holds it out: test/train-00000.parquet is a test file."""
    named = (_named_split(part, has_rows) for part in reversed(relative.parts))
    return next((split for split in named if split not in (None, "train")), "train")


def choose_split[T](splits: Mapping[T, str], wanted: str, name: str) -> list[T]:
    """Where all are of one split, the user has chosen them. Validation files stand in for missing test files."""
    present = set(splits.values())
    if len(present) == 1:
        return list(splits)
    taken = "validation" if wanted == "test" and wanted not in present else wanted
    if taken not in present:
        raise UserError(f"{name} holds {' and '.join(sorted(present))} files, but no {wanted} split. Name the files.")
    others = [str(getattr(item, "name", item)) for item, split in splits.items() if split != taken]
    console.say(f"Left {len(others)} file(s) out of the {wanted} data, as other splits: {', '.join(others[:5])}")
    return [item for item, split in splits.items() if split == taken]
