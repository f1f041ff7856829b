"""Empirical risk minimisation."""

from dataclasses import dataclass

from dist_dro.objectives.base import Objective
from dist_dro.streaming.batch import Batch
from dist_dro.streaming.engine import Plan


@dataclass
class ERM(Objective):
    """The plain loss, `loss(x)`."""

    def plan(self, batch: Batch) -> Plan:
        return Plan.at(batch.x)
