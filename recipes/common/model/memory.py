"""What a model needs per device, calculated from its config before any weights load."""

from dataclasses import dataclass

from launcher import console
from launcher.errors import UserError
from launcher.launch.gpus import USE_CPU
from launcher.launch.plan import Plan
from launcher.settings.base import TrainSettings
from recipes.common.model.loading import BackboneSpec, empty_model

CPU_PARAMETER_LIMIT = 1.1e9
QUANTISED_BYTES = frozendict({"8bit": 1.0, "4bit": 0.5625})
GIB = 2**30


@dataclass(frozen=True)
class Needs:
    parameters: int
    weights: float  # bytes on each device
    training: float  # gradients and optimizer state


def needs(spec: BackboneSpec, plan: Plan, optimizer: str = "adamw") -> Needs:
    config = spec.base.cut_config(spec.layers)
    model = empty_model(spec.auto_class, config, trust_remote_code=spec.base.trust_remote_code)
    tables = {table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table}
    matrices = [weight for weight in model.parameters() if weight.ndim > 1 and weight not in tables]
    total, inner = sum(weight.numel() for weight in model.parameters()), sum(weight.numel() for weight in matrices)
    size = spec.weight_dtype.itemsize
    held = inner / (plan.processes * plan.machines if plan.shard else 1)
    weights = held * QUANTISED_BYTES.get(spec.quantization, size) + (total - inner) * size
    adapters = spec.lora.rank * sum(sum(weight.shape) for weight in matrices) if spec.tuning == "lora" else 0
    trained = held + total - inner if spec.tuning == "full" else adapters
    return Needs(total, weights + 4 * adapters, trained * (12 if optimizer == "adamw" else 6))


def check_fits(spec: BackboneSpec, plan: Plan, optimizer: str | None) -> Needs:
    """With no optimizer, the model is only used, not trained."""
    if plan.shard and spec.quantization != "none":
        raise UserError("Quantised weights cannot be sharded. Drop --model.quantization, or use a config without FSDP.")
    need = needs(spec, plan, optimizer or "adamw")
    if optimizer and not plan.gpus and not plan.cpu_asked and need.parameters > CPU_PARAMETER_LIMIT:
        raise UserError(
            f"This host has no NVIDIA GPU, and {spec.base.name} has {need.parameters / 1e9:.1f} billion parameters, "
            f"which would be very slow. {USE_CPU}"
        )
    least = need.weights + (need.training if optimizer else 0)
    for gpu in plan.gpus:
        if gpu.free < least:
            raise UserError(
                f"GPU {gpu.index} has {gpu.free / GIB:.1f} GiB free, and {spec.base.name} needs at least "
                f"{least / GIB:.1f} GiB. Choose other cards with --gpu_ids, pass --model.quantization 8bit or 4bit, "
                "shard it with accelerate_configs/fsdp.yaml, or use accelerate_configs/cpu.yaml."
            )
    return need


def _activation_bytes_per_token(spec: BackboneSpec, checkpointing: bool) -> int:
    config = spec.base.text_config
    hidden, layers = config.hidden_size, spec.layers or spec.base.layers
    wide = getattr(config, "intermediate_size", None) or 4 * hidden
    layer = (8 * hidden + 2 * wide if spec.tuning != "full" else 14 * hidden + 4 * wide) * spec.dtype.itemsize
    if spec.tuning == "frozen":
        return layer
    return 2 * layer + layers * hidden * spec.weight_dtype.itemsize if checkpointing else layers * layer


def token_budget(spec: BackboneSpec, plan: Plan, train: TrainSettings, most: int | None = None) -> int:
    """Enough tokens a pass to fill the device's matrix units, within half of the memory that is left."""
    if most:
        return min(token_budget(spec, plan, train), most)
    need = check_fits(spec, plan, train.optimizer)
    if train.micro_batch_tokens:
        return train.micro_batch_tokens
    if not plan.gpus:
        # Larger passes multiply a little faster. Where activations are kept for backward, they cost much more memory.
        least = 1536 if spec.tuning == "frozen" else 512
        return min(max(256 * plan.threads, least), 4096)
    spare = min(gpu.free for gpu in plan.gpus) - need.weights - need.training
    return int(min(max(spare / 2 / _activation_bytes_per_token(spec, train.gradient_checkpointing), 512), 16384))


def show_estimate(spec: BackboneSpec, plan: Plan, train: TrainSettings, dearest_example: int) -> None:
    need, budget = needs(spec, plan, train.optimizer), token_budget(spec, plan, train)
    tokens = max(budget, dearest_example)
    if not plan.gpus and not train.micro_batch_tokens:
        tokens = max(tokens, min(2 * dearest_example, 4 * budget))  # two lanes
    activations = tokens * _activation_bytes_per_token(spec, train.gradient_checkpointing)
    total = need.weights + need.training + activations
    console.say(
        f"Estimated memory per {'GPU' if plan.gpus else 'rank'}: {total / GIB:.2f}"
        f" GiB ({need.weights / GIB:.2f} weights, {need.training / GIB:.2f} gradients and optimizer, "
        f"{activations / GIB:.2f} activations for {tokens:,} tokens), for {need.parameters / 1e6:,.0f}M parameters."
    )
