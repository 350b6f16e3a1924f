"""Ending a job when another machine has gone. NCCL can wait for a dead peer for ever."""

import os
import sys
import threading
import time
from contextlib import suppress

import torch.distributed as dist

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 90.0


def watch_machines(host: str, port: int, machine: int, machines: int) -> None:
    threading.Thread(target=_watch, args=(host, port, machine, machines), daemon=True).start()


def _watch(host: str, port: int, machine: int, machines: int) -> None:
    store = dist.TCPStore(host, port)  # a connection of its own, which no collective can block
    heard = dict.fromkeys(range(machines), (0, time.monotonic()))
    while True:
        with suppress(dist.DistError):  # the store dies with the first machine, which is then silent too
            for other, (beats, _) in heard.items():
                if (now := store.add(f"heartbeat/{other}", int(other == machine))) != beats:
                    heard[other] = now, time.monotonic()
        for other, (_, last) in heard.items():
            if other != machine and time.monotonic() - last > SILENCE_SECONDS:
                print(f"Machine {other} has stopped answering; its output has the cause.", file=sys.stderr, flush=True)
                os._exit(1)
        time.sleep(BEAT_SECONDS)
