from itertools import pairwise

import cvxpy as cp
import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from torch import nn
from torch.nn import functional

import dist_dro as dro
from tests.reference import Residual


def lipsdp(weights):
    """LipSDP-Neuron as its paper states it, for slopes in [0, 1]."""
    inputs, neurons = weights[0].shape[1], sum(len(weight) for weight in weights[:-1])
    before = np.hstack([block_diag(*weights[:-1]), np.zeros((neurons, weights[-1].shape[1]))])
    after = np.eye(inputs + neurons)[inputs:]
    first, last = np.eye(inputs + neurons)[:inputs], weights[-1] @ after[-weights[-1].shape[1] :]
    multipliers, squared = cp.diag(cp.Variable(neurons, nonneg=True)), cp.Variable()
    cross = (before - after).T @ multipliers @ after
    cp.Problem(cp.Minimize(squared), [cross + cross.T + last.T @ last - squared * (first.T @ first) << 0]).solve(
        cp.CLARABEL
    )
    return float(np.sqrt(squared.value))


@pytest.mark.parametrize("widths", [(3, 8, 2), (2, 10, 10, 1), (8, 12, 12, 5), (4, 6, 9, 6, 7, 3)])
@pytest.mark.parametrize("uneven", [False, True])
def test_the_bound_is_lipsdps_and_above_every_jacobian(widths, uneven):
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes) for sizes in pairwise(widths)]
    for layer in layers if uneven else []:
        layer.weight.data *= 3 * torch.randn(len(layer.weight), 1).exp()
    model = nn.Sequential(*[part for layer in layers for part in (layer, nn.ELU())][:-1])
    bounds, expected = (
        dro.lipschitz_bounds(model, torch.randn(3000, widths[0])),
        lipsdp([layer.weight.detach().double().numpy() for layer in layers]),
    )
    assert expected * (1 - 1e-5) <= bounds.upper <= expected * 1.01
    assert 0 < bounds.lower <= bounds.upper


class OwnMLP(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.do = nn.Linear(3, 3), nn.Linear(3, 3), forward

    def forward(self, x):
        return self.second(self.do(self.first(x)))


def test_a_users_own_class_and_the_limits():
    model, x = OwnMLP(functional.relu), torch.randn(9, 3)
    assert dro.lipschitz_bounds(model, x) == dro.lipschitz_bounds(
        nn.Sequential(model.first, nn.ReLU(), model.second), x
    )
    plain = dro.lipschitz_bounds(nn.Sequential(model.first, nn.Dropout(), model.second), x)
    assert plain.upper == pytest.approx(plain.lower)
    model.first.weight.data[1] = 0
    assert dro.lipschitz_bounds(model, x).upper > 0


@pytest.mark.parametrize(
    "model",
    [
        *map(OwnMLP, [nn.GELU(), nn.SiLU(), nn.ELU(2), nn.LeakyReLU(-1), nn.LayerNorm(3), nn.BatchNorm1d(3)]),
        *map(
            OwnMLP,
            [
                lambda x: x + x.relu(),
                lambda x: 2 * x,
                lambda x: functional.elu(x, 3),
                lambda x: x if x.sum() > 0 else -x,
            ],
        ),
        Residual(),
    ],
)
def test_a_model_for_which_the_bound_does_not_hold_is_refused(model):
    with pytest.raises(dro.InputError, match="the Lipschitz bound holds for"):
        dro.lipschitz_bounds(model, torch.randn(2, 3))
