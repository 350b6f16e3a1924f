"""Running a model token by token, for families: a prompt and a few answers to it.

A family's keys lie in one row: the prompt's once, and then each step's for all of its answers. A mask shows each answer
its own, so one attention call a layer reads each key once. The price is products with the siblings' keys, which are
thrown away; hence families are small.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from transformers import Cache, GenerationConfig

from launcher.runtime.batching import micro_batches
from recipes.common.generation.sampling import Sampler
from recipes.common.model.backbone import Backbone, Batch
from recipes.common.packing.tree_layout import TreeLayout, to_device

PROMPT_TOKENS = frozendict(cuda=8192, cpu=2048)  # a pass


def shares_keys(backbone: Backbone) -> bool:
    return backbone.packed and backbone.spec.base.has_plain_logits


def _autocast(backbone: Backbone) -> AbstractContextManager[Any]:
    mixed = backbone.spec.weight_dtype != backbone.spec.dtype
    return torch.autocast(backbone.device.type, backbone.spec.dtype if mixed else None, enabled=mixed)


class _Families:
    """Takes the place of the backbone's attention kernel, which the layers call in their order."""

    def __init__(self, backbone: Backbone, prompts: Sequence[np.ndarray], size: int, limit: int) -> None:
        self.backbone, self.prompts, self.size, self.device = backbone, prompts, size, backbone.device
        self.lengths_F = np.array([len(prompt) for prompt in prompts])
        self.start = self.end = int(self.lengths_F.max())  # prompts end at `start`, and keys at `end`
        self.capacity = self.start + size * (limit - 1)
        self.stores: list[Tensor] = []  # for each layer, [keys and values, families, heads, capacity, width]
        self.kept = np.arange(len(prompts))  # the families that the stores hold

    def _logits(self, batch: Batch) -> Tensor:
        hidden_LH, scaling = self.backbone(batch), getattr(self.backbone.spec.base.config, "logits_scaling", 1)
        with _autocast(self.backbone):
            logits_LV: Tensor = self.backbone.model.get_output_embeddings()(hidden_LH)
        return logits_LV if scaling == 1 else logits_LV / scaling

    def read_prompts(self) -> Tensor:
        """The logits of each family's first token."""
        repeats = [False, *itertools.starmap(np.array_equal, itertools.pairwise(self.prompts))]
        costs = np.where(repeats, 0, self.lengths_F)
        budget = max(PROMPT_TOKENS[self.device.type], self.start)
        return torch.cat([self._read(chosen) for chosen in micro_batches(self.kept, costs, budget)])

    def _read(self, families: np.ndarray) -> Tensor:
        lengths, layers = self.lengths_F[families], itertools.count()
        batch = self.backbone.collate([self.prompts[family] for family in families], list(lengths[:, None] - 1))
        assert isinstance(batch, Batch)
        columns = np.concatenate([np.arange(self.start - length, self.start) for length in lengths])
        places = np.repeat(families, lengths), columns, np.concatenate(batch.inputs["token_tree"].tree.paths)
        rows_K, columns_K, sources_K = (to_device(index, self.device) for index in places)

        def attend(query: Tensor, key: Tensor, value: Tensor, tree: TreeLayout, *options: Any) -> Tensor:
            if (layer := next(layers)) == len(self.stores):
                self.stores.append(key.new_zeros(2, len(self.prompts), key.shape[1], self.capacity, key.shape[2]))
            for store_FHKD, states_THD in zip(self.stores[layer], (key, value), strict=True):
                store_FHKD[rows_K, :, columns_K] = states_THD[sources_K]
            return self.backbone.kernel(query, key, value, tree, *options)

        self.part = batch.part
        return self._logits(replace(batch, inputs=batch.inputs | {"tree_kernel": attend}))

    def step(self, live: np.ndarray, tokens: np.ndarray) -> Tensor:
        """The next logits of the answers that go on, given their latest tokens."""
        families, members = np.divmod(live, self.size)
        if len(going := np.unique(families)) <= 0.75 * len(self.kept):
            rows = to_device(np.searchsorted(self.kept, going), self.device)
            for layer, store in enumerate(self.stores):
                self.stores[layer] = store.index_select(1, rows)
            self.kept = going
        positions = self.lengths_F[families] + (self.end - self.start) // self.size
        self.rows_L, self.members_L, tokens_L, positions_L, reads_L = (
            to_device(array, self.device)
            for array in (np.searchsorted(self.kept, families), members, tokens, positions, np.arange(len(live)))
        )
        self.columns_L = self.members_L + self.end
        self.end += self.size
        self.masks: dict[int | None, Tensor] = {}
        self.unvisited: Iterator[Tensor] = iter(self.stores)
        inputs = {"input_ids": tokens_L[None], "position_ids": positions_L[None]}
        return self._logits(Batch(inputs | {"token_tree": None, "tree_kernel": self._attend}, reads_L, None, self.part))

    def _mask(self, window: int | None, query: Tensor, group: int) -> Tensor:
        """[families, 1, answers x query heads of a key head, keys]"""
        if window not in self.masks:
            offsets_K = torch.arange(-self.start, self.end - self.start, device=self.device)
            steps_K = offsets_K.where(offsets_K < 0, offsets_K // self.size)
            owners_A1 = torch.arange(self.size, device=self.device).repeat_interleave(group)[:, None]
            visible_AK = (offsets_K < 0) | (offsets_K % self.size == owners_A1)
            visible_AK &= steps_K > steps_K[-1] - (window or self.end)
            real_FK = offsets_K >= -to_device(self.lengths_F[self.kept], self.device)[:, None]
            self.masks[window] = torch.where(visible_AK & real_FK[:, None, None], 0.0, -torch.inf).to(query.dtype)
        return self.masks[window]

    def _attend(
        self, query_LHD: Tensor, key: Tensor, value: Tensor, _: None, scale: float | None, window: int | None
    ) -> Tensor:
        keys_FHKD, values_FHKD = next(self.unvisited)[:, :, :, : self.end]
        keys_FHKD[self.rows_L, :, self.columns_L], values_FHKD[self.rows_L, :, self.columns_L] = key, value
        query_LHGD = query_LHD.unflatten(1, (key.shape[1], -1))
        heads, group, width = query_LHGD.shape[1:]
        query_FHAGD = query_LHD.new_zeros(len(self.kept), heads, self.size, group, width)
        query_FHAGD[self.rows_L, :, self.members_L] = query_LHGD
        mixed = F.scaled_dot_product_attention(
            query_FHAGD.flatten(2, 3), keys_FHKD, values_FHKD, self._mask(window, query_LHD, group), scale=scale
        )
        return mixed.unflatten(2, (self.size, group))[self.rows_L, :, self.members_L].flatten(1, 2)


def _with_stock_cache(backbone: Backbone, prompts: Sequence[np.ndarray], size: int, sampler: Sampler) -> None:
    """For any other architecture. Its prompts are computed once too, but each answer gets a copy of their keys."""
    model, end, longest = backbone.model, sampler.ends[0], max(map(len, prompts))
    ids_FT, mask_FT = (
        to_device(np.stack([np.pad(row, (longest - len(row), 0)) for row in rows]).astype(np.int64), backbone.device)
        for rows in (prompts, list(map(np.ones_like, prompts)))
    )
    families_A = torch.arange(len(prompts), device=backbone.device).repeat_interleave(size)
    model.generation_config = GenerationConfig(eos_token_id=list(sampler.ends), pad_token_id=end, use_cache=True)

    def only_the_chosen(_: Tensor, logits_AV: Tensor) -> Tensor:
        live, tokens = sampler.live, np.full(len(logits_AV), end)
        if len(live):
            sampler.advance(logits_AV[live.tolist()])
            tokens[live] = sampler.tokens_AT[live, sampler.steps - 1]
        return torch.full_like(logits_AV, -torch.inf).scatter_(1, to_device(tokens[:, None], backbone.device), 0)

    options: dict[str, Any] = {"max_new_tokens": sampler.limit, "logits_processor": [only_the_chosen]}
    # Purely recurrent models, such as Mamba, misread the padding mask when they go on from a cache.
    recurrent = set(getattr(backbone.spec.base.text_config, "layer_types", None) or ()) == {"linear_attention"}
    with _autocast(backbone):
        if size > 1 and min(map(len, prompts)) > 1 and not recurrent:
            read = model.generate(
                ids_FT[:, :-1], attention_mask=mask_FT[:, :-1], max_new_tokens=1, return_dict_in_generate=True
            )
            if isinstance(read.cache, Cache):
                read.cache.reorder_cache(families_A)
                options["cache"] = read.cache
        model.generate(ids_FT[families_A], attention_mask=mask_FT[families_A], **options)


@torch.no_grad()
def decode(backbone: Backbone, prompts: Sequence[np.ndarray], size: int, sampler: Sampler) -> None:
    """Fill the sampler, which holds `size` answers for each prompt."""
    if not shares_keys(backbone):
        _with_stock_cache(backbone, prompts, size, sampler)
        return
    families = _Families(backbone, prompts, size, sampler.limit)
    sampler.advance(families.read_prompts().repeat_interleave(size, 0))
    while len(sampler.live):
        sampler.advance(families.step(sampler.live, sampler.latest))
