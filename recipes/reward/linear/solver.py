"""L-BFGS for several convex problems at once. It takes no step that raises a loss, so it cannot diverge."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

MEMORY, MOST_PASSES, MOST_HALVINGS = 12, 500, 6
NOISE = 1e-7  # of a loss that is computed in fp32, relative to it


def _dot(first_MAH: Tensor, second_MAH: Tensor) -> Tensor:
    return (first_MAH * second_MAH).sum((1, 2), keepdim=True)


def minimize(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    precondition: Callable[[Tensor], Tensor],
    start_MAH: Tensor,
    tolerance: float,
) -> Tensor:
    """`evaluate` gives losses [M, 1, 1] and gradients. `precondition` divides by a bound on the curvature.

    It stops when no step is expected to gain more than `tolerance`.
    """
    point = start_MAH
    loss, gradient = evaluate(point)
    scaled = precondition(gradient)
    history: deque[tuple[Tensor, Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    length, gain = torch.ones_like(loss), torch.ones_like(loss)
    for _ in range(MOST_PASSES):
        direction = _direction(gradient, scaled, gain, history)
        expected = _dot(gradient, direction)
        active = (expected > tolerance) & (length >= 0.5**MOST_HALVINGS)
        if not active.any():
            break
        trial = point - direction * length * active
        trial_loss, trial_gradient = evaluate(trial)
        taken = active & (trial_loss <= loss * (1 + NOISE) - 1e-4 * length * expected)
        step, change = (trial - point) * taken, torch.where(taken, trial_gradient - gradient, 0)
        scaled_change, curvature = precondition(change), _dot(step, change)
        if (known := curvature > 0).any():
            history.append((step, change, scaled_change, torch.where(known, 1 / curvature, 0)))
            gain = torch.where(known, curvature / _dot(change, scaled_change), gain).clamp(1, 1e3)
        point, gradient, scaled = point + step, gradient + change, scaled + scaled_change
        loss, length = torch.where(taken, trial_loss, loss), torch.where(taken, 1, length / 2)
    return point


def _direction(
    gradient: Tensor, scaled: Tensor, gain: Tensor, history: deque[tuple[Tensor, Tensor, Tensor, Tensor]]
) -> Tensor:
    """The two-loop recursion. The preconditioner is linear, so its results are combined rather than computed again."""
    shares = []
    for step, change, scaled_change, inverse in reversed(history):
        shares.append(inverse * _dot(step, gradient))
        gradient, scaled = gradient - shares[-1] * change, scaled - shares[-1] * scaled_change
    direction = gain * scaled
    for (step, change, _, inverse), share in zip(history, reversed(shares), strict=True):
        direction = direction + (share - inverse * _dot(change, direction)) * step
    return direction
