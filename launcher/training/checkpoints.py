"""Atomic checkpoints of what trains: safetensors and JSON, never a pickle.

The first rank alone reads and writes them, so machines need no shared disk.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from launcher import console
from launcher.errors import UserError
from launcher.runtime.world import World
from launcher.storage import atomic, file_digest, read_versioned, remove, remove_drafts, write_json

FORMAT_VERSION = 1
FILE_BYTES = 2**30  # bounds the memory that saving and loading take
STATE = "state.json"
Tensors = Iterable[tuple[str, torch.Tensor]]


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"))


def save(folder: Path, state: dict[str, Any], tensors: Tensors, keep: int, world: World) -> None:
    if not world.is_main:
        for _ in tensors:  # gathering a sharded tensor takes every rank
            pass
        return
    remove_drafts(folder)
    with atomic(folder / f"step-{state['step']:09d}") as draft:
        draft.mkdir()
        files = {}
        for number, part in enumerate(_parts(tensors)):
            path = draft / f"{number:05d}.safetensors"
            save_file(part, path)
            files[path.name] = file_digest(path)
        write_json(draft / STATE, {"format_version": FORMAT_VERSION, "files": files, "state": state})
    for old in _oldest_first(folder)[:-keep]:
        remove(old)


def _parts(tensors: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    part, size = {}, 0
    for name, tensor in tensors:
        part[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield part
            part, size = {}, 0
    yield part


def newest_whole(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest checkpoint whose files match their checksums, and its state."""
    candidates = _oldest_first(folder)
    for position, path in reversed(list(enumerate(candidates))):
        if _is_readable(path / STATE):
            content = read_versioned(path / STATE, FORMAT_VERSION)
            if all((path / n).is_file() and file_digest(path / n) == sum_ for n, sum_ in content["files"].items()):
                for damaged in candidates[position + 1 :]:
                    console.say(f"Checkpoint {damaged.name} is damaged; going back to {path.name}.")
                    remove(damaged)
                return path, content["state"]
    if candidates:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or start again with --overwrite.")
    return None


def _is_readable(state: Path) -> bool:
    return state.is_file() and state.read_bytes().endswith(b"\n}\n")


def load(path: Path, world: World) -> Tensors:
    for file in world.from_main(lambda: sorted(path.glob("*.safetensors"))):
        yield from world.from_main(partial(load_file, file)).items()
