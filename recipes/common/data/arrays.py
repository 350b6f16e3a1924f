"""Prepared data in the cache: flat arrays that are written once, streaming, and then memory-mapped."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from pydantic import TypeAdapter

from launcher import cache, console
from launcher.storage import atomic, digest, file_digest, remove

CHECKSUM = "checksum"


class ArrayWriter:
    def __init__(self, folder: Path, dtypes: Mapping[str, DTypeLike], stack: ExitStack) -> None:
        self.dtypes = {name: np.dtype(dtype) for name, dtype in dtypes.items()}
        self.files: dict[str, IO[bytes]] = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}
        self.lengths = dict.fromkeys(dtypes, 0)

    def append(self, **columns: ArrayLike) -> None:
        for name, values in columns.items():
            array = np.asarray(values, self.dtypes[name])
            self.files[name].write(array.tobytes())
            self.lengths[name] += array.size


class Arrays[Facts]:
    """Opening an entry that is damaged raises OSError or ValueError."""

    def __init__(self, folder: Path, facts_type: type[Facts]) -> None:
        cache.keep_while_alive(folder, self)
        if (folder / CHECKSUM).read_text() != _checksum(folder):
            raise ValueError("the checksum differs")
        content = json.loads((folder / cache.ABOUT).read_text())
        self.key, self.facts = folder.name, TypeAdapter(facts_type).validate_python(content["facts"])
        self.columns = {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=length)) if length else np.empty(0, dtype)
            for name, (dtype, length) in content["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]


def _checksum(folder: Path) -> str:
    return digest([file_digest(path) for path in sorted(folder.iterdir()) if path.name != CHECKSUM])


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """All of range(start, stop), for each pair, end to end."""
    ends = offsets(stops - starts)
    return np.arange(ends[-1]) + np.repeat(starts - ends[:-1], stops - starts)


def cached_arrays[Facts](
    cache_dir: Path,
    key: str,
    description: str,
    dtypes: Mapping[str, DTypeLike],
    facts_type: type[Facts],
    build: Callable[[ArrayWriter], Facts],
) -> Arrays[Facts]:
    """`build` writes the arrays and returns a dataclass of facts about them. One rank on each machine runs it."""
    folder = cache_dir / "tokens" / key
    with cache.building(folder):
        if folder.exists():
            try:
                return Arrays(folder, facts_type)
            except OSError, ValueError:
                console.say(f"The cached tokens in {folder} are damaged; preparing them again.")
                remove(folder)
        with atomic(folder) as draft:
            draft.mkdir()
            with ExitStack() as files:
                writer = ArrayWriter(draft, dtypes, files)
                facts = TypeAdapter(facts_type).dump_python(build(writer))
            arrays = {name: (dtype.str, writer.lengths[name]) for name, dtype in writer.dtypes.items()}
            (draft / cache.ABOUT).write_text(json.dumps({"description": description, "arrays": arrays, "facts": facts}))
            (draft / CHECKSUM).write_text(_checksum(draft))
        return Arrays(folder, facts_type)
