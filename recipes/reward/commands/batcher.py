"""Merges concurrent requests into shared forward passes, on one thread."""

import queue
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from launcher.runtime.batching import micro_batches
from recipes.common.feedback.encoding import Encoded
from recipes.common.packing.trees import related_groups
from recipes.reward.model import RewardModel

PASSES_PER_ROUND = 4


@dataclass(eq=False)
class Waiting:
    texts: list[Encoded]
    future: Future[list[Tensor]] = field(default_factory=Future)  # never marked as running, so it can be cancelled
    outputs: dict[int, Tensor] = field(default_factory=dict)


Place = tuple[Waiting, int]  # one text of a request


class Batcher:
    """It never waits for company: whatever arrived during one batch makes the next.

    A batch is computed in rounds of a few passes, and a request that is cancelled has no part in the later ones.
    """

    def __init__(self, model: RewardModel) -> None:
        self.model, self.passes = model, model.passes  # made here, where an error stops the server
        self.waiting: queue.SimpleQueue[Waiting] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, texts: list[Encoded]) -> Future[list[Tensor]]:
        request = Waiting(texts)
        if texts:
            self.waiting.put(request)
        else:
            request.future.set_result([])
        return request.future

    def _work(self) -> None:
        while True:
            batch = [self.waiting.get()]
            batch += [self.waiting.get() for _ in range(self.waiting.qsize())]
            places = [(request, index) for request in batch for index in range(len(request.texts))]
            for chosen in self._rounds([request.texts[index].ids for request, index in places]):
                self._answer([places[n] for n in chosen if not places[n][0].future.done()])

    def _rounds(self, texts: list[np.ndarray]) -> list[np.ndarray]:
        """Texts that can share a pass stay together: those with a common opening, or else those of a like length."""
        costs, budget = np.array([len(text) for text in texts]), self.passes.budget
        if not self.model.packs or costs.sum() <= PASSES_PER_ROUND * budget:
            return micro_batches(np.argsort(costs), costs, PASSES_PER_ROUND * budget)
        groups, costs = related_groups(texts, costs, budget)
        rounds = micro_batches(np.arange(len(groups)), costs, PASSES_PER_ROUND * budget)
        return [np.concatenate([groups[group] for group in chosen]) for chosen in rounds]

    def _answer(self, places: list[Place]) -> None:
        try:
            outputs = self.model.outputs([request.texts[index] for request, index in places]) if places else []
        except Exception as error:
            requests = list(dict.fromkeys(request for request, _ in places))
            if len(requests) == 1:
                with suppress(InvalidStateError):
                    requests[0].future.set_exception(error)
            for request in requests if len(requests) > 1 else ():  # only the guilty request may fail
                self._answer([place for place in places if place[0] is request])
            return
        for (request, index), output in zip(places, outputs, strict=True):
            request.outputs[index] = output
            if len(request.outputs) == len(request.texts):
                with suppress(InvalidStateError):  # cancelled during this round
                    request.future.set_result([request.outputs[n] for n in range(len(request.texts))])
