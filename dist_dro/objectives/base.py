"""What an objective must provide."""

from abc import ABC, abstractmethod
from typing import ClassVar

from dist_dro.streaming.batch import Batch
from dist_dro.streaming.engine import Plan


class Objective(ABC):
    diagnostics: ClassVar[tuple[str, ...]] = ()  # the names in its `Weighing.diagnostics`

    @property
    def samples(self) -> int:
        """Points weighed for each row. With only one there is nothing to shard, and ranks keep their own rows."""
        return 1

    @abstractmethod
    def plan(self, batch: Batch) -> Plan:
        """The points around the batch's rows, and how their losses are weighed."""
