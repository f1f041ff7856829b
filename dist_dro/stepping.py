"""The step sizes and the output under which the two papers prove convergence."""

import math
import random
from collections.abc import Iterable

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dist_dro.errors import InputError, require_count, require_positive


class RobbinsMonro(LRScheduler):
    """Step sizes `lr / (1 + k / every) ^ power`, whose sum is infinite while that of their squares is finite.

    Args:
        optimizer: Gives the first step size, lr.
        power: Over 1/2, and at most 1.
        every: The scheduler's steps that count as one unit.
    """

    def __init__(self, optimizer: Optimizer, power: float = 1.0, every: int = 1) -> None:
        require_count("every", every)
        if not 0.5 < power <= 1:
            raise InputError(f"the Robbins-Monro conditions need a power over 1/2 and at most 1, got {power!r}")
        self.power, self.every = power, every
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [first / (1 + self.last_epoch / self.every) ** self.power for first in self.base_lrs]


class TheoremSGD(SGD):
    """SGD with the Nested-SGD theorem's step, `min(1 / (3 K), sqrt(2 Delta / (K R T)))`.

    Here `K = G^2 M / (lambda eps) + L`.

    Args:
        params: What is optimised.
        lipschitz: G, the loss's Lipschitz constant in the parameters.
        smoothness: L, that of its gradient.
        conjugate_smoothness: M, that of the derivative of f*: 1/2 for chi-square.
        penalty: lambda.
        epsilon: eps.
        gap: Delta, how far the first value of the objective lies above its least.
        variance: R, the bound on the variance of the outer gradient.
        steps: T.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lipschitz: float,
        smoothness: float,
        conjugate_smoothness: float,
        penalty: float,
        epsilon: float,
        gap: float,
        variance: float,
        steps: int,
    ) -> None:
        constants = {"lipschitz": lipschitz, "conjugate_smoothness": conjugate_smoothness, "gap": gap}
        for name, value in (constants | {"penalty": penalty, "epsilon": epsilon, "variance": variance}).items():
            require_positive(name, value)
        require_positive("smoothness", smoothness, or_zero=True)
        require_count("steps", steps)
        k = lipschitz**2 * conjugate_smoothness / (penalty * epsilon) + smoothness
        super().__init__(params, lr=min(1 / (3 * k), math.sqrt(2 * gap / (k * variance * steps))))


def random_iterate(steps: int, seed: int = 0) -> int:
    """Nested-SGD outputs the iterate of a step drawn uniformly from 0 to `steps - 1`: train that many, and stop."""
    require_count("steps", steps)
    return random.Random(f"iterate/{seed}").randrange(steps)
