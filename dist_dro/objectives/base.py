"""What an objective must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from dist_dro.geometry.extents import Bounds
from dist_dro.streaming.batch import Batch
from dist_dro.streaming.engine import Plan

DualState = Mapping[str, float]
"""What an objective learns besides the model. `Robust` keeps it, so that the objective itself never changes."""


class Objective(ABC):
    @property
    def samples(self) -> int:
        """Points weighed for each row."""
        return 1

    @property
    def is_sharded(self) -> bool:
        """If not, there are no samples to split, and ranks keep their own rows."""
        return False

    @property
    def bounds(self) -> Bounds | None:
        """Where the rows must lie."""
        return None

    @property
    def diagnostics(self) -> tuple[str, ...]:
        """The names in its `Weighing.diagnostics`. Those with a leading underscore are only for `learn`."""
        return ()

    def at(self, step: int, dual: DualState) -> tuple["Objective", dict[str, float]]:
        """The objective of one step, with numbers in place of schedules, and those numbers by name."""
        return self, {}

    def learn(self, dual: DualState, means: Mapping[str, float], rows: int) -> DualState:
        """The next dual state, from the means of a step's diagnostics over its rows."""
        return dual

    @abstractmethod
    def plan(self, batch: Batch) -> Plan:
        """The points around the batch's rows, and how their losses are weighed."""
