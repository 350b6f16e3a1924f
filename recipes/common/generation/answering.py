"""Answers to many prompts: divided between the ranks, and into batches that fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from launcher import console
from launcher.runtime.cuda import release_memory
from launcher.runtime.passes import PassRunner
from launcher.runtime.world import World
from recipes.common.generation.decoding import PROMPT_TOKENS, decode, shares_keys
from recipes.common.generation.prompts import Prompt, Prompter
from recipes.common.generation.sampling import Listener, Sampler
from recipes.common.generation.settings import GenerateSettings
from recipes.common.model.backbone import Backbone

LARGEST_FAMILY = 8
ANSWERS_AT_ONCE = frozendict(cuda=512, cpu=64)
CPU_KEY_BYTES = 2**31
BYTES_PER_LOGIT = 32  # sampling sorts and sums them


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool


class Answerer:
    def __init__(self, backbone: Backbone, prompter: Prompter, settings: GenerateSettings, world: World) -> None:
        self.backbone, self.prompter, self.settings, self.world = backbone, prompter, settings, world
        self.families = math.ceil(settings.n / LARGEST_FAMILY)  # of each prompt
        self.size = math.ceil(settings.n / self.families)
        if backbone.spec.tuning == "full":  # autocast would round them in the same way, for every token anew
            for module in backbone.layers.modules():
                if type(module) is nn.Linear:
                    module.to(backbone.spec.dtype)
        self.passes = PassRunner(backbone.device, world, min(world.gather([self._room_for_keys()])))

    def _room_for_keys(self) -> int:
        """In tokens. Half of the room is left for a batch's shorter prompts, which are padded."""
        backbone, room = self.backbone, float(CPU_KEY_BYTES)
        base, (_, heads, width) = backbone.spec.base, backbone.spec.base.heads
        if backbone.device.type == "cuda":
            release_memory()
            reading = backbone.fitter.footprint.activations(PROMPT_TOKENS["cuda"], PROMPT_TOKENS["cuda"])
            sampling = ANSWERS_AT_ONCE["cuda"] * base.text_config.vocab_size * BYTES_PER_LOGIT
            room = 0.9 * torch.cuda.mem_get_info(backbone.device)[0] - max(reading, sampling)
        return max(int(room / 2 / (2 * base.layers * heads * width * backbone.spec.dtype.itemsize)), 1)

    def _batches(self, chosen: np.ndarray, prompts: Sequence[Prompt], costs: np.ndarray) -> Iterator[list[int]]:
        """Of families, which come dearest first. A batch has one limit, and is at most half padding."""
        batch: list[int] = []
        for family in chosen.tolist():
            if batch and (
                (len(batch) + 1) * self.size > ANSWERS_AT_ONCE[self.backbone.device.type]
                or 2 * costs[family] < costs[batch[0]]
                or prompts[family].limit != prompts[batch[0]].limit
            ):
                yield batch
                batch = []
            batch.append(family)
        yield batch

    def __call__(
        self, prompts: Sequence[Prompt], bar: console.Bar | None = None, listener: Listener | None = None
    ) -> list[list[Answer]]:
        """Every rank gets all the answers."""
        size, ends, each = self.size, self.prompter.ends, self.families
        asked = [prompt for prompt in prompts for _ in range(each)]
        copies = 1 if shares_keys(self.backbone) else size
        costs = np.array([copies * len(prompt.ids) + size * prompt.limit for prompt in asked])

        def compute(chosen: np.ndarray) -> list[np.ndarray]:
            written = []
            for batch in self._batches(chosen, asked, costs):
                ids = [asked[family].ids for family in batch]
                streams = [(asked[f].number, f % each * size + member) for f in batch for member in range(size)]
                owners = [prompt for prompt in ids for _ in range(size)]
                sampler = Sampler(self.settings, owners, streams, asked[batch[0]].limit, ends, listener)
                decode(self.backbone, ids, size, sampler)
                written += sampler.answers()
                if bar:
                    bar.advance(round(len(batch) * self.world.size * self.settings.n / each))
            return written

        answers: dict[int, Answer] = {}
        for chosen, written in self.passes.map(compute, np.arange(len(asked)), costs):
            for place, ids in zip((chosen[:, None] * size + np.arange(size)).flat, written, strict=True):
                finished = bool(ids[-1] in ends)
                answers[place] = Answer(
                    self.prompter.text_of(asked[place // size], ids[: len(ids) - finished]), finished
                )
        return [[answers[index * each * size + n] for n in range(self.settings.n)] for index in range(len(prompts))]
