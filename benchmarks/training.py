"""Attacked accuracy for a given training time: adaptive and uniform sampling against PGD, tuned alike."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dist_dro as dro
from benchmarks.common import Rows, avila_rows, cross_entropy, print_table

Method = Callable[[int], dro.Objective]


@dataclass
class Task:
    build: Callable[[], nn.Module]
    ball: dro.Ball
    tuning: tuple[Rows, Rows]  # training and validation rows
    testing: tuple[Rows, Rows]
    learning_rates: tuple[float, ...]
    efforts: dict[str, tuple[int, ...]]  # each method's own knob
    seconds: tuple[float, ...]
    seeds: int

    def methods(self) -> dict[str, Method]:
        return {
            "Adaptive": lambda budget: dro.SmoothedPRO(self.ball, 1e-4, dro.Adaptive(budget)),
            "Uniform": lambda n: dro.SmoothedPRO(self.ball, 1e-4, dro.Uniform(n)),
            "PGD-40": lambda start: dro.Adversarial(self.ball, 40, random_start=bool(start)),
            "few-step PGD": lambda steps: dro.Adversarial(self.ball, steps, random_start=True),
        }

    def accuracies(
        self, objective: dro.Objective, rate: float, seconds: float, seed: int, *, tuning: bool
    ) -> list[float]:
        """Clean and under PGD-40, after Adam with a cosine decay over this much processor time."""
        (x, y), held_out = self.tuning if tuning else self.testing
        torch.manual_seed(seed)
        model = self.build()
        robust = dro.robustify(model, cross_entropy, objective, seed=seed)
        optimizer, started = torch.optim.Adam(model.parameters(), fused=True), time.process_time()
        batches = (rows for _ in iter(int, 1) for rows in torch.randperm(len(x)).split(100))
        while (progress := (time.process_time() - started) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
            optimizer.zero_grad()
            rows = next(batches)
            robust.backward(x[rows], y[rows])
            optimizer.step()
        found = dro.evaluate(model, held_out, self.ball, dro.Protocol(samples=1, attacks=[])).metrics
        return [100 * found["test_accuracy"], 100 * found["adversarial_accuracy"]]


def avila(folder: str | None) -> Task:
    efforts = {"Adaptive": (8, 16), "Uniform": (16, 64), "PGD-40": (0, 1), "few-step PGD": (1, 3)}
    splits = avila_rows(folder, validation=0.2), avila_rows(folder)
    return Task(lambda: dro.MLP().build(8, 12), dro.Ball(0.05), *splits, (5e-3, 1e-2, 2e-2), efforts, (5, 15, 45), 5)


def fashion(folder: str | None) -> Task:
    data = dro.MNIST(folder or "/usr/share/datasets/fashion-mnist").read()

    def rows(x: np.ndarray, y: np.ndarray, first: int, last: int) -> Rows:
        return torch.tensor(x[first:last]).view(-1, 1, 28, 28) / 255, torch.tensor(y[first:last]).long()

    def build() -> nn.Module:
        convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))

    train, validation = (rows(data.train_x, data.train_y, *span) for span in ((0, 10_000), (10_000, 11_000)))
    splits = (train, validation), (train, rows(data.test_x, data.test_y, 0, 2_000))
    efforts = {"Adaptive": (8, 12), "Uniform": (4, 16), "PGD-40": (0, 1), "few-step PGD": (1, 3)}
    return Task(build, dro.Ball(0.1, bounds=(0, 1)), *splits, (2e-3, 5e-3), efforts, (45,), 3)


def compare(task: Task, plot: Path | None) -> None:
    methods, chosen = task.methods(), {}
    for name, method in methods.items():
        trials = {
            (effort, rate): task.accuracies(method(effort), rate, 15, seed=99, tuning=True)[1]
            for effort, rate in product(task.efforts[name], task.learning_rates)
        }
        chosen[name] = max(trials, key=trials.__getitem__)
        print(
            f"{name}, on validation rows:", {setting: round(value, 1) for setting, value in trials.items()}, flush=True
        )
    found = {key: [] for key in product(methods, task.seconds)}
    for seed, seconds, name in product(range(task.seeds), task.seconds, methods):  # in turns, so that drift is shared
        effort, rate = chosen[name]
        found[name, seconds].append(task.accuracies(methods[name](effort), rate, seconds, seed, tuning=False))

    def cell(runs: list[list[float]]) -> str:
        clean, attacked = zip(*runs, strict=True)
        return f"{statistics.mean(attacked):.1f} ± {statistics.stdev(attacked):.1f} ({statistics.mean(clean):.1f})"

    print_table(
        f"Test accuracy in % under PGD-40 (and clean), over {task.seeds} seeds",
        ["method", "effort, step size", *(f"{seconds:g} s" for seconds in task.seconds)],
        ([name, chosen[name], *(cell(found[name, seconds]) for seconds in task.seconds)] for name in methods),
    )
    if plot is not None:
        _draw({name: np.array([found[name, s] for s in task.seconds])[..., 1] for name in methods}, task, plot)


def _draw(attacked: dict[str, np.ndarray], task: Task, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, table), marker in zip(attacked.items(), "os^D", strict=True):
        axes.plot(task.seconds, table.mean(1), marker=marker, label=name)
        axes.fill_between(task.seconds, table.min(1), table.max(1), alpha=0.2)
    axes.set(xscale="log", xlabel="training time on one core, seconds", ylabel="test accuracy under PGD-40, %")
    axes.set_title(f"Radius {task.ball.radius}: mean and range of {task.seeds} seeds")
    axes.set_xticks(task.seconds, [f"{seconds:g}" for seconds in task.seconds])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("task", choices=["avila", "fashion"])
    parser.add_argument("--folder", help="of the data; by default Avila is downloaded, and Fashion-MNIST is Debian's")
    parser.add_argument("--plot", type=Path, help="the PNG file to draw")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare({"avila": avila, "fashion": fashion}[options.task](options.folder), options.plot)
