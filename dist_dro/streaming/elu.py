"""A faster float32 ELU for the CPU, where torch's takes longer than the matrix products around it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _elu(x: Tensor) -> Tensor:
    negative_branch = x.clamp(max=0).mul_(math.log2(math.e)).exp2_().sub_(1)
    return torch.maximum(negative_branch, x, out=negative_branch)


class _Elu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        output = _elu(x)
        ctx.save_for_backward(output)  # the slope follows from the output with no second exponential
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *ctx.saved_tensors)


class FastElu(TorchFunctionMode):
    """While active, ELU uses exp2 in place of expm1. The two differ by about 1e-7, absolutely."""

    calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.elu and kwargs == {"alpha": 1, "inplace": False}:
            (x,) = args
            if x.is_cpu and x.dtype == torch.float32:
                self.calls += 1
                return _Elu.apply(x) if x.requires_grad else _elu(x)  # type: ignore[no-untyped-call]
        return func(*args, **(kwargs or {}))
