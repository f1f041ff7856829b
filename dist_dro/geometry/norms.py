"""The lp norm over the last dimension, and its unit ball."""

import math
from numbers import Real

import torch
from torch import Tensor

from dist_dro.errors import InputError


def require_norm_order(p: float) -> None:
    if not (isinstance(p, Real) and p >= 1):
        raise InputError(f"p must be a number from 1 to infinity, got {p!r}")


def norm(vectors: Tensor, p: float) -> Tensor:
    """The last dimension is kept."""
    if p in (1, math.inf):
        return vectors.abs().sum(-1, keepdim=True) if p == 1 else vectors.abs().amax(-1, keepdim=True)
    scale = _largest(vectors.detach())  # so that the powers neither overflow nor vanish
    return scale.mul(torch.linalg.vector_norm(vectors / scale, p, dim=-1, keepdim=True))


def dual_order(p: float) -> float:
    return math.inf if p == 1 else 1 if p == math.inf else p / (p - 1)


def project(vectors: Tensor, p: float) -> Tensor:
    """Bring vectors into the unit ball: to the nearest point for p = 1, 2 and infinity.

    For other p they shrink towards the centre. With steps along `steepest`, that leaves exactly the
    stationary points at rest, which the nearest point would not.
    """
    if p == math.inf:
        return vectors.clamp(-1, 1)
    if p == 1:
        magnitudes = vectors.abs()
        ranks = torch.arange(1, vectors.shape[-1] + 1, device=vectors.device)
        excess = (magnitudes.sort(descending=True).values.cumsum(-1) - 1) / ranks
        return (magnitudes - excess.amax(-1, keepdim=True).clamp(min=0)).clamp(min=0).copysign(vectors)
    return vectors / norm(vectors, p).clamp(min=1)


def steepest(gradients: Tensor, p: float) -> Tensor:
    """For gradients g, the u of norm 1 with the largest g . u; 0 where g is 0."""
    if p == math.inf:
        return gradients.sign()
    if p == 1:
        largest = gradients.abs().argmax(-1, keepdim=True)
        return torch.zeros_like(gradients).scatter_(-1, largest, gradients.gather(-1, largest).sign())
    direction = gradients / _largest(gradients)
    if p != 2:
        direction = direction.abs().pow(1 / (p - 1)).copysign(gradients)
    return direction / norm(direction, p).clamp(min=torch.finfo(gradients.dtype).tiny)


def _largest(vectors: Tensor) -> Tensor:
    largest = vectors.abs().amax(-1, keepdim=True)
    return largest.masked_fill(largest == 0, 1)
