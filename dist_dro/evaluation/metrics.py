"""The paper's three measures: on clean rows, under PGD, and at the worst of N uniform samples."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event

import torch
from torch import Tensor, nn

from dist_dro.attacks.pgd import pgd
from dist_dro.errors import DistDROError, NonFiniteLossError, StepAbandoned
from dist_dro.geometry.ball import Ball
from dist_dro.objectives.smoothed_pro import SmoothedPRO
from dist_dro.parallel.group import Group
from dist_dro.robust import robustify
from dist_dro.sampling.monte_carlo import Uniform
from dist_dro.streaming.batch import spans
from dist_dro.streaming.point_loss import LossFunction

_ROWS_AT_ONCE = 1024
_MAXIMUM = 1e-30  # a temperature at which the smoothed maximum is the maximum


@dataclass(frozen=True)
class Evaluator:
    """Means over rows. Each rank passes all of `x` and `y` and works on its share, so every row counts once.

    A row with an integer target is classified by its largest output, and also has accuracies.
    """

    model: nn.Module
    loss_fn: LossFunction
    world: Group
    stop: Event | None = None  # once set, all ranks raise `StepAbandoned`

    def clean(self, x: Tensor, y: Tensor) -> dict[str, float]:
        return self._means(x, y, self._scores)

    def attacked(self, x: Tensor, y: Tensor, ball: Ball, steps: int) -> dict[str, float]:
        """At PGD's point. A row that is wrong before the attack counts as wrong."""

        def scores(x: Tensor, y: Tensor) -> Tensor:
            points, losses = pgd(lambda x, y: self.loss_fn(self.model(x), y), x, y, ball, steps=steps)
            return torch.maximum(self._scores(x, y), self._scores(points, y)) + 0 * losses[:, None]

        return self._means(x, y, scores)

    def sampled(self, x: Tensor, y: Tensor, ball: Ball, samples: int, seed: int) -> dict[str, float]:
        """The worst of the row and `samples` uniform points around it: accuracy for classes, else the loss."""
        classifies = not y.is_floating_point()
        objective = SmoothedPRO(ball, _MAXIMUM, Uniform(samples))
        worst = robustify(self.model, _is_wrong if classifies else self.loss_fn, objective, seed=seed, stop=self.stop)

        def scores(x: Tensor, y: Tensor) -> Tensor:
            table = self._scores(x, y)
            # A row that is wrong already needs no samples.
            undecided = (table[:, 1] == 0) if classifies else table[:, 0].isfinite()
            column = table[:, int(classifies)]
            if undecided.any():
                found = worst.evaluate(x[undecided], y[undecided]).per_example
                column[undecided] = torch.maximum(column[undecided], found.double())
            return table

        name = "accuracy" if classifies else "loss"
        return {name: self._means(x, y, scores)[name]}

    def _scores(self, x: Tensor, y: Tensor) -> Tensor:
        """`[rows, 2]`: the loss, and 1 for a wrong class."""
        output = self.model(x)
        losses = self.loss_fn(output, y)
        return torch.stack([losses, 0 * losses if y.is_floating_point() else _is_wrong(output, y)], 1).double()

    @torch.no_grad()
    def _means(self, x: Tensor, y: Tensor, scores: Callable[[Tensor, Tensor], Tensor]) -> dict[str, float]:
        share = self.world.share(len(x))
        own_x, own_y = x[share], y[share]
        sums = x.new_zeros(3, dtype=torch.float64)
        for rows in spans(len(own_x), _ROWS_AT_ONCE):
            try:
                if rows.start and self.stop is not None and self.stop.is_set():
                    raise StepAbandoned
                sums[:2] += scores(own_x[rows], own_y[rows]).sum(0)
            except NonFiniteLossError:
                sums[:2] += torch.nan  # reaches every rank with the sum
            except StepAbandoned:
                sums[2] = 1
        if self.world.sum(sums)[2]:
            raise StepAbandoned("the test was abandoned, as a rank was asked to stop")
        if not sums.isfinite().all():
            raise DistDROError("the loss is NaN or infinite in evaluation: check the rows and the learning rate")
        loss, wrong = (sums[:2] / len(x)).tolist()
        return {"loss": loss} if y.is_floating_point() else {"loss": loss, "accuracy": 1 - wrong}


def _is_wrong(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(1) != target) + 0 * output.sum(1)  # the second term carries a NaN
