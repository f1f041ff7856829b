"""From what the attacks did to each row, to the figures of a test."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_dro.geometry.ball import Ball

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class Assessment:
    """Equal on every rank. With integer targets the figures are accuracies, as fractions; otherwise mean losses."""

    ball: Ball
    metrics: dict[str, float]
    """The headline is `all_attacks_accuracy`, or `all_attacks_loss`."""
    attacks: dict[str, float]
    """The figure under each attack alone."""
    per_example: Tensor
    """For each row, whether it survived all attacks; or its worst loss."""
    confusion: Tensor | None = None
    """`[true class, predicted class]` counts of the clean rows."""
    survivors: Tensor | None = None
    """For each class, its rows that survived all attacks."""


def assessment_of(ball: Ball, found: list[tuple[Ball, Columns]]) -> Assessment:
    columns = dict(next(own for other, own in found if other is ball))
    harms = [own[name] for other, own in found if _contains(ball, other) for name in own if _is_attack(name)]
    columns["all_attacks"] = torch.stack(harms).amax(0)
    labels, predicted, classes = (columns.pop(name, None) for name in ("class", "predicted", "classes"))
    metrics, attacks = {}, {}
    for name, column in columns.items():
        is_accuracy = labels is not None and not name.endswith("_loss")
        mean = float((1 - column if is_accuracy else column).double().mean())
        if name.startswith("attack "):
            attacks[name.removeprefix("attack ")] = mean
        else:
            metrics[f"{name.removesuffix('_loss')}_{'accuracy' if is_accuracy else 'loss'}"] = mean
    if labels is None or predicted is None or classes is None:
        return Assessment(ball, metrics, attacks, columns["all_attacks"])
    count, survives = int(classes[0]), columns["all_attacks"] == 0
    confusion = (labels * count + predicted).bincount(minlength=count**2).view(count, count)
    survivors = labels[survives].bincount(minlength=count)
    for name, right in (("worst_class", confusion.diag()), ("worst_class_all_attacks", survivors)):
        metrics[f"{name}_accuracy"] = float((right.double() / confusion.sum(1)).nan_to_num(1).min())
    return Assessment(ball, metrics, attacks, survives, confusion, survivors)


def _is_attack(name: str) -> bool:
    return name in ("adversarial", "robust") or name.startswith("attack ")


def _contains(ball: Ball, other: Ball) -> bool:
    return other.p <= ball.p and other.bounds == ball.bounds and bool(np.all(np.less_equal(other.radius, ball.radius)))
