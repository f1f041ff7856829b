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


def run(saved: Path) -> None:
    def row(samples: int, temperature: float) -> list[str]:
        command = [sys.executable, "-m", __name__, str(saved), str(samples), str(temperature)]
        seconds, mebibytes, replayed, points = json.loads(subprocess.check_output(command))
        figures = [f"{replayed:.2%}", f"{mebibytes:.0f}", f"{seconds:.1f}", f"{1e6 * seconds / points:.2f}"]
        return [f"{samples:,}", f"{temperature:g}", *figures]

    print_table(
        "One step of 100 rows, as N grows",
        ["N", "tau", "replayed", "peak resident MiB", "seconds", "microseconds a point"],
        (row(samples, temperature) for temperature in (1e-4, 10) for samples in (15_000, 150_000, 500_000)),
    )


def peak_mebibytes() -> float:
    # On Linux, ru_maxrss would also count the parent's peak.
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    torch.set_num_threads(1)
    problem = Problem.load(sys.argv[1])
    objective = dro.SmoothedPRO(BALL, float(sys.argv[3]), dro.Uniform(int(sys.argv[2])))
    started = time.perf_counter()
    result = dro.robustify(problem.model, cross_entropy, objective).backward(problem.x, problem.y)
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, peak_mebibytes(), result.diagnostics["replayed_share"], result.samples]))
