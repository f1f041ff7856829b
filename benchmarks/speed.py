"""A smoothed PRO step against dense autograd, over N and the temperature."""

from pathlib import Path

import torch

import dist_dro as dro
from benchmarks.common import BALL, Problem, cross_entropy, median_seconds, print_table

TEMPERATURES = (1e-4, 1e-2, 3e-2, 10)


def compare(problem: Problem, samples: int, temperature: float, *, per_row: bool = False) -> tuple[float, float, float]:
    """Seconds for dense autograd and for dist_dro, and the share of samples replayed."""
    objective = dro.SmoothedPRO(BALL, temperature, dro.Uniform(samples, per_row=per_row))
    robust = dro.robustify(problem.model, cross_entropy, objective)

    def dense() -> None:
        offsets = torch.empty(samples, 8).uniform_(-BALL.radius, BALL.radius)
        (temperature * torch.logsumexp(problem.dense_losses(offsets) / temperature, 1)).mean().backward()

    dense_seconds, seconds = median_seconds(dense, lambda: robust.backward(problem.x, problem.y))
    return dense_seconds, seconds, robust.evaluate(problem.x, problem.y).diagnostics["replayed_share"]


def arithmetic_seconds(problem: Problem, points: int) -> float:
    """One forward pass's multiplications, at the rate of a large float32 matrix product."""
    square = torch.randn(1024, 1024)
    rate = 1024**3 / median_seconds(lambda: square @ square, budget=1)[0]
    return points * sum(p.numel() for p in problem.model.parameters() if p.ndim == 2) / rate


def run(saved: Path, avila: str | None) -> None:
    problem = Problem.load(saved)
    dense, ours, _ = compare(problem, 4096, 1e-4)
    dense_again, per_row, _ = compare(problem, 4096, 1e-4, per_row=True)
    limit = arithmetic_seconds(problem, len(problem.x) * 4096)
    rows = [
        ("dense autograd", dense, 1),
        ("dist_dro", ours, dense / ours),
        ("dist_dro, noise for each row", per_row, dense_again / per_row),
        ("float32 arithmetic limit", limit, dense / limit),
    ]
    print_table(
        "One step at N = 4,096, tau = 1e-4",
        ["", "seconds", "times faster"],
        ((name, f"{seconds:.3f}", f"{ratio:.1f}") for name, seconds, ratio in rows),
    )

    def cell(samples: int, temperature: float) -> str:
        dense, ours, replayed = compare(problem, samples, temperature)
        return f"{dense / ours:.2f} ({replayed:.1%})"

    print_table(
        "Times faster than dense autograd (share of samples replayed)",
        ["N", *(f"tau = {temperature:g}" for temperature in TEMPERATURES)],
        ([f"{n:,}", *(cell(n, temperature) for temperature in TEMPERATURES)] for n in (64, 256, 1024, 4096)),
    )
