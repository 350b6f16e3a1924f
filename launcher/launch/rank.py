"""A rank: runs the jobs that its RankGroup sends, and reports how each ended."""

import errno
import gc
import os
import pkgutil
import select
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

lazy import torch

from launcher import console, private_apis
from launcher.errors import NeedsRestart, Stop, UserError, first_line
from launcher.launch.group import Job, Outcome
from launcher.launch.plan import Plan
from launcher.recipe import load_recipe
from launcher.runtime import trial_memory
from launcher.runtime.signals import die_with_parent
lazy from launcher.runtime.world import join


def run_job(job: Job, plan: Plan, store: Path | None, abort: Callable[[str], None] = sys.exit) -> None:
    """`abort` ends the job from another thread, when this one is stuck."""
    command = load_recipe(job.program).command(job.command)
    settings = command.settings.model_validate(job.settings)
    world = join(plan, settings, store, abort)
    target = pkgutil.resolve_name(command.target) if isinstance(command.target, str) else command.target
    try:
        target(settings, world)
    except torch.OutOfMemoryError as error:
        raise UserError(f"Out of GPU memory. {settings.MEMORY_ADVICE}") from error
    world.barrier()  # a rank that left early would be taken for dead, or never be missed


def _output_is_closed() -> bool:
    watched = select.poll()
    watched.register(1, select.POLLERR)
    return bool(watched.poll(0))


def describe_failure(error: Exception) -> Outcome:
    if isinstance(error, Stop):
        if not error.status:
            console.say(str(error))
        return Outcome(error.status, str(error), isinstance(error, NeedsRestart))
    if isinstance(error, BrokenPipeError) and _output_is_closed():
        return Outcome(128 + signal.SIGPIPE, "The program that was reading the output has closed it.")
    # safetensors wraps the operating system's error in its own.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return Outcome(
            2,
            f"The disk is full ({first_line(error)}). What was saved before is intact. Free some space "
            "(python -m launcher cache clear), or move --cache_dir, then run again with --resume.",
        )
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError):
        return Outcome(2, f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    if isinstance(error, ModuleNotFoundError):
        return Outcome(2, f"This needs the package {error.name}, which is missing. Run: pip install {error.name}")
    trace = "".join(traceback.format_exception(error))
    return Outcome(1, f"Rank {os.environ.get('RANK', 0)} failed: {first_line(error)}\n{trace}")


def _redirect_output(log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def main() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(2000, 10, 1000)  # full collections during the imports of torch and transformers take a second
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    plan, store = connection.recv()
    console.silent = os.environ.get("RANK", "0") != "0"

    def abort(message: str) -> None:
        connection.send(Outcome(1, message))
        os._exit(1)

    while True:
        try:
            job = connection.recv()
        except EOFError, ConnectionError:
            break
        if job.log:
            _redirect_output(job.log)
            trial_memory.in_sweep = True
        try:
            run_job(job, plan, store, abort)
            outcome = Outcome()
        except Exception as error:
            outcome = describe_failure(error)
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        with suppress(ConnectionError):  # another rank's failure has already ended the job
            connection.send(outcome)
        if job.log:
            gc.collect()  # the next trial needs this one's memory
            if not gc.get_freeze_count():
                gc.freeze()  # what is left is the libraries, which every collection would search for 0.4 s
    private_apis.run_exit_handlers()
    os._exit(0)  # unloading torch module by module takes a second, and can hang on a broken process group


if __name__ == "__main__":
    main()
