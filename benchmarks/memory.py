"""Peak memory and time of one step as N grows, each in a process of its own."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch

import dist_dro as dro
from benchmarks.common import BALL, Problem, cross_entropy, print_table

HEADING = ["replayed", "peak resident MiB", "seconds", "microseconds a point"]


def measured(saved: Path, objective: str) -> list[str]:
    """The cells under `HEADING`, for an objective given as an expression."""
    seconds, mebibytes, replayed, points = json.loads(
        subprocess.check_output([sys.executable, "-m", __name__, saved, objective])
    )
    return [f"{replayed:.2%}", f"{mebibytes:.0f}", f"{seconds:.1f}", f"{1e6 * seconds / points:.2f}"]


def run(saved: Path, avila: str | None) -> None:
    print_table(
        "One step of 100 rows, as N grows",
        ["N", "tau", *HEADING],
        (
            [
                f"{n:,}",
                f"{temperature:g}",
                *measured(saved, f"dro.SmoothedPRO(dro.{BALL!r}, {temperature}, dro.Uniform({n}))"),
            ]
            for temperature in (1e-4, 10)
            for n in (15_000, 150_000, 500_000)
        ),
    )


def peak_mebibytes() -> float:
    # On Linux, ru_maxrss would also count the parent's peak.
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    torch.set_num_threads(1)
    problem = Problem.load(sys.argv[1])
    objective = eval(sys.argv[2], {"dro": dro, "inf": float("inf")})
    started = time.perf_counter()
    result = dro.robustify(problem.model, cross_entropy, objective).backward(problem.x, problem.y)
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, peak_mebibytes(), result.diagnostics["replayed_share"], result.samples]))
