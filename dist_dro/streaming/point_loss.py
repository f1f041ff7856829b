"""The one place where the user's model and loss are called."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_dro.errors import InputError
from dist_dro.parallel.replica import Replica
from dist_dro.streaming.elu import FastElu

LossFunction = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class PointLoss:
    """`loss_fn(model(points), targets)`: one number for each point."""

    replica: Replica
    loss_fn: LossFunction
    fast_elu: FastElu | None = None

    def __call__(self, points: Tensor, targets: Tensor) -> Tensor:
        # Inside a caller's autocast, weights cast for the scan would be reused with no path back to the parameters.
        torch.clear_autocast_cache()
        with self.replica.autocast(), self.fast_elu or nullcontext():
            output = self.replica.model(points)
        if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            output = output.float()  # a 16-bit loss is coarser than the usual temperatures
        losses = self.loss_fn(output, targets)
        count = len(points)
        if not isinstance(losses, Tensor) or losses.shape not in ((count,), (count, 1)):
            got = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise InputError(
                f"loss_fn must return one loss per row, but gave {got} for {count} rows: "
                "use reduction='none' in place of a mean, and sum over all dimensions but the first"
            )
        return losses.reshape(count)
