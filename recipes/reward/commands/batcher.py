"""Merges concurrent requests into shared forward passes, on one thread."""

import queue
import threading
from concurrent.futures import Future

from torch import Tensor

from recipes.reward.data.encoding import Encoded
from recipes.reward.model import RewardModel

Waiting = tuple[list[Encoded], Future[list[Tensor]]]


class Batcher:
    """It never waits for company: whatever arrived during one batch makes the next."""

    def __init__(self, model: RewardModel) -> None:
        self.model = model
        self.waiting: queue.SimpleQueue[Waiting] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, texts: list[Encoded]) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        self.waiting.put((texts, future))
        return future

    def _work(self) -> None:
        while True:
            batch = [self.waiting.get()]
            batch += [self.waiting.get() for _ in range(self.waiting.qsize())]
            self._answer([request for request in batch if request[1].set_running_or_notify_cancel()])

    def _answer(self, batch: list[Waiting]) -> None:
        try:
            outputs = iter(self.model.outputs([text for texts, _ in batch for text in texts]))
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            for request in batch if len(batch) > 1 else ():  # only the guilty request may fail
                self._answer([request])
            return
        for texts, future in batch:
            future.set_result([next(outputs) for _ in texts])
