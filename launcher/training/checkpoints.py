"""Atomic checkpoints of what trains: safetensors and JSON, never a pickle.

Sharded ranks that share a disk each write their own shard, through torch.distributed.checkpoint. Otherwise the first
rank alone reads and writes, a part at a time, so machines need no shared disk.
"""

import itertools
import json
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
lazy import torch.distributed.checkpoint as dcp

from launcher import console
from launcher.errors import UserError
from launcher.runtime.world import World
from launcher.storage import PARTIAL, atomic, file_digest, read_versioned, remove, remove_drafts, write_json
from launcher.training.sharding import is_sharded, whole

FORMAT_VERSION = 2  # 1 had no checkpoints in shards
ENTRIES_AT_ONCE = 64
FILE_BYTES = 2**30  # bounds the memory that saving and loading take
STATE = "state.json"
Tensors = Iterable[tuple[str, torch.Tensor]]


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"))


def _on_every_machine(folder: Path, world: World) -> bool:
    """Whether all ranks see the folder that the first one sees."""
    marker = world.from_main(lambda: folder.parent / f".{uuid.uuid4().hex}{PARTIAL}")
    world.from_main(marker.touch)
    seen = all(world.gather([marker.exists()]))
    world.from_main(marker.unlink)
    return seen


def save(folder: Path, state: dict[str, Any], tensors: Tensors, keep: int, world: World) -> None:
    target = folder / f"step-{state['step']:09d}"
    with atomic(target) if world.is_main else nullcontext(target) as own_draft:
        if world.is_main:
            remove_drafts(folder)
            own_draft.mkdir()
        if in_shards := world.plan.shard and _on_every_machine(draft := world.from_main(lambda: own_draft), world):
            dcp.save(dict(tensors), storage_writer=dcp.HuggingFaceStorageWriter(str(draft), save_distributed=True))
            paths = sorted(draft.glob("*.safetensors"))[world.rank :: world.size]
            files = dict(world.gather([(path.name, file_digest(path)) for path in paths]))
        else:
            files = {path.name: file_digest(path) for path in write_whole(own_draft, tensors, world)}
        if world.is_main:
            content = {"format_version": FORMAT_VERSION, "files": files, "in_shards": in_shards, "state": state}
            write_json(own_draft / STATE, content)
    for old in _oldest_first(folder)[:-keep] if world.is_main else ():
        remove(old)


def write_whole(folder: Path, tensors: Tensors, world: World) -> list[Path]:
    """Every rank calls this, and the first writes, a part at a time."""
    paths: list[Path] = []
    for part in _parts(
        (name, value) for name, tensor in tensors if (value := whole(tensor)) is not None and world.is_main
    ):
        if world.is_main:
            paths.append(folder / f"{len(paths):05d}.safetensors")
            save_file(part, paths[-1])
    return paths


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


def load(path: Path, world: World, parameters: Mapping[str, torch.Tensor]) -> Tensors:
    """Entries are named kind/parameter or kind/parameter/key. Each comes whole, or sharded as its parameter is."""
    if not world.from_main(lambda: json.loads((path / STATE).read_text()).get("in_shards")):
        for file in world.from_main(lambda: sorted(path.glob("*.safetensors"))):
            yield from world.from_main(partial(load_file, file)).items()
        return
    shared, reader = _on_every_machine(path, world), dcp.HuggingFaceStorageReader(str(path))
    entries: dict[str, Any] = world.from_main(lambda: reader.read_metadata().state_dict_metadata)

    def read(names: Sequence[str]) -> dict[str, torch.Tensor]:
        part = {}
        for name in names:
            size, dtype, like = entries[name].size, entries[name].properties.dtype, parameters.get(name.split("/")[1])
            own_shard = shared and like is not None and is_sharded(like) and like.shape == size
            part[name] = torch.empty_like(like, dtype=dtype).detach() if own_shard else torch.empty(size, dtype=dtype)  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore"):  # that each rank reads on its own
            dcp.load(part, storage_reader=reader, no_dist=True)
        return part

    for names in itertools.batched(entries, ENTRIES_AT_ONCE, strict=False):
        yield from (read(names) if shared else world.from_main(partial(read, names))).items()
