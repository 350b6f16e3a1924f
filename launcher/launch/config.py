"""The part of an accelerate YAML that decides where a run goes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from launcher.errors import UserError
from launcher.launch import backends
from launcher.settings.base import Words
from launcher.settings.parse import read_yaml

SHIPPED = Path(__file__).parents[2] / "accelerate_configs"
# Keys that `accelerate config` writes and that have no bearing here. Any other unknown key is a typo.
IGNORED = {
    *("compute_environment", "debug", "downcast_bf16", "dynamo_config", "dynamo_backend", "enable_cpu_affinity"),
    *("main_training_function", "rdzv_backend", "same_network", "ipex_config", "mpirun_config", "fp16"),
    *("command_file", "commands"),
}


class AccelerateConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    distributed_type: Literal["NO", "MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED"] = "NO"
    num_processes: int | None = Field(default=None, ge=1)
    gpu_ids: Words = ()
    use_cpu: bool = False
    mixed_precision: Literal["no", "fp16", "bf16"] | None = None
    num_machines: int = Field(default=1, ge=1)
    machine_rank: int = Field(default=0, ge=0)
    main_process_ip: str | None = None
    main_process_port: int | None = None
    fsdp_config: dict[str, Any] = {}
    deepspeed_config: dict[str, Any] = {}
    parallelism_config: dict[str, Any] = {}

    @property
    def sharding(self) -> backends.Sharding:
        sharding = backends.Sharding()
        if self.distributed_type == "FSDP":
            sharding = backends.from_fsdp(self.fsdp_config)
        elif self.distributed_type == "DEEPSPEED":
            sharding = backends.from_deepspeed(self.deepspeed_config)
        return backends.with_parallelism(sharding, self.parallelism_config)

    @field_validator("distributed_type", "mixed_precision", mode="before")
    @classmethod
    def _spelling(cls, value: Any, info: Any) -> Any:
        text = "no" if value is False else str(value)  # YAML reads an unquoted `no` as false
        return text.upper() if info.field_name == "distributed_type" else text.lower()


def find_config(name: str) -> Path:
    """The file itself, or the shipped one of that name, so the documented command works from any folder."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = SHIPPED / f"{path.stem}.yaml"
    if str(path.parent) in (".", SHIPPED.name) and shipped.is_file():
        return shipped
    names = ", ".join(sorted(config.name for config in SHIPPED.glob("*.yaml")))
    raise UserError(f"There is no accelerate config {name}. Check the path, or use a shipped one: {names}.")


def load_config(name: str | None, overrides: dict[str, Any]) -> AccelerateConfig:
    values = read_yaml(find_config(name)) if name else {}
    for key, value in overrides.items():
        values[key] = (values.get(key) or {}) | value if isinstance(value, dict) else value
    values = {
        key: value
        for key, value in values.items()
        if key not in IGNORED and not str(key).startswith("tpu_") and value not in (None, {})
    }
    try:
        config = AccelerateConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        fix = "Check its spelling, or remove it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise UserError(f"{name or 'The launch'}: `{key}: {values[key]}` is not supported. {fix}.") from error
    return config
