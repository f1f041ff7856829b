"""Smoothed pointwise robust optimisation: Algorithms 2 and 3 of Piat, Fadili, Jurie and Da Veiga."""

from dataclasses import dataclass

from torch import Tensor

from dist_dro.errors import require_positive, require_type
from dist_dro.geometry.ball import Ball
from dist_dro.objectives.base import Objective
from dist_dro.sampling.samplers import Sampler
from dist_dro.streaming.batch import Batch
from dist_dro.streaming.engine import Plan, Weighing
from dist_dro.streaming.reduce import log_mean_exp


@dataclass
class SmoothedPRO(Objective):
    """`tau * log(mean over j of exp(loss(x + u_j) / tau))`, a smooth stand-in for the worst loss in the ball.

    Args:
        ball: Where a row may move.
        temperature: tau, in units of the loss. Near 0 gives the worst sample's loss, a large one the mean.
        sampler: The source of the offsets u_j.
    """

    ball: Ball
    temperature: float
    sampler: Sampler

    def __post_init__(self) -> None:
        require_type("ball", self.ball, Ball, "dro.Ball(0.1)")
        require_positive("temperature", self.temperature)
        require_type("sampler", self.sampler, Sampler, "dro.Uniform(4096)")

    @property
    def samples(self) -> int:
        return self.sampler.n

    def plan(self, batch: Batch) -> Plan:
        def weigh(losses: Tensor, rows: slice) -> Weighing:
            return Weighing(*log_mean_exp(losses, self.temperature, self.samples, batch.group))

        return Plan(self.sampler.cloud(batch, self.ball), weigh)
