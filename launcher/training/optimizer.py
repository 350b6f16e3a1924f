"""The trained parameters, their gradients over all ranks, and AdamW."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from launcher.errors import UserError, optional_import
from launcher.runtime.world import World
from launcher.settings.base import TrainSettings
from launcher.training.sharding import is_sharded, local, reshard, shaped_like


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    reshard(model)
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class Optimizer:
    """Gradients of whole parameters are views into one buffer, so a step needs one all-reduce.

    Unlike DDP's hooks, that does not care how many passes each rank made, or whether it made any.
    """

    def __init__(self, model: nn.Module, settings: TrainSettings, world: World) -> None:
        self.settings, self.world = settings, world
        self.parameters = trained_parameters(model)
        self.sharded = [parameter for parameter in self.parameters.values() if is_sharded(parameter)]
        replicated = [parameter for parameter in self.parameters.values() if not is_sharded(parameter)]
        sizes = [parameter.numel() for parameter in replicated]
        self.flat = torch.zeros(sum(sizes), device=world.device)
        for parameter in replicated:
            parameter.data = parameter.data.float().contiguous()
        self.gradients = [(p, part.view_as(p)) for p, part in zip(replicated, self.flat.split(sizes), strict=True)]
        groups = [
            {"params": members, "weight_decay": settings.weight_decay if matrices else 0.0}
            for kind in (replicated, self.sharded)
            for matrices in (True, False)
            if (members := [parameter for parameter in kind if (parameter.ndim > 1) == matrices])
        ]
        if settings.optimizer == "adamw":
            self.adamw = torch.optim.AdamW(groups, fused=True)
        elif self.sharded:
            raise UserError("The 8-bit optimizer cannot update sharded weights. Pass --train.optimizer adamw.")
        else:
            self.adamw = optional_import("bitsandbytes", "bitsandbytes").optim.AdamW8bit(groups)

    def zero(self) -> None:
        self.flat.zero_()
        for parameter in self.sharded:
            parameter.grad = None

    @contextmanager
    def _attached(self) -> Iterator[None]:
        """Only in here are the views the parameters' `grad`, so a task's own `zero_grad()` cannot touch them."""
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        try:
            yield
        finally:
            for parameter, _ in self.gradients:
                parameter.grad = None

    def backward(self, loss: torch.Tensor) -> None:
        with self._attached():
            self.world.accelerator.backward(loss)

    def reduce(self) -> torch.Tensor:
        """Sum gradients over ranks. Returns this rank's part of their squared norm."""
        self.world.sum_(self.flat)
        parts = self.flat.split(2**30)  # CUDA's dot product takes fewer than 2**31 elements
        squares = torch.stack([part.dot(part) for part in parts]).double().sum() / self.world.size
        for gradient in self._sharded_gradients():
            gradient *= self.world.size  # FSDP averaged them
            squares += torch.linalg.vector_norm(gradient).square() / self.world.plan.replicas
        return squares

    def _sharded_gradients(self) -> list[torch.Tensor]:
        return [local(parameter.grad) for parameter in self.sharded if parameter.grad is not None]

    def step(self, factor: float, norm: float, learning_rate: float) -> None:
        """Update with the gradients times `factor`, whose norm is then `norm`."""
        if 0 < self.settings.max_grad_norm < norm:
            factor *= self.settings.max_grad_norm / norm
        for gradient in (self.flat, *self._sharded_gradients()):
            gradient *= factor
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        with self._attached():
            self.adamw.step()

    def state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Weights and moments, under names that do not depend on the number of ranks."""
        for name, parameter in self.parameters.items():
            yield f"weight/{name}", parameter.detach()
            for key, value in self.adamw.state[parameter].items():
                if isinstance(value, torch.Tensor):
                    yield f"tensor/{name}/{key}", value
                elif value is not None:
                    yield f"number/{name}/{key}", torch.tensor(value)

    def load(self, entry: str, value: torch.Tensor) -> None:
        kind, name, *key = entry.split("/")
        parameter = self.parameters[name]
        if kind == "weight":
            with torch.no_grad():
                parameter.copy_(shaped_like(parameter, value))
        else:
            state: dict[str, Any] = self.adamw.state[parameter]
            state[key[0]] = value.item() if kind == "number" else shaped_like(parameter, value).clone()
