"""Work on forked workers gives what the same work gives in one process."""

import os
import signal

import psutil
import pytest
from helpers import assert_all_gone, command, start

from launcher.errors import Stop, UserError
from launcher.runtime.workers import in_workers

pytestmark = pytest.mark.usefixtures("workers_at_once")


def numbered(count):
    return ((str(number), number) for number in range(count))


def test_results_come_in_order_from_workers_that_end_with_the_work():
    keys, results = zip(*in_workers(lambda number: (number**2, os.getpid()), numbered(50)), strict=True)
    squares, pids = zip(*results, strict=True)
    assert list(zip(keys, squares, strict=True)) == [(str(number), number**2) for number in range(50)]
    assert os.getpid() not in pids[1:] and not any(map(psutil.pid_exists, pids[1:]))


def test_a_program_of_the_users_is_not_forked(monkeypatch):
    monkeypatch.delenv("RAYON_NUM_THREADS")
    assert {pid for _, pid in in_workers(lambda _: os.getpid(), numbered(9))} == {os.getpid()}


def test_only_a_few_tasks_are_read_ahead():
    tasks = numbered(1000)
    results = in_workers(abs, tasks)
    assert [next(results)[1] for _ in range(5)] == [0, 1, 2, 3, 4]
    assert next(tasks)[1] < 20


@pytest.mark.parametrize("unreadable, failing", [(7, 6), (6, 7)])
def test_the_first_error_comes_after_all_results_before_it(unreadable, failing):
    def tasks():
        yield from numbered(unreadable)
        raise UserError(f"task {unreadable}")

    def work(number):
        if number == failing:
            raise UserError(f"task {number}")

    keys = []
    with pytest.raises(UserError, match="task 6") as caught:
        keys.extend(key for key, _ in in_workers(work, tasks()))
    assert keys == list("012345") and caught.value.status == 2


def test_a_killed_worker_is_reported():
    with pytest.raises(Stop, match="out of memory"):
        list(in_workers(lambda number: number == 5 and os.kill(os.getpid(), signal.SIGKILL), numbered(50)))


def test_workers_die_with_a_killed_rank():
    script = """
import itertools, time
from launcher.runtime.workers import in_workers
for key, _ in in_workers(time.sleep, zip(itertools.count(), itertools.chain([0.6, 0], itertools.repeat(600)))):
    print(key, flush=True)
"""
    process = start("-c", script)
    assert [process.stdout.readline() for _ in range(2)] == ["0\n", "1\n"]
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    assert len(workers) == 3
    assert_all_gone(workers)


def test_a_tokenizer_that_has_used_its_threads_works_in_workers(llama):
    script = f"""
from tokenizers import Tokenizer
from launcher.runtime import workers
workers.ALONE_SECONDS, tokenizer = 0, Tokenizer.from_file("{llama}/tokenizer.json")
def encode(texts):
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
texts = ["water and time"] * 500
print([ids == encode(texts) for _, ids in workers.in_workers(encode, enumerate([texts] * 3))])
"""
    assert command("-c", script, env={"TOKENIZERS_PARALLELISM": "true"}) == "[True, True, True]\n"
