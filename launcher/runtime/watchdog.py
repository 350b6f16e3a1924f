"""Ending a job that can no longer finish.

Collectives get hours, since a rank may wait for a download or for another run's cache entry. So a thread in each rank
looks for what waiting cannot mend: a machine that has gone, and ranks that wait for different things.
"""

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 90.0  # of a machine
DEADLOCK_SECONDS = 30.0  # while all ranks wait, in different places
STUCK_SECONDS = 300.0  # while some wait, and the others stay within one call
COLLECTIVES = ("torch.distributed", "accelerate.utils.operations", "launcher.runtime.world")
DISK_WRITERS = ("safetensors", "launcher.storage", "shutil", "torch.serialization", "torch.distributed.checkpoint")
SLOW_BY_NATURE = ("filelock", "huggingface_hub", "datasets", "subprocess", "concurrent", "bdb", *DISK_WRITERS)
LIBRARIES = ("torch", "accelerate", "launcher.runtime.world", "contextlib")


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return any(f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.") for package in packages)


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, machines: int, abort: Callable[[str], None]) -> None:
        """`store` is a connection of its own, which no collective can block."""
        self.store, self.rank, self.size, self.machines, self.abort = store, rank, size, machines, abort
        self.heard = dict.fromkeys(range(machines), (0, time.monotonic()))
        self.instruction: tuple[FrameType, int] | None = None
        self.published, self.stalls, self.stalled_since = "", [""], 0.0

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            with suppress(dist.DistError, OSError):  # the store dies with the first machine, which is then silent too
                self._beat()
                self._publish_stall()
                if self.rank == 0 and self.published:
                    self._check_in_step()
            for machine, (_, last) in self.heard.items() if self.machines > 1 else ():
                if machine != self.machine and time.monotonic() - last > SILENCE_SECONDS:
                    self.abort(f"Machine {machine} has stopped answering; its output has the cause.")
            time.sleep(BEAT_SECONDS)

    @property
    def machine(self) -> int:
        return self.rank * self.machines // self.size

    def _beat(self) -> None:
        for machine, (beats, _) in self.heard.items() if self.machines > 1 else ():
            if (now := self.store.add(f"heartbeat/{machine}", int(machine == self.machine))) != beats:
                self.heard[machine] = now, time.monotonic()

    def _publish_stall(self) -> None:
        """Say where the main thread is, if it has not moved since the last look."""
        top = sys._current_frames()[threading.main_thread().ident or 0]  # documented, despite its name
        frames, stall = [frame for frame, _ in traceback.walk_stack(top)], ""
        if self.instruction == (top, top.f_lasti) and not any(_is_in(frame, SLOW_BY_NATURE) for frame in frames):
            caller = next((frame for frame in frames if not _is_in(frame, LIBRARIES)), top)
            place = f"{caller.f_code.co_name} ({caller.f_code.co_filename}, line {caller.f_lineno})"
            stall = self.published or json.dumps([_is_in(top, COLLECTIVES), place, time.time()])
        self.instruction = top, top.f_lasti
        if stall != self.published:
            self.store.set(f"stall/{self.rank}", stall)
            self.published = stall

    def _check_in_step(self) -> None:
        keys = [f"stall/{rank}" for rank in range(self.size)]
        stalls = [self.store.get(key).decode() for key in keys] if self.store.check(keys) else [""]
        if stalls != self.stalls:
            self.stalls, self.stalled_since = stalls, time.monotonic()
        if not all(stalls):
            return
        waiting, places, _ = zip(*map(json.loads, stalls), strict=True)
        limit = DEADLOCK_SECONDS if all(waiting) else STUCK_SECONDS
        if any(waiting) and len(set(places)) > 1 and time.monotonic() - self.stalled_since > limit:
            where = "".join(f"\n  rank {places.index(place)} is in {place}" for place in dict.fromkeys(places))
            self.abort(f"The ranks are out of step. Every rank must make the same collective calls, in order:{where}")
