"""Python work on a rank's other cores, such as rendering conversations while the GPUs wait.

Workers are forked, as a DataLoader's are: a new interpreter would spend seconds on importing transformers.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from launcher.errors import Stop
from launcher.runtime.signals import die_with_parent

ALONE_SECONDS = 0.5  # a job that is done by then starts no worker
MOST_WORKERS = 8  # one process reads for them all, and cannot feed more

_work: Callable[[Any], Any]  # in a worker


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    gc.freeze()  # the rank's garbage may hold a card's memory or a file, which are not this process's to free
    die_with_parent()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads were not forked
    sys.stdout = sys.stderr = None  # the thread of a progress bar may have held their locks
    _work = work


def _do(task: Any) -> Any:
    return _work(task)


def in_workers[Key, Task, Result](
    work: Callable[[Task], Result], tasks: Iterable[tuple[Key, Task]]
) -> Iterator[tuple[Key, Result]]:
    """Each key with its task's result; results and errors come in order. Keys stay here. What `work` changes is lost.

    It takes the cores that the launcher gave to the tokenizer, and so none in a program of the user's.
    """
    count = min(int(os.environ.get("RAYON_NUM_THREADS") or 1), MOST_WORKERS)
    tasks, deadline = iter(tasks), time.monotonic() + ALONE_SECONDS
    for key, task in tasks:
        yield key, work(task)
        if count > 1 and time.monotonic() >= deadline:
            break
    else:
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (work,))
    try:
        for key, future in _ahead(((key, pool.submit(_do, task)) for key, task in tasks), 2 * count):
            yield key, future.result()
    except BrokenExecutor as error:
        raise Stop("A worker that encodes rows died. The system kills one when it runs out of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _ahead[T](items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, and then the same error, but each is fetched `count` items early."""
    fetched: deque[T] = deque()
    try:
        for item in items:
            fetched.append(item)
            if len(fetched) > count:
                yield fetched.popleft()
    except Exception:
        yield from fetched
        raise
    yield from fetched
