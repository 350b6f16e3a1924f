"""FSDP2 over a model's repeated layers, and moving tensors between sharded and whole form."""

from collections.abc import Sequence

import torch
from accelerate.utils import broadcast
from torch import nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
lazy from torch.distributed.tensor import DTensor, distribute_tensor

from launcher.runtime.world import World


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")  # naming DTensor would cost every run its import


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call this, in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shaped_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A whole tensor that every rank holds, on the parameter's device and sharded as it is."""
    if not is_sharded(parameter) or value.shape != parameter.shape:
        return value.to(parameter.device)
    assert isinstance(parameter, DTensor)
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def shard(root: nn.Module, layers: Sequence[nn.Module], world: World) -> None:
    """Shard the layers' weights. Only the first rank needs real ones; the others may hold them on the meta device.

    Everything outside the layers stays whole on each rank, so heads and losses can use it outside a forward pass.
    So do the few trained weights of an otherwise frozen layer, such as LoRA's.
    """
    mesh = init_device_mesh(world.device.type, (world.size,))
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    sharded = {parameter for parameter in in_layers if not parameter.requires_grad} or in_layers
    _receive(root, set(root.parameters()) - sharded, world)
    for buffer in root.buffers():
        buffer.data = buffer.data.to(world.device).contiguous()
        broadcast(buffer.data)
    # Gathered in fp32, trained weights would stay whole on every rank, as autocast's half-precision copies.
    half = world.dtype if any(parameter.requires_grad for parameter in sharded) else None
    policy = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False) if half else MixedPrecisionPolicy()
    for layer in layers:
        replicated = set(layer.parameters()) - sharded
        _receive(layer, set(layer.parameters()) - replicated, world)  # one whole layer at a time
        fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=replicated)
    fully_shard(root, mesh=mesh, ignored_params={p for p in root.parameters() if not is_sharded(p)})


def _receive(module: nn.Module, parameters: set[nn.Parameter], world: World) -> None:
    for parameter in module.parameters():
        if parameter in parameters:
            data = parameter.data
            value = data.to(world.device) if world.is_main else torch.empty_like(data, device=world.device)
            value = broadcast(value.contiguous())
            torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))  # keeps tied weights tied
