"""Finished runs as a table for the terminal."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path


def headline_names(*, classifies: bool) -> list[str]:
    return [f"{name}_{'accuracy' if classifies else 'loss'}" for name in ("test", "adversarial", "robust")]


def comparison(runs: Mapping[Path, Mapping[str, float]]) -> str:
    """One line for each run, under a heading that is repeated where the runs were tested differently."""
    lines: list[list[str]] = []
    heading: list[str] = []
    for folder, metrics in runs.items():
        classifies, rows = "test_accuracy" in metrics, "validation" if metrics["validation"] else "test"
        titles = [f"{rows} {'accuracy' if classifies else 'loss'}", f"under PGD-{metrics['attack_steps']}"]
        titles = ["run", "radius", *titles, f"worst of {metrics['attack_samples']:,} samples", "training"]
        if titles != heading:
            lines.append(heading := titles)
        figures = [
            format(metrics[name], ".1%" if classifies else ".4g") for name in headline_names(classifies=classifies)
        ]
        lines.append([str(folder), f"{metrics['attack_radius']:g}", *figures, f"{metrics['train_seconds']:.0f} s"])
    first_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    table = ["   ".join([name.ljust(first_width), *map(str.rjust, cells, widths)]) for name, *cells in lines]
    common = os.path.commonpath([folder.absolute() for folder in runs])
    return "\n".join(["", *table, "", f"To see the curves: {shlex.join([_tensorboard(), '--logdir', common])}"])


def _tensorboard() -> str:
    """The command as it works in the user's shell, where this environment need not be active."""
    beside_python = Path(sys.executable).with_name("tensorboard")
    return str(beside_python) if beside_python.exists() and not shutil.which("tensorboard") else "tensorboard"
