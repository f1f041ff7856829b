"""Joining the processes that a launcher started, or saying why they did not join."""

import atexit
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from dist_dro.errors import InputError
from dist_dro.parallel.group import Group


def make_accelerator(**options: Any) -> Accelerator:
    """`Accelerator(**options)`, whose ranks also join on a machine without a GPU."""
    accelerator = Accelerator(**{"cpu": not torch.cuda.is_available(), **options})
    world_of(accelerator)
    return accelerator


def world_of(accelerator: Accelerator) -> Group:
    """All ranks of the launch. Without a GPU accelerate can leave each one alone and say nothing."""
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise InputError(
            f"WORLD_SIZE is {launched}, but this process joined a group of {accelerator.num_processes}: "
            "build the accelerator with dro.make_accelerator(), or set ACCELERATE_USE_CPU=true for CPU ranks"
        )
    # `accelerate launch` sets the port when asked for several processes, also where it then starts only one.
    if launched == 1 and "RANK" not in os.environ and {"ACCELERATE_DYNAMO_MODE", "MASTER_PORT"} <= set(os.environ):
        raise InputError(
            "accelerate was asked for several processes but started one: launch CPU ranks with --multi_gpu or "
            "launch/cpu.yaml, not --cpu (to run one process, pass --num_processes 1 and unset MASTER_PORT)"
        )
    return Group(dist.group.WORLD if launched > 1 else None)


def calm_gloo_threads() -> None:
    """Stop gloo's threads from preempting their own rank when they wake.

    With a rank on every core, its socket thread otherwise takes the core from the holder of a lock and spins
    on that lock for a whole time slice, which makes a small collective about five times slower.
    """
    for thread in _gloo_threads():
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


@atexit.register
def _let_gloo_threads_rest() -> None:
    """A thread that frees its last collective's tensors while Python shuts down aborts the process."""
    for _ in range(100):
        if not (threads := _gloo_threads()):
            return
        time.sleep(0.02)  # hands over the interpreter's lock
        with suppress(OSError):
            if all("State:\tS" in (thread / "status").read_text() for thread in threads):
                return


def _gloo_threads() -> list[Path]:
    """On Linux; elsewhere none are found."""
    threads = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if "gloo" in name.read_text():
                threads.append(name.parent)
    return threads
