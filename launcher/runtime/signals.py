"""Signals only set a flag; the work acts on it at a safe point."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import Stop
from launcher.launch.group import STOP_SIGNALS

PR_SET_PDEATHSIG = 1


class StopRequest:
    number = 0  # the signal, once one has come


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.number = number

    watched = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in watched}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def interrupted(number: int, saved: str) -> Stop:
    return Stop(f"{signal.Signals(number).name} received. {saved}", status=128 + number)


def die_with_parent() -> None:
    """Even after kill -9."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
