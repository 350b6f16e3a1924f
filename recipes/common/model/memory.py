"""Whether a model fits its cards, how large its passes may be, and what a run will take. Loads no weights."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from launcher import console
from launcher.errors import UserError
from launcher.launch.gpus import USE_CPU
from launcher.launch.plan import Plan
from launcher.runtime.batching import Related, balance, related_batches
from launcher.settings.base import RunSettings, TrainSettings
from launcher.training.schedule import Schedule
from recipes.common.model.fitting import Fitter
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec
from recipes.common.packing.trees import related_groups

CPU_PARAMETER_LIMIT = 1.1e9
GIB = 2**30
CONTEXT_BYTES = 0.75 * GIB  # CUDA's own, and NCCL's, which torch does not count
# The allocator reserves more than is in use: it rounds, and keeps blocks that no longer suit.
SLACK, SLACK_BYTES = 1.1, 0.15 * GIB
LEAST_TOKENS, MOST_TOKENS = 512, 16384  # a GPU's pass
STEPS_TO_INSPECT = 2000


def room(footprint: Footprint) -> float:
    """The bytes that a pass may take on the fullest card."""
    plan = footprint.plan
    free = min((gpu.free for gpu in plan.gpus[: plan.processes]), default=math.inf)
    return (free - CONTEXT_BYTES - SLACK_BYTES - footprint.weights - footprint.training) / SLACK * plan.memory_share


def reserved(footprint: Footprint, need: float) -> float:
    """The bytes that torch will hold for a pass of this need."""
    return footprint.weights + footprint.training + SLACK * need + SLACK_BYTES


def fits(footprint: Footprint, tokens: int) -> bool:
    return footprint.activations(tokens, tokens, footprint.layers) <= room(footprint)


def _alternatives(now: Footprint) -> Iterator[tuple[str, Footprint]]:
    spec, plan = now.spec, now.plan
    if spec.tuning == "full":
        yield "LoRA instead of full training", replace(now, spec=replace(spec, tuning="lora"))
        if not plan.shard:
            yield "--train.optimizer adamw_8bit", replace(now, optimizer="adamw_8bit")
    else:
        yield from (
            (f"--model.quantization {q}", replace(now, spec=replace(spec, quantization=q))) for q in ("8bit", "4bit")
        )  # type: ignore[arg-type]
    if spec.precision == "fp32":
        yield "--precision bf16", replace(now, spec=replace(spec, precision="bf16"))
    sharded = (
        replace(now, plan=replace(plan, shard=True, replicas=1, machines=2**n)) for n in range(plan.processes == 1, 8)
    )
    if enough := next((footprint for footprint in sharded if fits(footprint, 4 * LEAST_TOKENS)), None):
        yield f"accelerate_configs/fsdp.yaml on {enough.plan.machines * plan.processes} such cards", enough
    yield "fsdp_offload_params: true in an FSDP config", replace(now, plan=replace(plan, shard=True, offload=True))


def what_would_fit(footprint: Footprint, tokens: int) -> str:
    """Advice for when a text of this length does not."""
    found = [name for name, other in _alternatives(footprint) if other != footprint and fits(other, tokens)]
    lengths = (2**power for power in range(int(math.log2(tokens - 1 or 1)), 7, -1))
    found[:0] = itertools.islice((f"--data.max_length {length}" for length in lengths if fits(footprint, length)), 1)
    return f"These would fit: {'; '.join(found)}." if found else "Choose larger cards with --gpu_ids."


def check_fits(footprint: Footprint) -> None:
    spec, plan = footprint.spec, footprint.plan
    if not plan.gpus and not plan.cpu_asked and footprint.parameters > CPU_PARAMETER_LIMIT:
        raise UserError(
            f"This host has no NVIDIA GPU, and {spec.base.name} has {footprint.parameters / 1e9:.1f} billion "
            f"parameters, which would be very slow. {USE_CPU}"
        )
    if room(footprint) < 0:
        gpu, least = min(plan.gpus, key=lambda gpu: gpu.free), footprint.weights + footprint.training + CONTEXT_BYTES
        raise UserError(
            f"GPU {gpu.index} has {gpu.free / GIB:.1f} GiB free, and {spec.base.name} needs at least "
            f"{least / GIB:.1f} GiB. {what_would_fit(footprint, LEAST_TOKENS)}"
        )


def fitter(footprint: Footprint, train: TrainSettings) -> Fitter:
    return Fitter(footprint, room(footprint), train.micro_batch_tokens or math.inf, train.gradient_checkpointing)


def pass_tokens(footprint: Footprint, train: TrainSettings, most: int | None = None) -> int:
    """Enough tokens a pass to fill the device's matrix units; on a GPU, as many as fit without recomputing."""
    plan, frozen = footprint.plan, footprint.spec.tuning == "frozen"
    if train.micro_batch_tokens:
        tokens = train.micro_batch_tokens
    elif plan.gpus:
        recomputed, sizes = footprint.layers * bool(train.gradient_checkpointing), range(MOST_TOKENS, LEAST_TOKENS, -64)
        tokens = next((n for n in sizes if footprint.activations(n, n, recomputed) <= room(footprint)), LEAST_TOKENS)
    else:
        # Larger passes multiply a little faster. Where activations are kept for backward, they cost much more memory.
        tokens = min(max(256 * plan.threads, 1536 if frozen else 2048 // footprint.spec.dtype.itemsize), 4096)
    return min(tokens, most or tokens)


@dataclass(frozen=True)
class Workload:
    """The training examples."""

    tokens: np.ndarray  # of each one's tree
    keys: np.ndarray  # of all its texts, each counted whole
    texts: Callable[[np.ndarray], list[np.ndarray]]
    first_texts: Callable[[np.ndarray], list[np.ndarray]]

    def loads(self, footprint: Footprint) -> np.ndarray:
        """What each takes of a pass's budget. A CPU keeps no gathered keys."""
        per_key = footprint.per_key / (footprint.per_token + footprint.per_key) * bool(footprint.plan.gpus)
        return self.tokens + (np.maximum(self.keys - self.tokens, 0) * per_key).astype(np.int64)

    def related(self, footprint: Footprint) -> Related | None:
        """Finds the examples of a step that open alike, as behind one system prompt."""
        loads = self.loads(footprint)

        def find(indices: np.ndarray, usual: int, most: int) -> tuple[list[np.ndarray], np.ndarray]:
            groups, together = related_groups(self.first_texts(indices), loads[indices], usual, most)
            return [indices[group] for group in groups], together

        return find if footprint.spec.packed else None


def _largest_passes(footprint: Footprint, settings: RunSettings, workload: Workload, budget: int) -> list[np.ndarray]:
    loads, related = workload.loads(footprint), workload.related(footprint)
    schedule, ranks = (
        Schedule(len(loads), settings.seed, settings.train),
        footprint.plan.processes * footprint.plan.machines,
    )
    steps = [schedule.batch(step) for step in range(min(schedule.steps, STEPS_TO_INSPECT))]
    if footprint.spec.tuning == "frozen":
        steps, related = [np.arange(len(loads))], None
    elif schedule.steps > STEPS_TO_INSPECT:
        steps.append(loads.argmax(keepdims=True))
    passes = [
        batch
        for step in steps
        for share in balance(step, loads, ranks)
        for batch in related_batches(share, loads, budget, related)
    ]
    return sorted(passes, key=lambda batch: loads[batch].sum())[-32:]


def estimate(
    spec: BackboneSpec, plan: Plan, settings: RunSettings, workload: Workload, most: int | None = None
) -> float:
    """Show and return the GiB that torch will reserve on a device, for the largest pass that the run will make."""
    footprint, train = Footprint(spec, plan, settings.train.optimizer), settings.train
    check_fits(footprint)
    passes = _largest_passes(footprint, settings, workload, pass_tokens(footprint, train, most))
    fitting = replace(fitter(footprint, train), room=min(room(footprint), 2.0**62))
    parts = [part for batch in passes for part in fitting.fit(workload.texts(batch))]
    need, recomputed = max(part.need for part in parts), max(part.recomputed for part in parts)
    total = reserved(footprint, need) / GIB
    activations = total * GIB - footprint.weights - footprint.training
    console.say(
        f"Estimated memory per {'GPU' if plan.gpus else 'rank'}: {total:.2f} GiB ({footprint.weights / GIB:.2f} "
        f"weights, {footprint.training / GIB:.2f} gradients and optimizer, {activations / GIB:.2f} activations), "
        f"for {footprint.parameters / 1e6:,.0f}M parameters. "
        f"Up to {recomputed} of {footprint.layers} layers are recomputed."
    )
    if need > fitting.room:
        longest = max(len(text) for batch in passes for text in workload.texts(batch))
        console.say(f"The longest texts may not fit. {what_would_fit(footprint, longest)}")
    return total
