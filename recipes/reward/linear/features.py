"""Frozen features: computed once over all ranks, kept on disk, and read later without the backbone.

An entry holds one file per layer and round of examples. Each is named by its checksum, and written whole or not
at all, so an interrupted extraction continues where it stopped, with any number of ranks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from launcher import cache, console
from launcher.errors import Stop
from launcher.runtime.batching import micro_batches
from launcher.runtime.passes import PassRunner
from launcher.runtime.signals import deferred_signals, interrupted
from launcher.runtime.world import World
from launcher.storage import atomic, digest, file_digest, remove_drafts, write_json
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import BaseModel
from recipes.common.model.loading import BackboneSpec
from recipes.reward.data.examples import Examples
from recipes.reward.data.split import prompt_groups

CACHE_VERSION = 2
CANDIDATE_DEPTHS = (0.5, 0.6, 0.7, 0.85, 1.0)
PASSES_PER_ROUND = 16


def candidate_layers(base: BaseModel) -> list[int]:
    depths = CANDIDATE_DEPTHS if base.can_be_cut else (1.0,)
    return sorted({max(1, round(depth * base.layers)) for depth in depths})


class FeatureCache:
    def __init__(self, examples: Examples, spec: BackboneSpec, cache_dir: Path, world: World) -> None:
        """`examples` are all those of their arrays, so that every split of them shares the entry."""
        key = digest(
            CACHE_VERSION, examples.arrays.key, spec.base.fingerprint, spec.precision, spec.quantization, spec.plain
        )
        self.examples, self.spec, self.world = examples, spec, world
        self.folder = cache_dir / "features" / key
        cache.keep_while_alive(self.folder, self)
        self.tokens, self.seconds = 0, 0.0  # of what this process computed

    def _files(self, layer: int) -> list[Path]:
        return sorted(self.folder.glob(f"layer-{layer}-*.safetensors"))

    def missing(self, layers: Sequence[int]) -> np.ndarray:
        done = np.zeros((len(layers), len(self.examples)), bool)
        for row, layer in enumerate(layers):
            for path in self._files(layer):
                if path.stem.endswith(file_digest(path)):
                    with safe_open(path, "np") as file:
                        done[row, file.get_tensor("examples")] = True
                else:
                    console.say(f"The cached features in {path} are damaged; computing them again.")
                    path.unlink(missing_ok=True)
        return np.flatnonzero(~done.all(0))

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.world.is_main:
                stack.enter_context(cache.building(self.folder))
                remove_drafts(self.folder)
            self.world.barrier()
            yield
            self.world.barrier()  # every machine has written its copy

    def fill(self, layers: Sequence[int], backbone: Callable[[], tuple[Backbone, PassRunner]]) -> None:
        """Compute what is missing. `backbone` is called only then."""
        world = self.world
        with self._claimed():
            # Machines may each have their own cache, so what any of them lacks is computed.
            missing = np.unique(np.concatenate(world.gather([self.missing(layers)] * (world.local_rank == 0))))
            if not len(missing):
                console.say(f"Features of {len(self.examples):,} rows come from the cache.")
                return
            if len(missing) < len(self.examples):
                console.say(f"Continuing the features: {len(missing):,} of {len(self.examples):,} rows are left.")
            # Shallower candidates cost nothing more, and may serve a later run.
            layers = sorted({*layers, *(n for n in candidate_layers(self.spec.base) if n < max(layers))})
            self._extract(missing, layers, *backbone())

    def _extract(self, missing: np.ndarray, layers: list[int], backbone: Backbone, passes: PassRunner) -> None:
        world, costs = self.world, self.examples.column("cost")

        def compute(indices: np.ndarray) -> Tensor:
            batch = self.examples[indices]
            return backbone(backbone.collate(batch.texts(), batch.reads()), layers)

        if world.local_rank == 0:
            description = f"{self.spec.base.name} on {', '.join(self.examples.source_names[:3])}"
            write_json(self.folder / cache.ABOUT, {"description": description})
        round_tokens = min(world.gather([passes.budget])) * PASSES_PER_ROUND * world.size
        by_prompt = missing[np.argsort(prompt_groups(self.examples[missing]), kind="stable")]
        with deferred_signals() as request, console.Bar("Features", int(costs[missing].sum())) as bar:
            for indices in micro_batches(by_prompt, costs, round_tokens):
                grouping = partial(self.examples.related, indices) if backbone.packed else None
                batches, results = zip(*passes.map(compute, indices, costs, bar, grouping), strict=True)
                done, features_RLH = torch.from_numpy(np.concatenate(batches)), torch.cat(results)
                if not features_RLH.isfinite().all():
                    raise Stop(
                        f"The model's activations overflow in {self.spec.precision}. Use --precision bf16 or fp32."
                    )
                for position, layer in enumerate(layers) if world.local_rank == 0 else ():
                    content = save({"examples": done, "features": features_RLH[:, position].contiguous()})
                    with atomic(self.folder / f"layer-{layer}-{xxh3_128_hexdigest(content)}.safetensors") as draft:
                        draft.write_bytes(content)
                if number := max(world.gather([request.number])):
                    raise interrupted(number, "The features so far are cached. Run again with --resume to continue.")
            bar.advance(0, force=True)
        self.tokens, self.seconds = int(costs[missing].sum()), time.monotonic() - bar.started

    def read(self, layer: int) -> Tensor:
        """[reads, width], for all the examples."""
        features, found = None, 0
        for path in self._files(layer):
            part = load_file(path)
            if features is None:
                features = part["features"].new_empty(len(self.examples.arrays["reads"]), part["features"].shape[1])
            features[self.examples[part["examples"].numpy()].read_rows] = part["features"]
            found += len(part["examples"])
        if features is None or found < len(self.examples):
            raise Stop(f"Files in {self.folder} were deleted during the run. Run again.")
        return features
