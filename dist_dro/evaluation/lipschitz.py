"""Bounds on an MLP's Lipschitz constant in the l2 norm. The upper one is LipSDP's (Fazlyab et al., 2019)."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from dist_dro.errors import InputError, require_count

_WIDEST = 4096
_JACOBIAN_ROWS = 256
_FUNCTIONS = {
    functional.elu,
    functional.leaky_relu,
    functional.relu,
    torch.relu,
    torch.tanh,
    functional.tanh,
    "relu",
    "tanh",
}
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Hardtanh, nn.Sigmoid, nn.ELU, nn.CELU, nn.LeakyReLU)
_NEUTRAL = (nn.Flatten, nn.Identity, nn.Dropout)


@dataclass(frozen=True)
class LipschitzBounds:
    lower: float
    """The largest norm of a Jacobian at the given rows."""
    upper: float


@torch.inference_mode(False)
def lipschitz_bounds(model: nn.Module, x: Tensor, steps: int = 250) -> LipschitzBounds:
    """Of the map from a row to the outputs, in eval mode. The upper bound holds after any number of steps."""
    require_count("steps", steps)
    model = copy.deepcopy(model).eval().requires_grad_(False)
    weights = _weights(model)
    jacobians = torch.func.vmap(torch.func.jacrev(lambda row: model(row[None].clone()).flatten()))
    norms = [torch.linalg.matrix_norm(jacobians(rows).flatten(2), 2).max() for rows in x.split(_JACOBIAN_ROWS)]
    return LipschitzBounds(float(max(norms)), _least_bound(weights, steps))


def _least_bound(weights: list[Tensor], steps: int) -> float:
    """Gradient steps on LipSDP's multipliers, through a form in which every iterate is feasible."""
    norms = [float(torch.linalg.matrix_norm(weight, 2)) for weight in weights]
    if len(weights) == 1 or not all(norms):
        return math.prod(norms)
    weights = [weight / norm for weight, norm in zip(weights, norms, strict=True)]
    shapes = [weight.new_zeros(len(weight) + 1, requires_grad=True) for weight in weights[:-1]]
    optimizer, least = torch.optim.Adam(shapes, betas=(0.9, 0.99)), 1.0
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.15 * (1 + math.cos(math.pi * step / steps))
        optimizer.zero_grad()
        with torch.enable_grad():
            squared = _squared_bound(weights, shapes)
            squared.log().backward()
        least = min(least, math.sqrt(float(squared.detach())))
        optimizer.step()
    return least * math.prod(norms)


def _squared_bound(weights: list[Tensor], shapes: list[Tensor]) -> Tensor:
    """With A = W M^-1 W^T and the multipliers 1 / P, the next M^-1 is P (P - A / 4)^-1 P, for any P above A / 4."""
    gram = weights[0] @ weights[0].T
    for weight, shape in zip(weights[1:], shapes, strict=True):
        diagonal = gram.diagonal()
        roots = (diagonal + 1e-9 * diagonal.max()).sqrt().sqrt() * shape[:-1].exp()
        scaled = gram / roots[:, None] / roots
        ceiling = torch.linalg.eigvalsh(scaled)[-1] * (1 + 1e-8 + shape[-1].exp())  # P is ceiling * roots^2 / 4
        factor = torch.linalg.cholesky(torch.diag(ceiling.expand(len(roots))) - scaled)
        half = torch.linalg.solve_triangular(factor, (weight * roots).T, upper=False) * (ceiling / 2)
        gram = half.T @ half
    largest: Tensor = torch.linalg.eigvalsh(gram)[-1]
    return largest


def _weights(model: nn.Module) -> list[Tensor]:
    """The matrices of a chain of linear layers and of activations whose slopes lie in [0, 1]."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        raise _refusal("has hooks")
    chain = nn.Sequential(model)
    try:
        first, *nodes = fx.Tracer().trace(chain).nodes
    except (fx.proxy.TraceError, RuntimeError, TypeError) as error:
        raise _refusal("has a forward pass that cannot be traced") from error
    weights: list[Tensor] = []
    previous, follows_linear = first, False
    for node in nodes:
        layer = chain.get_submodule(node.target) if node.op == "call_module" else None
        if node.all_input_nodes != [previous] or node.args[0] is not previous:
            raise _refusal(f"branches at {node.name}")
        if isinstance(layer, nn.Linear):
            weight = layer.weight.detach().double()
            if len(weight) > _WIDEST or not weight.isfinite().all():
                raise InputError(f"the Lipschitz bound needs finite weights, in layers at most {_WIDEST:,} wide")
            weights.append(weight @ weights.pop() if follows_linear else weight)
            follows_linear = True
        elif _has_unit_slopes(node, layer):
            follows_linear = False
        elif not (isinstance(layer, _NEUTRAL) or node.op == "output"):
            raise _refusal(f"has {layer or getattr(node.target, '__name__', node.target)}")
        previous = node
    if not weights:
        raise _refusal("has no linear layer")
    return weights  # an activation at either end cannot raise the constant


def _has_unit_slopes(node: fx.Node, layer: nn.Module | None) -> bool:
    options: dict[str, Any] = dict(node.kwargs) if layer is None else vars(layer)
    is_known = node.target in _FUNCTIONS if layer is None else isinstance(layer, _ACTIVATIONS)
    return is_known and all(0 <= options.get(slope, 1) <= 1 for slope in ("alpha", "negative_slope"))


def _refusal(reason: str) -> InputError:
    return InputError(
        f"the Lipschitz bound holds for linear layers and activations with slopes in [0, 1], and this model {reason}"
    )
