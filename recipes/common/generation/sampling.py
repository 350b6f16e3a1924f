"""Choosing the tokens of a batch of answers.

Each answer has its own stream of random numbers, so it depends neither on its batch mates nor on the rank it is on.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
lazy from transformers import TopKLogitsWarper, TopPLogitsWarper

from launcher.errors import UserError
from recipes.common.generation.settings import GenerateSettings

type Listener = Callable[[int], None]  # hears each token of the first answer


class Sampler:
    def __init__(
        self,
        settings: GenerateSettings,
        prompts: Sequence[np.ndarray],
        streams: Sequence[tuple[int, int]],
        limit: int,
        ends: Sequence[int],
        listener: Listener | None = None,
    ) -> None:
        """For each answer: its prompt, and in `streams` the prompt's number and its own."""
        self.settings, self.prompts, self.limit, self.ends, self.listener = settings, prompts, limit, ends, listener
        self.draws_AT = np.stack([np.random.default_rng([settings.seed, *key]).random(limit) for key in streams])
        self.tokens_AT = np.zeros((len(streams), limit), np.int64)
        self.lengths_A = np.zeros(len(streams), np.int64)
        self.live = np.arange(len(streams))  # the answers that go on
        self.steps = 0
        self.seen_AV: Tensor | None = None

    def answers(self) -> list[np.ndarray]:
        """A finished one ends with its end token."""
        return [tokens[:length] for tokens, length in zip(self.tokens_AT, self.lengths_A, strict=True)]

    @property
    def latest(self) -> np.ndarray:
        return self.tokens_AT[self.live, self.steps - 1]

    def advance(self, logits_LV: Tensor) -> None:
        """Give each live answer one more token."""
        logits_LV = self._penalised(logits_LV.float())
        tokens_L = self._drawn(logits_LV) if self.settings.sampling_temperature else logits_LV.argmax(-1)
        tokens = tokens_L.where(logits_LV.amax(-1).isfinite(), -1).cpu().numpy()
        if (tokens < 0).any():
            raise UserError("The model's logits are not finite. Pass --precision bf16 or fp32.")
        self.tokens_AT[self.live, self.steps] = tokens
        self.steps += 1
        self.lengths_A[self.live] = self.steps
        if self.listener and self.live[0] == 0 and tokens[0] not in self.ends:
            self.listener(int(tokens[0]))
        self.live = self.live[~np.isin(tokens, self.ends) & (self.steps < self.limit)]

    def _penalised(self, logits_LV: Tensor) -> Tensor:
        if (penalty := self.settings.repetition_penalty) == 1:
            return logits_LV
        if self.seen_AV is None:
            self.seen_AV = torch.zeros_like(logits_LV, dtype=torch.bool)
            for seen_V, prompt in zip(self.seen_AV, self.prompts, strict=True):
                seen_V[prompt] = True
        else:
            self.seen_AV[self.live.tolist(), self.latest.tolist()] = True
        lowered_LV = torch.where(logits_LV < 0, logits_LV * penalty, logits_LV / penalty)
        return lowered_LV.where(self.seen_AV[self.live.tolist()], logits_LV)

    def _drawn(self, logits_LV: Tensor) -> Tensor:
        settings = self.settings
        logits_LV = logits_LV / settings.sampling_temperature
        if settings.top_k:
            logits_LV = TopKLogitsWarper(settings.top_k)(None, logits_LV)
        if settings.top_p < 1:
            logits_LV = TopPLogitsWarper(settings.top_p)(None, logits_LV)
        # In fp32, the sums' rounding would give excluded tokens a share.
        sums_LV = logits_LV.softmax(-1).cumsum(-1, dtype=torch.float64)
        draws_L1 = torch.from_numpy(self.draws_AT[self.live, self.steps, None]).to(sums_LV.device)
        return torch.searchsorted(sums_LV, draws_L1 * sums_LV[:, -1:], right=True)[:, 0]
