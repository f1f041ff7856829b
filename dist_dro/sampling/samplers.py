"""Samplers: N points around each row."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from dist_dro.errors import InputError, require_count
from dist_dro.geometry.ball import Ball
from dist_dro.noise import Noise
from dist_dro.streaming.batch import Batch, Cloud

MAX_SAMPLES = 10**8  # one row's losses and weights then take a few GB
_KEPT_VALUES = 2**22  # shared offsets up to this many values are made once a step, more as they are needed


class Sampler(ABC):
    """`n` equally weighted points for each row."""

    n: int

    @abstractmethod
    def cloud(self, batch: Batch, ball: Ball) -> Cloud: ...


@dataclass
class Uniform(Sampler):
    """Independent uniform draws from the ball.

    Args:
        n: N, the number of samples for each row.
        per_row: Give each row its own draws. By default the rows of a batch share them, as in the paper.
        fresh: Draw again at each step (the paper's Algorithm 3), or once for the whole run (Algorithm 2).
    """

    n: int
    _: KW_ONLY
    per_row: bool = False
    fresh: bool = True

    def __post_init__(self) -> None:
        require_count("the number of samples n", self.n, most=MAX_SAMPLES)

    def cloud(self, batch: Batch, ball: Ball) -> Cloud:
        return random_cloud(batch, self.n, batch.noise("samples", fresh=self.fresh), ball.sample, per_row=self.per_row)


class Given(Sampler):
    """Your own offsets, `[N, *row shape]`, the same on every rank. They are used as they are, in the ball or not."""

    def __init__(self, offsets: Tensor) -> None:
        offsets = torch.as_tensor(offsets).detach()
        if offsets.ndim == 0 or len(offsets) == 0:
            raise InputError(f"offsets must have shape [N >= 1, *row shape], got {list(offsets.shape)}")
        if not offsets.isfinite().all():
            raise InputError("offsets must be finite")
        self.offsets = offsets
        self.n = len(offsets)

    def __repr__(self) -> str:
        checksum = zlib.crc32(self.offsets.cpu().contiguous().view(torch.uint8).numpy().data)
        return f"Given(shape={list(self.offsets.shape)}, checksum={checksum})"

    def cloud(self, batch: Batch, ball: Ball) -> Cloud:
        x = batch.x
        if self.offsets.shape[1:] != x.shape[1:]:
            raise InputError(f"each offset has shape {list(self.offsets.shape[1:])}, but a row {list(x.shape[1:])}")
        offsets = self.offsets.to(x)
        return Cloud(self.n, lambda rows, samples: x[rows] + offsets[samples])


def random_cloud(batch: Batch, n: int, noise: Noise, draw: Callable[[Noise, int], Tensor], *, per_row: bool) -> Cloud:
    """Rows plus offsets `draw(noise, values in a row)`, keyed by the sample and the row's place in the global batch."""
    x = batch.x
    size = math.prod(x.shape[1:])

    def offsets(source: Noise, samples: Tensor) -> Tensor:
        source = source.at(samples)
        return draw(source, size).to(x.dtype).reshape(*source.keys.shape, *x.shape[1:])

    if per_row:
        return Cloud(n, lambda rows, samples: x[rows] + offsets(noise.at(rows + batch.rows.start), samples))
    if n * size > _KEPT_VALUES * batch.group.size:
        return Cloud(n, lambda rows, samples: x[rows] + offsets(noise, samples))
    share = batch.group.share(n)
    kept = offsets(noise, batch.indices(share))
    return Cloud(n, lambda rows, samples: x[rows] + kept[samples - share.start])
