import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import dist_dro as dro
from dist_dro.geometry.norms import project, steepest
from tests.test_noise import sources

NORMS = [1, 1.5, 2, 3, 50, math.inf]


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("size", [1, 3, 64])
def test_samples_have_the_radial_and_marginal_laws_of_a_uniform_point(p, size):
    points = dro.Ball(1, p).draw(sources(20_000), size)
    assert stats.kstest(points.norm(p, dim=1) ** size, "uniform").pvalue > 1e-3
    magnitudes = points[:, -1].abs()
    if p == math.inf:
        assert stats.kstest(magnitudes, "uniform").pvalue > 1e-3
    else:
        assert stats.kstest(magnitudes**p, stats.beta(1 / p, (size - 1) / p + 1).cdf).pvalue > 1e-3
    assert stats.binomtest(int((points > 0).sum()), points.numel()).pvalue > 1e-3


@pytest.mark.parametrize("p", NORMS)
def test_samples_match_rejection_from_the_cube(p):
    cube = np.random.default_rng(0).uniform(-1, 1, (200_000, 3))
    accepted = cube[np.linalg.norm(cube, p, axis=1) <= 1]
    drawn = dro.Ball(1, p).draw(sources(30_000), 3).numpy()
    for direction in np.random.default_rng(1).normal(size=(3, 3)):
        assert stats.ks_2samp(drawn @ direction, accepted @ direction).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(30))
def test_samples_and_projections_stay_in_the_ball(seed):
    random = np.random.default_rng(seed)
    p, size = float(random.choice([*NORMS, 1.001, 1e4])), int(random.choice([1, 2, 17, 3000]))
    noise = sources(50, [torch.float32, torch.float64][seed % 2], name=str(seed))
    inside = dro.Ball(1, p).draw(noise, size)
    for points in (inside, project(3 * noise.normal(size), p)):
        assert (points.double().norm(p, dim=1) <= 1 + 1e-4).all()
    torch.testing.assert_close(project(inside, p), inside)


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_steepest_direction_attains_the_dual_norm(p, scale):
    gradients = sources(20).normal(6)
    dual = math.inf if p == 1 else 1 if p == math.inf else p / (p - 1)
    direction = steepest((gradients * scale).float(), p).double()
    torch.testing.assert_close(direction.norm(p, dim=1), torch.ones(20).double(), rtol=1e-5, atol=0)
    torch.testing.assert_close((direction * gradients).sum(1), gradients.norm(dual, dim=1), rtol=1e-5, atol=0)
    assert not steepest(torch.zeros(2, 3), p).any()


def test_the_l1_projection_is_the_nearest_point():
    point = sources(1).normal(5)
    shrink = optimize.brentq(lambda t: float((point.abs() - t).clamp(min=0).sum()) - 1, 0, 10, xtol=1e-14)
    torch.testing.assert_close(project(point, 1), point.sign() * (point.abs() - shrink).clamp(min=0))
