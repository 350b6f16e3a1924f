"""From accelerate's FSDP, DeepSpeed and parallelism sections to how this launcher shards.

A key that would change the result or the memory is obeyed or refused, never ignored.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.settings.parse import read_yaml

# They tune what this launcher does in its own way, with the same result.
WITHOUT_BEARING = frozenset(
    {
        *("fsdp_version", "fsdp_auto_wrap_policy", "fsdp_transformer_layer_cls_to_wrap", "fsdp_min_num_params"),
        *("fsdp_backward_prefetch", "fsdp_backward_prefetch_policy", "fsdp_forward_prefetch", "fsdp_state_dict_type"),
        *(
            "fsdp_use_orig_params",
            "fsdp_cpu_ram_efficient_loading",
            "fsdp_sync_module_states",
            "fsdp_limit_all_gathers",
        ),
        *("zero3_init_flag", "zero3_save_16bit_model", "deepspeed_multinode_launcher", "deepspeed_moe_layer_cls_names"),
        *("steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer", "train_micro_batch_size_per_gpu"),
        *(
            "cp_comm_strategy",
            "cp_backend",
            "sp_backend",
            "sp_seq_length",
            "sp_seq_length_is_variable",
            "sp_attn_implementation",
        ),
    }
)
STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")  # also known by number
BATCH_FIX = "--train.batch_size counts a whole step's examples, over all ranks. Set that, and remove this key"
FIXES = frozendict(
    gradient_accumulation_steps=BATCH_FIX,
    train_batch_size=BATCH_FIX,
    **dict.fromkeys(
        ("tp_size", "cp_size", "sp_size"), "Only data parallelism is offered: give those ranks to dp_shard_size"
    ),
    **dict.fromkeys(("optimizer", "scheduler"), "Remove it, and use the --train flags"),
)


@dataclass(frozen=True)
class Sharding:
    shard: bool = False
    reshard: bool = True  # drop a layer's gathered weights between its forward and backward passes
    offload: bool = False
    replicas: int | None = 1  # groups of ranks that each hold all shards; None for one per machine
    shards: int | None = None  # if the config says how many ranks a group has
    train: dict[str, Any] = field(default_factory=dict)  # defaults for the --train flags
    precision: str | None = None
    note: str = ""


def _is_neutral(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_neutral, value.values()))
    return str(value).lower() in ("none", "auto", "false", "1", "")


def _refuse_the_rest(keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        if key not in WITHOUT_BEARING and not _is_neutral(value):
            raise UserError(
                f"`{key}: {value}` in the accelerate config is not supported. {FIXES.get(key, 'Remove it')}."
            )


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def from_fsdp(section: dict[str, Any]) -> Sharding:
    keys = dict(section)
    given = [keys.pop(key, None) for key in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")]
    word = str(next((value for value in given if value is not None), True)).lower()
    strategy = {"true": STRATEGIES[0], "false": STRATEGIES[1], **{str(n): s for n, s in enumerate(STRATEGIES, 1)}}.get(
        word, word
    )
    if strategy not in STRATEGIES:
        raise UserError(
            f"The FSDP strategy {word} is not known. Use true, false or one of {', '.join(STRATEGIES).upper()}."
        )
    train = {"gradient_checkpointing": True} if _is_on(keys.pop("fsdp_activation_checkpointing", False)) else {}
    offload = _is_on(keys.pop("fsdp_offload_params", False))
    _refuse_the_rest(keys)
    replicas = None if strategy.startswith("hybrid") else 1
    return Sharding(strategy != "no_shard" or offload, strategy.endswith("shard"), offload, replicas, train=train)


def _deepspeed_file(name: str) -> dict[str, Any]:
    """Its keys under the names that accelerate gives them."""
    keys = read_yaml(Path(name))
    zero = keys.pop("zero_optimization", {})  # its other keys size buckets and overlap transfers
    _refuse_the_rest(
        {key: value for key, value in zero.items() if "quantized" in key or key.startswith(("zero_hpz", "mics"))}
    )
    halves = [half for half in ("bf16", "fp16") if keys.pop(half, {}).get("enabled") is True]
    devices = {
        f"offload_{part}_device": zero.get(f"offload_{part}", {}).get("device") for part in ("optimizer", "param")
    }
    if zero.get("cpu_offload") or zero.get("cpu_offload_params"):  # DeepSpeed's older spelling
        devices["offload_optimizer_device"] = "cpu"
    if str(keys.get("optimizer", {}).get("type")).lower() == "adamw":  # which is ours
        del keys["optimizer"]["type"]
    return keys | devices | {"zero_stage": zero.get("stage", 0), "precision": next(iter(halves), None)}


def from_deepspeed(section: dict[str, Any]) -> Sharding:
    keys = dict(section)
    if name := keys.pop("deepspeed_config_file", None):
        keys |= _deepspeed_file(name)
    stage, clipping, precision = (
        str(keys.pop("zero_stage", 2)),
        keys.pop("gradient_clipping", None),
        keys.pop("precision", None),
    )
    devices = [key for key in ("offload_optimizer_device", "offload_param_device") if keys.get(key) == "cpu"]
    _refuse_the_rest({key: value for key, value in keys.items() if key not in devices})
    train = {} if str(clipping).lower() in ("none", "auto") else {"max_grad_norm": clipping}
    shard, offload = stage != "0", bool(devices) and stage != "0"
    ours = "FSDP2, which shards weights, gradients and optimizer" if shard else "plain data parallelism"
    note = f"DeepSpeed's ZeRO stage {stage} runs as {ours}{', and keeps them in main memory' * offload}."
    return Sharding(shard, offload=offload, train=train, precision=precision, note=note)


def with_parallelism(sharding: Sharding, section: dict[str, Any]) -> Sharding:
    keys = {key.removeprefix("parallelism_config_"): value for key, value in section.items()}
    replicas, shards = (int(keys.pop(key, 1)) for key in ("dp_replicate_size", "dp_shard_size"))
    _refuse_the_rest(keys)
    return replace(sharding, shard=shards > 1, replicas=replicas, shards=shards) if replicas * shards > 1 else sharding
