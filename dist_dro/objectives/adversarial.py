"""Adversarial training: Algorithm 1 of Piat, Fadili, Jurie and Da Veiga, with PGD as the inner solver."""

from dataclasses import KW_ONLY, dataclass

import torch

from dist_dro.attacks.pgd import pgd
from dist_dro.errors import require_count, require_positive, require_type
from dist_dro.geometry.ball import Ball
from dist_dro.objectives.base import Objective
from dist_dro.streaming.batch import Batch, spans
from dist_dro.streaming.engine import Plan


@dataclass
class Adversarial(Objective):
    """`max over u in the ball of loss(x + u)`, as far as PGD finds it.

    Args:
        ball: Where a row may move.
        steps: PGD's steps. The iterate of highest loss is kept.
        step_size: Their length in the ball's norm. By default 2.5 radius / steps.
        random_start: Start from a uniform point of the ball, not from the row itself.
    """

    ball: Ball
    steps: int = 40
    _: KW_ONLY
    step_size: float | None = None
    random_start: bool = False

    def __post_init__(self) -> None:
        require_type("ball", self.ball, Ball, "dro.Ball(0.1)")
        require_count("steps", self.steps)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)

    def plan(self, batch: Batch) -> Plan:
        worst_points = torch.empty_like(batch.x)
        for rows in spans(len(batch), batch.chunk):
            x, y = batch.x[rows], batch.rows.y[rows].clone()
            start = None
            if self.random_start:
                noise = batch.noise("start").at(batch.indices(rows) + batch.rows.start)
                start = self.ball.sample(noise, x[0].numel()).to(x.dtype)
            worst_points[rows], losses = pgd(
                batch.loss, x, y, self.ball, steps=self.steps, step_size=self.step_size, start=start
            )
            batch.checked(losses[:, None], rows)
        return Plan.at(worst_points)
