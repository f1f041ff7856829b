"""Everything that training changes, and one update of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from torch import Tensor
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

import dist_dro as dro
from dist_dro.errors import InputError
from dist_dro.experiment.config import Config
from dist_dro.experiment.data import Preprocessing


@dataclass
class Progress:
    step: int = 0
    train_seconds: float = 0.0
    # The objective since the scheduler last stepped, for those that watch it.
    objective_sum: float = 0.0
    objective_rows: int = 0


class Learner:
    def __init__(self, config: Config, preprocessing: Preprocessing, accelerator: Accelerator) -> None:
        model = config.model.initialised(*preprocessing.shape, seed=config.seed, dtype=config.torch_dtype)
        # Not prepared: robustify applies the autocast and averages the gradients, and the tests run in full precision.
        self.model = model.to(accelerator.device)
        self.robust = dro.robustify(
            self.model,
            preprocessing.loss,
            config.objective,
            accelerator,
            config.sample_shards,
            config.seed,
            drop_tolerance=config.drop_tolerance,
            chunk_size=config.chunk_size,
        )
        optimizer = _built("optimizer", config.optimizer, list(self.model.parameters()))
        self.scheduler = config.scheduler and _built("scheduler", config.scheduler, optimizer)
        self.optimizer = accelerator.prepare_optimizer(optimizer)
        self.progress = Progress()
        parts = {"model": self.model, "optimizer": optimizer, "robust": self.robust}
        parts |= {"scheduler": self.scheduler, "scaler": accelerator.scaler}
        self._parts = {name: part for name, part in parts.items() if part is not None}

    def update(self, x: Tensor, y: Tensor, *, rows: int) -> dro.Result:
        """One optimiser step on this rank's part of a batch of `rows`."""
        results = []

        def differentiate() -> Tensor:
            self.model.zero_grad()
            results.append(self.robust.backward(x, y))
            return results[-1].value

        if isinstance(self.optimizer.optimizer, LBFGS):  # evaluates as often as it likes
            self.optimizer.step(differentiate)
        else:
            differentiate()
            self.optimizer.step()
        self.progress.step += 1
        self.progress.objective_sum += float(results[0].value) * rows
        self.progress.objective_rows += rows
        return results[0]

    def step_scheduler(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(self.progress.objective_sum / self.progress.objective_rows)
        elif self.scheduler is not None:
            self.scheduler.step()
        self.progress.objective_sum, self.progress.objective_rows = 0.0, 0

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def state_dict(self) -> dict[str, Any]:
        return {"progress": vars(self.progress), **{name: part.state_dict() for name, part in self._parts.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        for name, part in self._parts.items():
            if name in state:  # the loss scale exists only on a GPU
                part.load_state_dict(state[name])


def _built(key: str, build: Callable[[Any], Any], argument: object) -> Any:
    try:
        return build(argument)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{key}: {error}") from error
