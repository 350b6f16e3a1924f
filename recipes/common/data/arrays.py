"""Prepared data in the cache: flat arrays that are written once, streaming, and then memory-mapped."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from launcher import cache, console
from launcher.storage import atomic, remove


class ArrayWriter:
    def __init__(self, folder: Path, dtypes: dict[str, DTypeLike], stack: ExitStack) -> None:
        self.dtypes = {name: np.dtype(dtype) for name, dtype in dtypes.items()}
        self.files: dict[str, IO[bytes]] = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}
        self.lengths = dict.fromkeys(dtypes, 0)

    def append(self, **columns: ArrayLike) -> None:
        for name, values in columns.items():
            array = np.asarray(values, self.dtypes[name])
            self.files[name].write(array.tobytes())
            self.lengths[name] += array.size


class Arrays:
    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / cache.ABOUT).read_text())
        self.key, self.facts = folder.name, content["facts"]
        self.columns = {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=length)) if length else np.empty(0, dtype)
            for name, (dtype, length) in content["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """All of range(start, stop), for each pair, end to end."""
    ends = offsets(stops - starts)
    return np.arange(ends[-1]) + np.repeat(starts - ends[:-1], stops - starts)


def cached_arrays(
    cache_dir: Path,
    key: str,
    description: str,
    dtypes: dict[str, DTypeLike],
    build: Callable[[ArrayWriter], dict[str, Any]],
) -> Arrays:
    """`build` writes the arrays and returns facts about them. Of all the ranks on a machine, one runs it."""
    folder = cache_dir / "tokens" / key
    with cache.building(folder):
        if folder.exists():
            try:
                return Arrays(folder)
            except OSError, ValueError:
                console.say(f"The cached tokens in {folder} are damaged; preparing them again.")
                remove(folder)
        with atomic(folder) as draft, ExitStack() as files:
            draft.mkdir()
            writer = ArrayWriter(draft, dtypes, files)
            facts = build(writer)
            arrays = {name: (dtype.str, writer.lengths[name]) for name, dtype in writer.dtypes.items()}
            (draft / cache.ABOUT).write_text(json.dumps({"description": description, "arrays": arrays, "facts": facts}))
        return Arrays(folder)
