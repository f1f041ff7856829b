"""Refusing models whose loss at a point is not a function of that point alone.

The scan and the replay must see the same loss, and it may not depend on which points share a chunk.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from dist_dro.errors import InputError
from dist_dro.streaming.point_loss import PointLoss


def require_pointwise(loss: PointLoss, x: Tensor, y: Tensor) -> None:
    """Check the known layers by name, and the rest by running them on a few rows."""
    modules = loss.replica.modules
    for name, module in modules.named_modules():
        if reason := _objection(module):
            raise InputError(f"{name} ({type(module).__name__}) {reason}")
    first_row_only = [0] * len(x)
    with torch.no_grad(), _no_side_effects(modules, x.device):
        among_others, among_copies = loss(x.clone(), y)[0], loss(x[first_row_only], y[first_row_only])[0]
    if among_others.isfinite() and among_copies.isfinite() and not among_others.isclose(among_copies, 1e-4, 1e-6):
        raise InputError(
            "a row's loss changes with the other rows of the batch, so the result would depend on the chunk size: "
            "look for a statistic over the batch, or an output [rows, 1] that broadcasts against a target [rows]"
        )


def _objection(module: nn.Module) -> str | None:
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        return "is not initialised: run the model once first"
    if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
        return (
            "normalises by the batch in training mode, so a point's loss would depend on its chunk: "
            "call .eval() on it to use running statistics, or use GroupNorm or LayerNorm"
        )
    if isinstance(module, _DropoutNd) and module.training and module.p > 0:
        return "is random in training mode, so the replay would not see the loss that the scan saw: call .eval() on it"
    return None


@contextmanager
def _no_side_effects(modules: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo, and refuse, any use of the global generators and any change to a buffer."""
    devices = [] if device.type == "cpu" else [device]

    def random_state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)])

    buffers = {name: buffer.clone() for name, buffer in modules.named_buffers()}
    with torch.random.fork_rng(devices, device_type=device.type):
        state = random_state()
        yield
        drew = not torch.equal(state, random_state())
    changed = [name for name, saved in buffers.items() if _changed(modules.get_buffer(name), saved)]
    for name in changed:
        modules.get_buffer(name).copy_(buffers[name])
    if drew:
        raise InputError(
            "the model or loss draws random numbers (dropout in training mode, for instance), so the replay "
            "would not see the loss that the scan saw: call .eval() on the layers that do"
        )
    if changed:
        raise InputError(f"the forward pass updates {changed[0]}, which every chunk would do again: call .eval() there")


def _changed(buffer: Tensor, saved: Tensor) -> bool:
    # A buffer that takes a new shape is a cache being filled, not a statistic.
    return buffer.shape == saved.shape and not torch.allclose(buffer.to_dense(), saved.to_dense(), 0, 0, equal_nan=True)
