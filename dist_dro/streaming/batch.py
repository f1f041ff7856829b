"""The rows of a step, and the scan of points around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_dro.noise import Noise
from dist_dro.parallel.group import Group
from dist_dro.parallel.mesh import Rows
from dist_dro.streaming.point_loss import PointLoss


@dataclass(frozen=True)
class Cloud:
    """`size` points for each row, built on demand and the same on every rank.

    `points(rows, samples)` takes two index tensors that broadcast, and gives `[*their shape, *row shape]`.
    """

    size: int
    points: Callable[[Tensor, Tensor], Tensor]

    @staticmethod
    def of_one(points: Tensor) -> "Cloud":
        """Row i has the single point `points[i]`."""
        return Cloud(1, lambda rows, samples: points[rows])


@dataclass
class Batch:
    """A sample group's rows at one step. Its ranks hold the same rows and split each row's samples."""

    rows: Rows
    group: Group
    loss: PointLoss
    chunk: int
    seed: int
    step: int
    faults: Tensor = field(init=False)  # for each row, whether this rank met a NaN or infinite loss

    def __post_init__(self) -> None:
        self.faults = torch.zeros(len(self), dtype=torch.bool, device=self.x.device)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def x(self) -> Tensor:
        return self.rows.x

    def noise(self, stream: str, *, fresh: bool = True) -> Noise:
        return Noise.named(self.seed, self.step if fresh else "fixed", stream, like=self.x)

    def indices(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.x.device)

    def losses(self, cloud: Cloud, rows: Tensor, samples: Tensor) -> Tensor:
        """The losses at the given points, in one pass through the model."""
        rows_of_points = torch.broadcast_tensors(rows, samples)[0]
        points = cloud.points(rows, samples).reshape(-1, *self.x.shape[1:])
        return self.loss(points, self.rows.y.index_select(0, rows_of_points.flatten())).view(rows_of_points.shape)

    @torch.no_grad()
    def scan(self, cloud: Cloud, rows: slice) -> Tensor:
        """The losses at this rank's share of the samples, `[rows, share]`, a chunk at a time."""
        row_indices, sample_indices = self.indices(rows), self.indices(self.group.share(cloud.size))
        table = self.x.new_empty(len(row_indices), len(sample_indices), dtype=torch.float64)
        # Many rows by few samples, so that the rows of a chunk share the making of their noise.
        for down in spans(len(row_indices), self.chunk):
            for across in spans(len(sample_indices), self.chunk // (down.stop - down.start)):
                table[down, across] = self.losses(cloud, row_indices[down, None], sample_indices[None, across])
        return self.checked(table, rows)

    def checked(self, losses: Tensor, rows: slice) -> Tensor:
        """Note the rows with a loss that is not finite, and put 0 there.

        The step goes on, so that no rank waits for one that has left, and all raise together at its end.
        """
        losses = losses.detach().double()
        self.faults[rows] |= ~losses.sum(1).isfinite()
        return losses.nan_to_num(0, 0, 0)


def spans(count: int, longest: int) -> Iterator[slice]:
    """Split `range(count)` into the fewest slices no longer than `longest`, of nearly equal length."""
    pieces = -(-count // max(1, longest))
    return (slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))
