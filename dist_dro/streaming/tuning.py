"""Choosing the chunk size and the kernels, from the device and a trial of the model on a few rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dist_dro.streaming.kernels import FastKernels
from dist_dro.streaming.point_loss import PointLoss

_TRIAL_ROWS = 3
_MIB = 2**20
_CPU_CHUNK_BYTES = 16 * _MIB  # a core's share of the last-level cache
_CPU_MAX_CHUNK_BYTES = 128 * _MIB
_DEVICE_MEMORY_SHARE = 1 / 32


@dataclass(frozen=True)
class Tuning:
    chunk: int  # points in one pass through the model
    fast_kernels: bool


def trial_rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The first few, repeated if the batch is shorter."""
    few = [row % len(x) for row in range(_TRIAL_ROWS)]
    return x[few], y[few]


def tune(loss: PointLoss, x: Tensor, y: Tensor) -> Tuning:
    modules = loss.replica.modules
    if x.is_cpu:
        _keep_freed_memory()
        # Each pass reads all weights, so a large model needs more points per pass than the cache holds.
        weight_bytes = sum(parameter.nbytes for parameter in modules.parameters())
        budget = min(max(_CPU_CHUNK_BYTES, 8 * weight_bytes), _CPU_MAX_CHUNK_BYTES)
    else:
        memory = torch.cuda.get_device_properties(x.device).total_memory
        budget = int(memory * _DEVICE_MEMORY_SHARE)
    chunk = max(1, budget // _bytes_per_point(loss, x, y))
    return Tuning(chunk, fast_kernels=x.is_cpu and not _is_compiled(modules) and _fast_kernels_agree(loss, x, y))


def _keep_freed_memory() -> None:
    # glibc hands freed memory back to the system, and faults it in again for the next chunk, until it has
    # seen one large block freed (mallopt(3), M_MMAP_THRESHOLD). The block is never touched.
    torch.empty(31 * _MIB, dtype=torch.uint8)


def _bytes_per_point(loss: PointLoss, x: Tensor, y: Tensor) -> int:
    """What autograd keeps for one more point. The difference of two trials leaves the weights out."""

    def saved_bytes(rows: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss(x[:rows].clone().requires_grad_().clone(), y[:rows].clone())
        return sum(storage.nbytes() for storage in storages.values())

    point_bytes = 4 * (x[0].nbytes + y[0].nbytes) + 64  # the point, the noise that makes it, and its indices
    return max(0, saved_bytes(len(x)) - saved_bytes(len(x) - 1)) + point_bytes


def _is_compiled(modules: nn.Module) -> bool:
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules.modules())


def _fast_kernels_agree(loss: PointLoss, x: Tensor, y: Tensor) -> bool:
    """Whether the model has a use for them, and gives the same losses and gradients with them."""

    def trial(candidate: PointLoss) -> tuple[Tensor, Tensor]:
        points = x.clone().requires_grad_()
        with torch.enable_grad():
            losses = candidate(points.clone(), y)
            slopes = torch.autograd.grad(losses.sum(), points)[0] if losses.requires_grad else torch.zeros_like(x)
        return losses.detach(), slopes

    fast_kernels = FastKernels(least_rows=1)
    try:
        fast = trial(replace(loss, fast_kernels=fast_kernels))
        pairs = zip(fast, trial(loss), strict=True)
    except RuntimeError:  # such as a model that overwrites the ELU's output, which the fast gradient needs
        return False
    return fast_kernels.calls > 0 and all((a - b).abs().max() <= 1e-4 * b.abs().max() for a, b in pairs)
