"""Slots that each own their GPUs, and keep their ranks alive from one trial to the next."""

import signal
import time
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Self

from launcher.errors import UserError
from launcher.launch.group import Job, Outcome, RankGroup
from launcher.launch.plan import Plan
from launcher.sweep.state import Trial

SECONDS_TO_SAVE = 30
CORES_PER_SLOT = 4


def divide(whole: Plan, per_trial: int, named: bool) -> list[Plan]:
    """One plan per slot. On the CPU, each named id stands for one rank; with none named, the cores decide."""
    if whole.machines > 1:
        raise UserError("A sweep runs on one machine. Start a wandb agent on each, or use a one-machine config.")
    ranks = (
        whole.processes
        if whole.gpus or named
        else max(per_trial, whole.cores // CORES_PER_SLOT // per_trial * per_trial)
    )
    if ranks % per_trial:
        raise UserError(f"The pool's {ranks} GPU(s) do not divide into trials of --gpus_per_trial {per_trial}.")
    slots = ranks // per_trial
    shape = {"processes": per_trial, "cores": max(1, whole.cores // slots), "shard": whole.shard and per_trial > 1}
    return [replace(whole, gpus=whole.gpus[n * per_trial : (n + 1) * per_trial], **shape) for n in range(slots)]  # type: ignore[arg-type]


class Slot:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.group: RankGroup | None = None
        self.trial: Trial | None = None

    @property
    def name(self) -> str:
        return f"GPU {','.join(str(gpu.index) for gpu in self.plan.gpus)}" if self.plan.gpus else "CPU"


class Pool:
    def __init__(self, plans: list[Plan], environment: dict[str, str]) -> None:
        self.slots, self.environment = [Slot(plan) for plan in plans], environment

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for slot in self.busy():
                slot.group.send_signal(signal.SIGTERM)  # type: ignore[union-attr]
            deadline = time.monotonic() + SECONDS_TO_SAVE
            while self.busy() and time.monotonic() < deadline:
                self.finished(1)
        finally:
            for slot in self.slots:
                if slot.group:
                    slot.group.close(patience=0 if slot.trial else 10)

    def busy(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.trial]

    def free(self) -> Slot | None:
        return next((slot for slot in self.slots if not slot.trial), None)

    def start(self, slot: Slot, trial: Trial, job: Job) -> None:
        if not slot.group or not slot.group.ranks:
            slot.group = RankGroup(slot.plan, self.environment)
        slot.trial = trial
        slot.group.start(job)

    def finished(self, timeout: float) -> list[tuple[Trial, Outcome]]:
        wait([connection for slot in self.busy() if slot.group for connection in slot.group.busy], timeout)
        done = []
        for slot in self.slots:
            if slot.trial and slot.group and (outcome := slot.group.poll(0)) is not None:
                done.append((slot.trial, outcome))
                slot.trial = None
        return done
