"""A frozen model's features on disk, each under the hash of its text's tokens, whichever file that came from.

A model has one cache entry, with one file per channel and round of texts. Each is named by its checksum, and written
whole or not at all, so an interrupted extraction continues where it stopped, with any number of ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from launcher import cache, console
from launcher.errors import Stop
from launcher.storage import atomic, digest, file_digest, remove_drafts, write_json
from recipes.common.model.loading import BackboneSpec
from recipes.common.rewards.readout import Channel

CACHE_VERSION = 3


@dataclass(frozen=True)
class Located:
    """Where some reads' vectors of one channel lie."""

    paths: list[Path]
    files: np.ndarray  # per read; -1 if there is none
    rows: np.ndarray

    def read(self, reads: np.ndarray) -> Tensor:
        files, order = self.files[reads], np.argsort(self.files[reads], kind="stable")
        parts = []
        for members in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
            try:
                if files[members[0]] < 0:
                    raise FileNotFoundError
                with safe_open(self.paths[files[members[0]]], "pt") as file:
                    parts.append(file.get_tensor("features")[self.rows[reads[members]]])
            except FileNotFoundError:
                raise Stop("Cached features were deleted during the run. Run again.") from None
        return torch.cat(parts)[np.argsort(order)]


class FeatureStore:
    def __init__(self, spec: BackboneSpec, trained: str | None, cache_dir: Path) -> None:
        """`trained` fingerprints the weights that a run has put on the base model."""
        key = digest(CACHE_VERSION, spec.base.fingerprint, spec.precision, spec.quantization, spec.plain, trained)
        self.spec, self.trained, self.folder = spec, trained, cache_dir / "features" / key
        self.description = f"{spec.base.name} in {spec.precision}{', as a run trained it' * bool(trained)}"
        self.sound: set[Path] = set()
        self.job = ""
        cache.keep_while_alive(self.folder, self)

    @contextmanager
    def claimed(self, keys: np.ndarray) -> Iterator[None]:
        """Of the runs that want these same keys, one computes them. Runs on other data go on side by side."""
        self.job = xxh3_128_hexdigest(np.unique(keys).tobytes())[:8]
        with cache.building(self.folder / "features" / self.job):
            remove_drafts(self.folder, f"*-{self.job}-*")
            if not (self.folder / cache.ABOUT).exists():
                write_json(self.folder / cache.ABOUT, {"description": self.description})
            yield

    def write(self, channel: Channel, keys: np.ndarray, features_RH: Tensor) -> None:
        content = save({"keys": torch.from_numpy(keys.view(np.int64)), "features": features_RH.contiguous()})
        path = self.folder / f"{channel.name}-{self.job}-{xxh3_128_hexdigest(content)}.safetensors"
        with atomic(path) as draft:
            draft.write_bytes(content)
        self.sound.add(path)

    def locate(self, channel: Channel, keys: np.ndarray, *, verify: bool = False) -> Located:
        """With `verify`, the files that hold any of the keys are read whole, and deleted if they are damaged."""
        wanted, inverse = np.unique(keys, return_inverse=True)
        paths: list[Path] = []
        files, rows = np.full(len(wanted), -1, np.int32), np.zeros(len(wanted), np.int32)
        for path in sorted(self.folder.glob(f"{channel.name}-*.safetensors")):
            try:
                with safe_open(path, "np") as file:
                    held = file.get_tensor("keys").view(np.uint64)
                places = np.minimum(wanted.searchsorted(held), len(wanted) - 1)
                useful = np.flatnonzero((wanted[places] == held) & (files[places] < 0))
                if verify and len(useful) and path not in self.sound and not path.stem.endswith(file_digest(path)):
                    raise SafetensorError
            except SafetensorError, FileNotFoundError:
                console.say(f"The cached features in {path} are damaged; computing them again.")
                path.unlink(missing_ok=True)
                continue
            if len(useful):
                files[places[useful]], rows[places[useful]] = len(paths), useful
                paths.append(path)
        self.sound.update(paths if verify else ())
        return Located(paths, files[inverse], rows[inverse])
