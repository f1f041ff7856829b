"""Sinkhorn DRO against its primal problem, closed forms and the poster's algorithm."""

import math
from contextlib import nullcontext

import cvxpy as cp
import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

import dist_dro as dro
from tests.reference import (
    DIVERGENCES,
    cube_offsets,
    differentiated,
    first_output,
    gradient_of,
    linear,
    losses_at,
    problem,
    relative_error,
    squared_error,
)

PENALTY, EPSILON = 0.7, 0.1
EACH_DIVERGENCE = pytest.mark.parametrize("name", DIVERGENCES)


def primal_f(name, t):
    """f at the density ratios t, from its definition and not from its conjugate, and the constraints of its domain."""
    match name:
        case "kl":
            return -cp.entr(t) - t + 1, []
        case "chi-square":
            return cp.square(t - 1), []
        case "cressie-read":
            return (cp.power(t, 1.5) - 1.5 * t + 0.5) / 0.75, []
        case "cvar":
            return 0 * t, [t <= 1 / 0.23]
        case "smoothed cvar":
            return (cp.rel_entr(0.3 * t, 0.3) + cp.rel_entr(1 - 0.3 * t, 0.7)) / 0.3, []
        case "own":
            return cp.power(t - 1, 4), []


def primal(name, model, loss_fn, x, y, points, *, radius=None, p=2, power=2):
    """The best expected loss over couplings, its gradient by Danskin's theorem, the coupling, and its distance."""
    losses = losses_at(model, loss_fn, points, y).detach().numpy()
    costs = ((points - x[:, None]).flatten(2).norm(p, dim=2) ** power).numpy()
    ratios = cp.Variable(losses.shape, nonneg=True)
    f, domain = primal_f(name, ratios)
    loss, distance = cp.mean(cp.multiply(ratios, losses)), cp.mean(cp.multiply(ratios, costs) + EPSILON * f)
    constraints = [cp.mean(ratios, axis=1) == 1, *domain, *([] if radius is None else [distance <= radius])]
    program = cp.Problem(cp.Maximize(loss - PENALTY * distance if radius is None else loss), constraints)
    program.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    weights = torch.tensor(ratios.value) / losses.shape[1]
    _, gradient = differentiated(lambda losses: (weights * losses).sum(1), model, loss_fn, points, y)
    return program.value, gradient, weights, distance.value


def step(model, loss_fn, objective, x, y, **options):
    model.zero_grad()
    return dro.robustify(model, loss_fn, objective, **options).backward(x, y), gradient_of(model)


@EACH_DIVERGENCE
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(("nu", "p", "power"), [("around", 2, 2), ("around", 1, 1), ("fixed", math.inf, 0.5)])
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_strong_duality(name, nu, p, power, chunk_size):
    model, loss_fn, x, y = problem("regression", rows=4)
    table = cube_offsets(30, x, radius=0.5)
    points = x[:, None] + table if nu == "around" else table.expand(4, -1, -1)
    value, expected, weights, distance = primal(name, model, loss_fn, x, y, points, p=p, power=power)
    sampler = dro.Given(table) if nu == "around" else dro.Points(table)
    objective = dro.SinkhornDRO(PENALTY, EPSILON, sampler, DIVERGENCES[name], dro.NormCost(p, power))
    result, gradient = step(model, loss_fn, objective, x, y, chunk_size=chunk_size)
    assert float(result.value) == pytest.approx(value, rel=1e-6)
    assert relative_error(gradient, expected) < 1e-4
    found = result.diagnostics
    assert found["inner_error"] < 1e-12
    assert found["transport_cost"] + EPSILON * found["divergence"] == pytest.approx(distance, rel=1e-4)
    worst = dro.robustify(model, loss_fn, objective).worst_case(x, y)
    torch.testing.assert_close(worst.points, points)
    torch.testing.assert_close(worst.weights, weights, rtol=0, atol=1e-3)


@EACH_DIVERGENCE
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_the_radius_form_learns_the_penalty_of_the_constrained_problem(name):
    model, loss_fn, x, y = problem("regression", rows=4)
    offsets = cube_offsets(30, x, radius=0.5)
    radius = 1.003 * primal(name, model, loss_fn, x, y, x[:, None] + offsets)[3]
    value, expected, *_ = primal(name, model, loss_fn, x, y, x[:, None] + offsets, radius=radius)
    objective = dro.SinkhornDRO(20, EPSILON, dro.Given(offsets), DIVERGENCES[name], radius=radius, penalty_rate=0.5)
    robust = dro.robustify(model, loss_fn, objective)
    for _ in range(2):  # CVaR's dual has a kink at the optimum, around which lambda swings: so a mean over steps
        model.zero_grad()
        result = [robust.backward(x, y) for _ in range(200)][-1]
    assert float(result.value) == pytest.approx(value, rel=1e-5)
    assert relative_error(gradient_of(model) / 200, expected) < 1e-4
    resumed = dro.robustify(model, loss_fn, objective)
    resumed.load_state_dict(robust.state_dict())
    assert resumed.evaluate(x, y).diagnostics["penalty"] == pytest.approx(PENALTY, rel=0.1)


def test_a_radius_that_cannot_be_met_names_the_smallest():
    model, loss_fn, x, y = problem()
    offsets = cube_offsets(30, x)
    smallest = -EPSILON * (-offsets.square().sum(1) / EPSILON).exp().mean().log()
    robust = dro.robustify(model, loss_fn, dro.SinkhornDRO.within(0.9 * float(smallest), EPSILON, dro.Given(offsets)))
    with pytest.raises(dro.InputError, match=f"the smallest radius is {smallest:.4g}"):
        robust.backward(x, y)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_the_smallest_radius_is_judged_on_all_rows_and_not_on_one_batch(factor):
    model, loss_fn, x, y = problem(rows=512)
    points = cube_offsets(20, x, radius=1.5)
    distances = -EPSILON * ((-(torch.cdist(x, points) ** 2) / EPSILON).logsumexp(1) - math.log(20))
    batches = sorted(torch.arange(512).split(32), key=lambda rows: -distances[rows].mean())
    assert distances[batches[0]].mean() > 1.1 * distances.mean()
    robust = dro.robustify(
        model, loss_fn, dro.SinkhornDRO.within(factor * float(distances.mean()), EPSILON, dro.Points(points))
    )
    with pytest.raises(dro.InputError, match="smallest radius") if factor < 1 else nullcontext():
        list(map(lambda rows: robust.backward(x[rows], y[rows]), batches * 8))  # noqa: C417


@pytest.mark.parametrize("mean", [None, 0.1])
def test_kl_has_its_gaussian_closed_form(mean):
    model, x, std, penalty, epsilon = linear([0.8, -0.5]), torch.tensor([[0.3, -0.1]]).double(), 0.3, 1.5, 0.4
    slopes, centre = model.weight.detach()[0].clone().requires_grad_(), x[0] if mean is None else mean + 0 * x[0]
    precision, pull = 1 / std**2 + 2 / epsilon, slopes / (penalty * epsilon) + 2 * x[0] / epsilon + centre / std**2
    exponents = pull**2 / (2 * precision) - x[0] ** 2 / epsilon - centre**2 / (2 * std**2)
    value = penalty * epsilon * (exponents - math.log(std**2 * precision) / 2).sum()
    value.backward()
    objective = dro.SinkhornDRO(penalty, epsilon, dro.Gaussian(1_000_000, std, mean=mean))
    result, gradient = step(model, first_output, objective, x, torch.zeros(1))
    assert float(result.value) == pytest.approx(float(value.detach()), abs=1.5e-3)
    torch.testing.assert_close(gradient, slopes.grad, rtol=0, atol=1.5e-3)


@pytest.mark.parametrize(
    ("sampler", "variance"),
    [(dro.Gaussian(10**5, 0.2), 0.04), (dro.Laplace(10**5, 0.2), 0.08), (dro.Uniform(10**5, dro.Ball(0.3)), 0.03)],
)
def test_a_large_epsilon_leaves_nu_as_it_is(sampler, variance):
    x = torch.ones(2, 1).double()
    result, _ = step(linear([1.0]), first_output, dro.SinkhornDRO(1, 1e6, sampler), x, torch.zeros(2))
    assert result.diagnostics["transport_cost"] == pytest.approx(variance, rel=0.03)
    assert float(result.value) == pytest.approx(1 - variance, abs=3e-3)


def test_a_users_cost_is_any_function():
    model, loss_fn, x, y = problem()
    sampler = dro.Gaussian(50, 0.3)
    own = dro.SinkhornDRO(1, 0.1, sampler, cost=lambda x, xi: 2 * (xi - x).abs().sum(1))
    built_in = dro.SinkhornDRO(2, 0.05, sampler, cost=dro.NormCost(1, 1))
    assert relative_error(step(model, loss_fn, own, x, y)[1], step(model, loss_fn, built_in, x, y)[1]) < 1e-12


@EACH_DIVERGENCE
@pytest.mark.parametrize("seed", range(6))
def test_the_exact_weights_sum_to_one_at_any_scale(name, seed):
    rng = np.random.default_rng(seed)
    scale, shift, epsilon, samples = 10 ** rng.uniform(-6, 4), rng.choice([0, -3e3, 1e6]), 10 ** rng.uniform(-6, 3), 1
    model, loss_fn, x, y = problem()
    objective = dro.SinkhornDRO(1, epsilon, dro.Laplace(samples + 40 * seed, 0.3), DIVERGENCES[name])
    result, gradient = step(model, lambda output, y: scale * loss_fn(output, y) + shift, objective, x, y)
    assert result.diagnostics["inner_error"] < 1e-8
    assert gradient.isfinite().all()


def mean_gradient(objective, shift, steps=60):
    model, loss_fn, x, y = problem("regression", rows=16, dtype=torch.float32)
    robust = dro.robustify(model, lambda output, y: loss_fn(output, y) + shift, objective)
    for _ in range(steps):
        robust.backward(x, y)
    return gradient_of(model).double() / steps


@pytest.mark.parametrize("name", ["kl", "chi-square", "cvar", "own"])
@pytest.mark.parametrize("shift", [0, 3000])
@pytest.mark.parametrize(("penalty", "epsilon"), [(0.8, 1), (0.5, 0.2)])
def test_nested_sgd_needs_no_tuning_to_match_the_exact_gradient(name, shift, penalty, epsilon):
    nested, exact = (
        mean_gradient(dro.SinkhornDRO(penalty, epsilon, dro.Gaussian(n, 0.2), DIVERGENCES[name], inner=inner), shift)
        for n, inner in [(64, dro.NestedSGD(steps=10, samples=64)), (1024, dro.Exact())]
    )
    assert relative_error(nested, exact) < 0.05


@pytest.mark.parametrize("name", ["kl", "chi-square", "cressie-read", "smoothed cvar"])
@pytest.mark.parametrize("start", [-0.3, 0, 2])
def test_the_gradient_error_is_at_most_g_times_the_inner_error(name, start):
    model, x = linear([0.8, -0.5]), torch.tensor([[0.3, -0.1]]).double()
    offsets = cube_offsets(200, x)
    lipschitz = (x + offsets).norm(dim=1).max()
    (nested, gradient), (_, exact) = (
        step(
            model,
            first_output,
            dro.SinkhornDRO(1, 0.5, dro.Given(offsets), DIVERGENCES[name], inner=inner),
            x,
            x[0, :1],
        )
        for inner in (dro.NestedSGD(3, 8, start=start, step_size=0.05), dro.Exact())
    )
    bound = lipschitz * nested.diagnostics["inner_error"]
    assert 0.3 * bound < (gradient - exact).norm() <= bound


def test_nested_sgd_is_the_posters_loop():
    model, x, (steps, samples, outer) = linear([0.8, -0.5]), torch.tensor([[0.3, -0.1], [1, 1]]).double(), (6, 5, 9)
    inner, seen = dro.NestedSGD(steps, samples, start=0.1, step_size=0.9), []
    robust = dro.robustify(
        model, first_output, dro.SinkhornDRO(0.8, 0.5, dro.Gaussian(outer, 0.4), dro.ChiSquare(), inner=inner)
    )
    robust.evaluate(x, torch.zeros(2))
    hook = model.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].view(2, -1, 2)))
    result = robust.backward(x, torch.zeros(2))
    hook.remove()
    assert len(torch.cat(seen, 1).flatten().unique()) == 2 * 2 * (steps * samples + outer)  # every sample is fresh

    def dual(row, points, eta):
        s = (model(points)[:, 0] - 0.8 * (points - row).square().sum(1) - eta) / 0.4
        return eta + 0.4 * ((s + 2).relu() ** 2 / 4 - 1).mean()

    values = []
    for row, inner_points, outer_points in zip(x, *seen, strict=True):
        eta, trail = torch.tensor(0.1, dtype=torch.float64, requires_grad=True), []
        for fresh in inner_points.view(samples, steps, 2).unbind(1):
            (slope,) = torch.autograd.grad(dual(row, fresh, eta), eta)
            trail.append((abs(slope), eta.detach()))
            eta = eta - 0.9 * slope
        values.append(dual(row, outer_points, min(trail)[1]))
    torch.testing.assert_close(result.per_example, torch.stack(values).detach())
    torch.testing.assert_close(model.weight.grad, torch.autograd.grad(sum(values) / 2, model.weight)[0])


@EACH_DIVERGENCE
@pytest.mark.parametrize("start", [-1e6, 1e6])
def test_a_start_far_off_does_not_overflow(name, start):
    model, loss_fn, x, y = problem(dtype=torch.float32)
    objective = dro.SinkhornDRO(
        1, 1e-3, dro.Gaussian(8, 0.2), DIVERGENCES[name], inner=dro.NestedSGD(3, 8, start=start)
    )
    result, gradient = step(model, loss_fn, objective, x, y)
    assert result.value.isfinite()
    assert gradient.isfinite().all()
    assert result.diagnostics["inner_error"] > 0.5


def test_nested_sgd_reaches_the_optimum_of_a_convex_problem():
    _, _, x, _ = problem(rows=32)
    y, offsets = (x @ x.new_tensor([1, -2, 0.5, 0]) + x[:, 0].sin())[:, None], cube_offsets(100, x)

    def objective_at(weights):
        scores = ((x[:, None] + offsets) @ torch.tensor(weights) - y).square() - offsets.square().sum(1)
        return float(((scores / 2).logsumexp(1) - math.log(100)).mean() * 2)

    best, model = optimize.minimize(objective_at, np.zeros(4)), linear([0.0] * 4)
    objective = dro.SinkhornDRO(1, 2, dro.Given(offsets), inner=dro.NestedSGD(10, 64))
    robust, optimizer = dro.robustify(model, squared_error, objective), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        robust.backward(x, y)
        optimizer.step()
    assert objective_at(model.weight.detach()[0].numpy()) == pytest.approx(best.fun, rel=1e-4)


def test_the_heaviest_points_of_the_worst_case():
    model, loss_fn, x, y = problem("residual")
    robust = dro.robustify(model, loss_fn, dro.SinkhornDRO(1, 0.1, dro.Gaussian(50, 0.1)))
    whole, few = robust.worst_case(x, y), robust.worst_case(x, y, heaviest=3)
    weights, places = whole.weights.topk(3)
    torch.testing.assert_close(few.weights, weights)
    torch.testing.assert_close(few.points, whole.points[torch.arange(len(x))[:, None], places])


class Shifted(dro.Divergence):
    def conjugate(self, s):
        return s.exp()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: dro.SinkhornDRO(0, 1, dro.Gaussian(4, 1)), "penalty must be"),
        (lambda: dro.SinkhornDRO(1, -1, dro.Gaussian(4, 1)), "epsilon must be"),
        (lambda: dro.SinkhornDRO(1, 1, dro.Uniform(4)), "needs a reference measure"),
        (lambda: dro.SinkhornDRO(1, 1, dro.Gaussian(4, 1), dro.KL), "the class KL"),
        (lambda: dro.SinkhornDRO(1, 1, dro.Gaussian(4, 1), Shifted()), "subtract 1"),
        (lambda: dro.SinkhornDRO(1, 1, dro.Gaussian(4, 1), cost=lambda x, xi: x.sum()), "one cost per row"),
        (lambda: dro.SinkhornDRO(1, 1, dro.Gaussian(4, [1, 2])), "does not broadcast"),
        (lambda: dro.Gaussian(4, -1), "std must be"),
        (lambda: dro.CressieRead(1), "k must be over 1"),
        (lambda: dro.CVaR(1.5), "alpha must be"),
        (lambda: dro.NestedSGD(0, 4), "steps must be"),
    ],
)
def test_bad_arguments_name_their_cause(build, cause):
    _, loss_fn, x, y = problem()
    with pytest.raises(dro.InputError, match=cause):
        dro.robustify(nn.Linear(4, 3).double(), loss_fn, build()).backward(x, y)
