"""Errors that end a command with a few lines and no traceback."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class Stop(Exception):
    """Ends the command with this message and exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class UserError(Stop):
    """A mistake that the user can mend. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


class NeedsRestart(UserError):
    """A sharded rank ran out of memory amid collectives, so all must start anew, with less memory for a pass."""


@contextmanager
def exit_on_stop() -> Iterator[None]:
    try:
        yield
    except Stop as stop:
        print(f"{'Stopped' if stop.status > 128 else 'Error'}: {stop}", file=sys.stderr)
        raise SystemExit(stop.status) from None


def optional_import(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {package}, which is missing ({error}). Run: pip install {package}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
