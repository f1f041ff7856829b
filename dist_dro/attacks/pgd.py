"""Projected gradient ascent on the loss (Madry et al., 2018)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_dro.geometry.ball import Ball
from dist_dro.geometry.frame import Frame
from dist_dro.geometry.norms import project, steepest
from dist_dro.noise import Noise
from dist_dro.streaming.slopes import with_slopes

_ALL = slice(None)


def pgd(
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    ball: Ball,
    *,
    steps: int,
    step_size: float | None = None,
    start: Noise | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's iterate of highest loss, and that loss: NaN if the loss of any iterate was not finite.

    It starts at the rows, or at uniform points drawn from `start`. The default step is 2.5 radius / steps,
    enough to cross the ball.
    """
    frame = Frame.around(x, ball.radius, ball.bounds)
    stride = 2.5 / steps if step_size is None else step_size / (float(np.max(ball.radius)) or 1)
    units = x.new_zeros(len(x), frame.size) if start is None else frame.confined(_ALL, ball.draw(start, frame.size))
    best_units, best, faults = units, x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))
    for step in range(steps + 1):
        points = frame.points(_ALL, units)
        losses, gradients = with_slopes(lambda p: loss(p, y), points) if step < steps else (loss(points, y), points)
        faults = faults + 0 * losses
        best_units = torch.where((losses >= best)[:, None], units, best_units)
        best = torch.maximum(best, losses)
        if step < steps:
            moved = units.add(steepest(frame.slopes(_ALL, gradients), ball.p), alpha=stride)
            units = project(frame.confined(_ALL, moved), ball.p)
    return frame.points(_ALL, best_units), (best + faults).detach()


def into_ball(points: Tensor, x: Tensor, ball: Ball) -> Tensor:
    frame = Frame.around(x, ball.radius, ball.bounds)
    return frame.points(_ALL, project(frame.confined(_ALL, frame.units(points)), ball.p))
