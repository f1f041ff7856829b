"""The rows of a step, and the scan of points around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from threading import Event

import torch
from torch import Tensor

from dist_dro.geometry.costs import Cost
from dist_dro.noise import Noise
from dist_dro.parallel.group import Group
from dist_dro.parallel.mesh import Rows
from dist_dro.streaming.point_loss import PointLoss, one_per_row

_TABLE_CHUNKS = 256  # a table of losses holds this many chunks, at 8 bytes a point
_LARGEST_TABLE = 2**25


@dataclass(frozen=True)
class Cloud:
    """`size` points for each row, of which this rank builds its `share` on demand.

    `points(rows, samples)` takes two index tensors that broadcast, and gives `[*their shape, *row shape]`.
    """

    size: int
    share: slice
    points: Callable[[Tensor, Tensor], Tensor]
    log_importance: Tensor | None = None  # [rows, share]: log(the law's density / the proposal's); None for 0

    @staticmethod
    def of_one(points: Tensor) -> "Cloud":
        """Row i has the single point `points[i]`, on a rank that shares its rows with no other."""
        return Cloud(1, slice(0, 1), lambda rows, samples: points[rows])


@dataclass(frozen=True)
class Scan:
    """What was found at some points. The costs are there if a cost was asked for."""

    losses: Tensor
    costs: Tensor | None = None


@dataclass
class Batch:
    """A sample group's rows at one step. Its ranks hold the same rows and split each row's samples."""

    rows: Rows
    group: Group
    loss: PointLoss
    chunk: int
    seed: int
    step: int
    stop: Event | None = None
    faults: Tensor = field(init=False)  # for each row, NaN if this rank met a NaN or infinite loss there, else 0

    def __post_init__(self) -> None:
        self.faults = self.x.new_zeros(len(self), dtype=torch.float64)

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def x(self) -> Tensor:
        return self.rows.x

    @property
    def table_points(self) -> int:
        """How many losses may be held at once."""
        return min(_TABLE_CHUNKS * self.chunk, _LARGEST_TABLE)

    @property
    def is_stopping(self) -> bool:
        """If so the step will be abandoned. This rank then spares the model, but still meets every collective."""
        return self.stop is not None and self.stop.is_set()

    def chunks(self, count: int, longest: int | None = None) -> Iterator[slice]:
        """Spans of local work, which end early if the step is being abandoned."""
        return takewhile(lambda _: not self.is_stopping, spans(count, longest or self.chunk))

    def noise(self, stream: str, *, fresh: bool = True) -> Noise:
        return Noise.named(self.seed, self.step if fresh else "fixed", stream, like=self.x)

    def row_noise(self, stream: str, rows: slice) -> Noise:
        """A source for each row, keyed by its place in the global batch."""
        return self.noise(stream).at(self.indices(rows) + self.rows.start)

    def indices(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.x.device)

    def look(self, cloud: Cloud, rows: Tensor, samples: Tensor, cost: Cost | None = None) -> Scan:
        """Evaluate the given points, in one pass through the model."""
        rows_of_points = torch.broadcast_tensors(rows, samples)[0]
        shape, owners = rows_of_points.shape, rows_of_points.flatten()
        points = cloud.points(rows, samples).reshape(-1, *self.x.shape[1:])
        costs = None  # before the model, which may overwrite its input
        if cost is not None:
            costs = one_per_row("cost", cost(self.x.index_select(0, owners), points), len(owners)).view(shape)
        return Scan(self.loss(points, self.rows.y.index_select(0, owners)).view(shape), costs)

    def scan(self, cloud: Cloud, rows: slice, cost: Cost | None = None) -> Scan:
        """This rank's share of the samples, as tables `[rows, share]`, a chunk at a time and with no graph."""
        row_indices, sample_indices = self.indices(rows)[:, None], self.indices(cloud.share)
        height, width = rows.stop - rows.start, cloud.share.stop - cloud.share.start
        if 0 < height * width <= self.chunk and not self.is_stopping:
            return self.checked(self.look(cloud, row_indices, sample_indices, cost), rows)
        losses = self.x.new_zeros(height, width, dtype=torch.float64)
        costs = None if cost is None else torch.zeros_like(losses)
        # Many rows by few samples, so that the rows of a chunk share the making of their noise.
        for down in spans(height, self.chunk):
            for across in self.chunks(width, self.chunk // (down.stop - down.start)):
                found = self.look(cloud, row_indices[down], sample_indices[across], cost)
                losses[down, across] = found.losses
                if costs is not None and found.costs is not None:
                    costs[down, across] = found.costs
        return self.checked(Scan(losses, costs), rows)

    def checked(self, scan: Scan, rows: slice) -> Scan:
        return Scan(self.finite(scan.losses, rows), None if scan.costs is None else self.finite(scan.costs, rows))

    def finite(self, table: Tensor, rows: slice) -> Tensor:
        """Note the rows with a number that is not finite, and put 0 there.

        The step goes on, so that no rank waits for one that has left, and all raise together at its end.
        """
        table = table.detach().double()
        self.faults[rows].add_(table.sum(1), alpha=0)
        return table.nan_to_num(0, 0, 0)


def spans(count: int, longest: int) -> Iterator[slice]:
    """Split `range(count)` into the fewest slices no longer than `longest`, of nearly equal length."""
    pieces = -(-count // max(1, longest))
    return (slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))
