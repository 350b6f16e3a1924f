"""Starting, feeding and ending the ranks of one machine.

Ranks outlive a job, so a sweep pays for importing torch once per slot. They report over a pipe, which lets a failure
be shown once, with its own exit status.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any, Self

from launcher.errors import Stop, UserError
from launcher.launch.plan import Plan, cpu_multiplies

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
ENVIRONMENT_DEFAULTS = frozendict(
    {
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "TRANSFORMERS_VERBOSITY": "error",
        "USE_HUB_KERNELS": "NO",
        "WANDB_ERROR_REPORTING": "false",
        # oneDNN compiles a bf16 product for each shape. Few shapes outlast their pass, and 1,024 of them take 0.6 GiB.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "384",
        "LRU_CACHE_CAPACITY": "128",
    }
)


@dataclass(frozen=True)
class Job:
    program: str  # the recipe's module or script
    command: str
    settings: dict[str, Any]
    log: Path | None = None  # takes the output instead of the terminal


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    message: str = ""
    needs_restart: bool = False

    def check(self) -> None:
        if self.status:
            raise UserError(self.message) if self.status == 2 else Stop(self.message, self.status)


def _heap_settings(plan: Plan) -> str:
    """Keep freed activations in every thread's heap, since mapping them afresh costs a page fault per 4 KiB."""
    settings = [f"mmap_threshold={2**25}", f"trim_threshold={2**31}", f"top_pad={2**26}", "mxfast=0"]
    # Without its caches of small blocks, glibc can merge the scraps around torch's aligned ones, and the heap stays
    # smaller. But compiling bf16 products takes many small blocks, and a GPU's activations are not in the heap.
    if not plan.gpus and not cpu_multiplies("bf16"):
        settings.append("tcache_count=0")
    return ":".join(f"glibc.malloc.{setting}" for setting in settings)


def rank_environment(plan: Plan, local_rank: int, inherited: dict[str, str]) -> dict[str, str]:
    threads = {"OMP_NUM_THREADS": str(plan.threads), "RAYON_NUM_THREADS": str(plan.cores)}
    environment = {**ENVIRONMENT_DEFAULTS, **threads, "GLIBC_TUNABLES": _heap_settings(plan), **inherited}
    # UUIDs mean the same card in every ordering, and CUDA cannot reach a card that is not listed.
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in plan.gpus)
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if plan.processes * plan.machines > 1:
        environment["RANK"] = str(plan.machine_rank * plan.processes + local_rank)
        environment["WORLD_SIZE"] = str(plan.machines * plan.processes)
        environment["LOCAL_RANK"] = str(local_rank)
        environment["LOCAL_WORLD_SIZE"] = str(plan.processes)
    if plan.machines == 1:
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if plan.meeting_address:
        environment["MASTER_ADDR"], _, environment["MASTER_PORT"] = plan.meeting_address.rpartition(":")
    if local_rank:
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return environment


class RankGroup:
    def __init__(
        self, plan: Plan, environment: dict[str, str], output: tuple[IO[bytes], IO[bytes]] | None = None
    ) -> None:
        """`output` takes the ranks' standard output and error. They then get no other descriptor of this process."""
        self.plan = plan
        # The ranks of one machine meet in a file, so there is no port to fight over.
        self.scratch = tempfile.TemporaryDirectory(prefix="launcher-")
        self.ranks: dict[Connection, subprocess.Popen[bytes]] = {}
        for local_rank in range(plan.processes):
            ours, theirs = Pipe()
            descriptors: dict[str, Any]
            if output:
                descriptors = {"stdin": subprocess.DEVNULL, "stdout": output[0], "stderr": output[1]}
                descriptors["pass_fds"] = [theirs.fileno()]
            else:
                os.set_inheritable(theirs.fileno(), True)
                descriptors = {"close_fds": False}  # an output may be one that the shell opened, as in >(gzip)
            self.ranks[ours] = subprocess.Popen(
                [sys.executable, "-m", "launcher.launch.rank", str(theirs.fileno())],
                env=rank_environment(plan, local_rank, environment),
                start_new_session=True,  # signals arrive once, through us
                **descriptors,
            )
            theirs.close()
            ours.send((plan, Path(self.scratch.name) / "store"))
        self.busy: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, job: Job) -> None:
        self.busy = list(self.ranks)
        for connection in self.ranks:
            with suppress(ConnectionError):  # poll reports the dead rank
                connection.send(job)

    def poll(self, timeout: float | None) -> Outcome | None:
        """The job's outcome once it has one. After a failure the group is closed."""
        failures: list[Outcome] = []
        for connection in [*self.busy] if wait(self.busy, timeout) else []:
            if not connection.poll():
                continue
            self.busy.remove(connection)
            try:
                outcome: Outcome = connection.recv()
            except EOFError, ConnectionError:
                failures.insert(0, self._death(connection))  # the cause of whatever the others report
            else:
                failures += [outcome] if outcome.status else []
        if failures:
            failures.sort(key=lambda failure: not failure.needs_restart)  # the others only miss that rank
            # After a fault the others may be stuck in a collective; after a signal they are closing their logs.
            self.close(patience=2 if self.busy and failures[0].status < 128 else 10)
            return failures[0]
        return None if self.busy else Outcome()

    def run(self, job: Job) -> Outcome:
        self.start(job)
        while (outcome := self.poll(None)) is None:
            pass
        return outcome

    def _death(self, connection: Connection) -> Outcome:
        code = self.ranks[connection].wait()
        rank = self.plan.machine_rank * self.plan.processes + list(self.ranks).index(connection)
        if -code in STOP_SIGNALS:
            return Outcome(128 - code, f"{signal.Signals(-code).name} ended the job.")
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
        return Outcome(1, f"Rank {rank} {cause}.{hint}")

    def send_signal(self, number: int) -> None:
        for process in self.ranks.values():
            process.send_signal(number)

    def close(self, patience: float = 10) -> None:
        ranks, self.ranks = self.ranks, {}
        for connection in ranks:
            connection.close()
        deadline = time.monotonic() + patience
        for process in ranks.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.scratch.cleanup()
