"""The lp ball."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from dist_dro.errors import InputError, require_positive
from dist_dro.noise import Noise


@dataclass(frozen=True)
class Ball:
    """The offsets u with `||u||_p <= radius`. The norm runs over all values of a row, whatever its shape.

    Args:
        radius: In the units of the model's input.
        p: Any number from 1 to infinity.
    """

    radius: float
    p: float = math.inf

    def __post_init__(self) -> None:
        require_positive("radius", self.radius, or_zero=True)
        require_norm_order(self.p)

    def __str__(self) -> str:
        return f"l{self.p:g} ball of radius {self.radius:g}"

    def sample(self, noise: Noise, size: int) -> Tensor:
        """One uniform point in `size` dimensions for each source: `[*noise.keys.shape, size]`."""
        if self.p == math.inf:
            return noise.signed(size).mul_(self.radius)
        # A density that depends on the norm alone gives the direction; the volume within r grows as r^size.
        direction = self._generalised_normal(noise.at(0), size)
        length = noise.at(1).uniform(1).pow_(1 / size).mul_(self.radius)
        return direction.mul_(length / norm(direction, self.p))

    def _generalised_normal(self, noise: Noise, size: int) -> Tensor:
        """Density proportional to exp(-|t|^p), up to a scale."""
        if self.p == 1:
            return noise.laplace(size)
        if self.p == 2:
            return noise.normal(size)
        return noise.at(0).signed(size) * noise.at(1).gamma(size, 1 + 1 / self.p).pow_(1 / self.p)

    def project(self, offsets: Tensor) -> Tensor:
        """Bring `[rows, size]` offsets into the ball: to the nearest point for p = 1, 2 and infinity.

        For other p they shrink towards the centre. With steps along `steepest`, that leaves exactly the
        stationary points at rest, which the nearest point would not.
        """
        if self.p == math.inf:
            return offsets.clamp(-self.radius, self.radius)
        if self.p == 1:
            magnitudes = offsets.abs()
            ranks = torch.arange(1, offsets.shape[-1] + 1, device=offsets.device)
            excess = (magnitudes.sort(descending=True).values.cumsum(-1) - self.radius) / ranks
            return (magnitudes - excess.amax(-1, keepdim=True).clamp(min=0)).clamp(min=0).copysign(offsets)
        length = norm(offsets, self.p)
        return torch.where(length > self.radius, offsets * (self.radius / length), offsets)

    def steepest(self, gradients: Tensor) -> Tensor:
        """For `[rows, size]` gradients g, the u of norm 1 with the largest g . u; 0 where g is 0."""
        if self.p == math.inf:
            return gradients.sign()
        if self.p == 1:
            largest = gradients.abs().argmax(-1, keepdim=True)
            return torch.zeros_like(gradients).scatter_(-1, largest, gradients.gather(-1, largest).sign())
        direction = (gradients.abs() / _largest(gradients)).pow(1 / (self.p - 1)).copysign(gradients)
        return direction / norm(direction, self.p).clamp(min=torch.finfo(gradients.dtype).tiny)


def require_norm_order(p: float) -> None:
    if not (isinstance(p, Real) and p >= 1):
        raise InputError(f"p must be a number from 1 to infinity, got {p!r}")


def norm(vectors: Tensor, p: float) -> Tensor:
    """The lp norm over the last dimension, which is kept."""
    scale = _largest(vectors)  # so that the powers neither overflow nor vanish
    return scale.mul(torch.linalg.vector_norm(vectors / scale, p, dim=-1, keepdim=True))


def _largest(vectors: Tensor) -> Tensor:
    largest = vectors.abs().amax(-1, keepdim=True)
    return largest.masked_fill(largest == 0, 1)
