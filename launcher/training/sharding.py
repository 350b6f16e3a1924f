"""FSDP2 over a model's repeated layers, and moving tensors between sharded and whole form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import broadcast
from torch import nn
lazy from torch.distributed import fsdp
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.tensor import DTensor, distribute_tensor

from launcher.runtime.world import World


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")  # naming DTensor would cost every run its import


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call this, in the same order."""
    value: Any = tensor.detach()
    return value.to(value.device_mesh.device_type).full_tensor() if is_sharded(value) else value


def shaped_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A tensor that every rank holds, whole or sharded, on the parameter's device and sharded as it is."""
    if is_sharded(parameter) and value.shape == parameter.shape and not is_sharded(value):
        assert isinstance(parameter, DTensor)
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.to(parameter.device)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward one, the outermost weights are still gathered copies."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def shard(
    root: nn.Module,
    layers: Sequence[nn.Module],
    world: World,
    *,
    on_every_rank: bool = False,
    frozen_dtype: torch.dtype | None = None,
    prepare: Callable[[nn.Module], None] = lambda _: None,
    whole_model: bool = False,
) -> None:
    """Shard the layers' weights, one layer at a time, after `prepare` has seen it.

    Only the first rank needs real weights, and the others may hold them on the meta device. If they are the same
    `on_every_rank`, each reads only its own shard. Unless `whole_model`, what is outside the layers stays whole on each
    rank, and so do the few trained weights of an otherwise frozen layer, such as LoRA's.
    """
    plan, trains_layers = world.plan, all(weight.requires_grad for layer in layers for weight in layer.parameters())
    shards = world.size // plan.replicas
    shape, names = ((plan.replicas, shards), ("replicate", "shard")) if plan.replicas > 1 else ((shards,), ("shard",))
    options: dict[str, Any] = {"mesh": init_device_mesh(world.device.type, shape, mesh_dim_names=names)}
    if trains_layers:  # gathered in fp32, they would stay whole on every rank, as autocast's half-precision copies
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(world.dtype, torch.float32, cast_forward_inputs=False)
    if plan.offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=world.device.type == "cuda")

    def place(weight: nn.Parameter, sharded: bool) -> None:
        frozen = weight.is_floating_point() and not weight.requires_grad
        dtype = torch.float32 if weight.requires_grad else frozen_dtype if frozen else None
        value = torch.empty(weight.shape, dtype=dtype or weight.dtype, device=world.device)
        own = slice(None)
        if on_every_rank and sharded:
            rows = -(-len(weight) // shards)
            own = slice(world.rank % shards * rows, (world.rank % shards + 1) * rows)
        if on_every_rank or world.is_main:
            value[own].copy_(weight.data[own])
        value = value if on_every_rank else broadcast(value)
        torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))  # keeps tied weights tied

    placed: set[nn.Parameter] = set()
    for module in (*layers, root):
        if module is not root:
            prepare(module)
        weights = [weight for weight in module.parameters() if not is_sharded(weight) and weight not in placed]
        quantised = {weight for weight in weights if not weight.is_floating_point()}  # a group has one dtype
        frozen = {weight for weight in weights if not weight.requires_grad}
        sharded = set(weights * whole_model) if module is root else quantised or frozen or set(weights)
        for weight in weights:
            place(weight, weight in sharded)
        placed |= set(weights) - sharded
        for buffer in root.buffers() if module is root else ():
            buffer.data = (
                buffer.data.to(world.device) if on_every_rank else broadcast(buffer.data.to(world.device).contiguous())
            )
        # The root's weights stay gathered from its forward pass to the backward one, so a loss can use them.
        fsdp.fully_shard(
            module, reshard_after_forward=plan.reshard and module is not root, ignored_params=set(placed), **options
        )
