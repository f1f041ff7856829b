"""Parts that a run names by import path, to be slow or to fail on cue."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

import torch

import dist_dro as dro


class Paced(torch.optim.Adam):
    """Slow while the file that $PACED_WHILE names exists, so that a run lasts for as long as a test needs."""

    def __init__(self, params: Iterable[torch.Tensor], lr: float = 0.01):
        super().__init__(params, lr)

    def step(self, closure=None):
        if Path(os.environ.get("PACED_WHILE", "/nowhere")).exists():
            time.sleep(0.5)
        return super().step(closure)


class FailingOnRankOne(dro.MLP):
    """In the middle of the first step."""

    def build(self, inputs, outputs):
        def fail(module, arguments):
            if os.environ["RANK"] == "1" and len(arguments[0]) > 100:
                raise RuntimeError("the first cause")

        model = super().build(inputs, outputs)
        model.register_forward_pre_hook(fail)
        return model
