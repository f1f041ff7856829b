"""From sharded tables `[rows, this rank's samples]` to numbers per row. The traffic does not depend on N."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_dro.parallel.group import Group

_LOWEST_EXPONENT = -600.0  # exp is slow where it underflows
_BANDS = 16  # of weights, each 4 times lighter than the last: they reach the tolerance / 1e9


def row_max(table: Tensor, group: Group) -> Tensor:
    return group.max(table.amax(1) if table.shape[1] else table.new_full((len(table),), -math.inf))


def log_mean_exp(scores: Tensor, temperature: float, samples: int, group: Group) -> tuple[Tensor, Tensor]:
    """`temperature * log(mean(exp(scores / temperature)))` over all ranks' samples, and this rank's softmax."""
    peak = row_max(scores, group)
    terms = (scores - peak[:, None]).div_(temperature).clamp_(min=_LOWEST_EXPONENT).exp_()
    total = group.sum(terms.sum(1))
    return peak + temperature * (total / samples).log(), terms.div_(total[:, None])


@dataclass(frozen=True)
class Selection:
    survivors: Tensor  # [rows, this rank's samples], boolean
    dropped_weight: Tensor  # [rows]
    effective_samples: Tensor  # [rows]: (sum w)^2 / sum w^2

    @staticmethod
    def of_all(weights: Tensor) -> "Selection":
        """For one sample a row."""
        ones = weights.new_ones(len(weights))
        return Selection(ones.bool()[:, None], torch.zeros_like(ones), ones)


def select(weights: Tensor, tolerance: float, group: Group) -> Selection:
    """Drop each row's lightest samples while their total weight, over all ranks, stays within `tolerance`.

    The ranks sum a histogram of the weights and drop whole bands of it. That takes no sorting, and drops
    the same samples on every mesh.
    """
    scale = tolerance or 1.0
    bands = (weights / scale).log2_().mul_(-0.5).ceil_().clamp_(0, _BANDS - 1).long()
    sums = weights.new_zeros(len(weights), _BANDS + 1).scatter_add_(1, bands, weights)
    sums[:, _BANDS] = torch.linalg.vecdot(weights, weights)
    mass, squares = group.sum(sums).split(_BANDS, dim=1)
    this_and_lighter = mass.flip(1).cumsum(1).flip(1)
    kept_bands = this_and_lighter > tolerance
    return Selection(
        survivors=bands < kept_bands.sum(1, keepdim=True),
        dropped_weight=mass.masked_fill(kept_bands, 0).sum(1),
        effective_samples=(this_and_lighter[:, 0].square() / squares[:, 0]).nan_to_num_(0),
    )
