"""The texts that a run was trained on, kept as hashes so that no figure counts them as unseen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from launcher.errors import UserError
from launcher.storage import atomic
from recipes.common.feedback.examples import Examples
from recipes.common.model.saved import model_folder

FILE, FORMAT_VERSION = "rows", "1"
HASHES = ("content_hash", "token_hash")  # a text may come in another format, or be the same only once it is cut


@dataclass(frozen=True)
class TrainedTexts:
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of_run(cls, run: str | Path) -> Self:
        """Empty for a model that kept none."""
        folder = model_folder(run)
        if folder is None or not (path := folder.parent / FILE).is_file():
            return cls()
        try:
            with safe_open(path, "np") as file:
                if (file.metadata() or {}).get("format_version") != FORMAT_VERSION:
                    raise UserError(f"{path} has a format that this release does not read. Upgrade the package.")
                return cls(file.get_tensor("hashes"))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or delete it to do without.") from error

    def write(self, run: Path) -> None:
        with atomic(run / FILE) as draft:
            draft.write_bytes(save({"hashes": self.hashes}, {"format_version": FORMAT_VERSION}))

    def including(self, examples: Examples) -> TrainedTexts:
        added = [examples.arrays[name][examples.text_rows] for name in HASHES]
        return TrainedTexts(np.unique(np.concatenate([self.hashes, *added])))

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes)

    def cover(self, examples: Examples) -> np.ndarray:
        """Per example, whether all of its texts were trained on, in whatever order and with whatever label."""
        known = np.any([self.has(examples.arrays[name][examples.text_rows]) for name in HASHES], axis=0)
        return np.bincount(examples.text_examples[~known], minlength=len(examples)) == 0


def rows_to_measure(leaked: np.ndarray, keep_leaked: bool = False) -> np.ndarray:
    """Those that were not trained on. If there are none, the user means to measure the fit."""
    return ~leaked | leaked.all() | keep_leaked


def leak_note(title: str, leaked: np.ndarray, measured: np.ndarray) -> str | None:
    if not leaked.any():
        return None
    if leaked.all():
        return f"All {len(leaked):,} {title} were trained on, so their figures say nothing about new rows."
    fate = "flatter the figures" if measured.all() else "are left out of the figures"
    return f"{leaked.sum():,} of the {len(leaked):,} {title} were trained on, and {fate}."
