"""Projected gradient ascent on the loss (Madry et al., 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_dro.errors import InputError
from dist_dro.geometry.ball import Ball


def pgd(
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    ball: Ball,
    *,
    steps: int,
    step_size: float | None = None,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's iterate of highest loss, and that loss: NaN if the loss of any iterate was not finite.

    `start` holds `[rows, values in a row]` offsets, 0 by default. The default step is 2.5 radius / steps,
    enough to cross the ball.
    """
    step_size = 2.5 * ball.radius / steps if step_size is None else step_size
    offsets = x.new_zeros(len(x), x[0].numel()) if start is None else start
    best_offsets, best, faults = offsets, x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            moving = offsets.detach().requires_grad_()
            losses = loss(x + moving.view(x.shape), y)
            total = losses.sum()
        losses = losses.detach()
        faults = faults + 0 * losses
        best_offsets = torch.where((losses >= best)[:, None], offsets, best_offsets)
        best = torch.maximum(best, losses)
        if step < steps:
            slopes = torch.autograd.grad(total, moving, allow_unused=True)[0] if total.requires_grad else None
            if slopes is None:
                raise InputError("PGD needs a loss that is differentiable in the model's input")
            offsets = ball.project(offsets.add(ball.steepest(slopes), alpha=step_size))
    return x + best_offsets.view(x.shape), best + faults
