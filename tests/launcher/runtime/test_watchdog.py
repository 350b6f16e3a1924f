import pytest
from helpers import Ranks, command

from launcher.errors import Stop

RECIPE = """
import time
from launcher.recipe import Recipe
from launcher.runtime import watchdog
from launcher.settings.base import RunSettings

watchdog.BEAT_SECONDS, watchdog.DEADLOCK_SECONDS, watchdog.STUCK_SECONDS = 0.05, 0.5, 1

def strays(settings, world):
    if settings.seed == 0:
        deadline = time.monotonic() + 4 * world.is_main
        while time.monotonic() < deadline:  # slow, but at work
            sorted(range(1000), key=lambda number: -number)
    elif not world.is_main:
        world.gather([1]) if settings.seed == 1 else time.sleep(100)

RECIPE = Recipe("strays", RunSettings, strays)
"""


@pytest.fixture
def fresh_ranks():
    with Ranks(processes=2) as ranks:
        yield ranks


def test_ranks_that_fall_out_of_step_end_the_job_and_slow_ones_do_not(tmp_path, fresh_ranks):
    (recipe := tmp_path / "strays.py").write_text(RECIPE)
    fresh_ranks(str(recipe))
    for seed in (1, 2):
        with pytest.raises(Stop, match=r"(?s)out of step.*rank 1 is in strays \(.*strays.py, line"):
            fresh_ranks(str(recipe), "--seed", seed)


def test_a_silent_machine_ends_the_job():
    script = """
import os, time, torch.distributed as dist
from launcher.runtime import watchdog
watchdog.BEAT_SECONDS, watchdog.SILENCE_SECONDS = 0.05, 1
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
for rank in (0, 1):
    watchdog.Watchdog(store.clone(), rank, 3, 3, lambda cause: (print(cause, flush=True), os._exit(1))).start()
time.sleep(30)
"""
    assert "Machine 2 has stopped answering" in command("-c", script, status=1)
