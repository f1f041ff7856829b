"""Distributionally robust training, with the Monte Carlo samples sharded across GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

# Names load on first use, so that `dist-dro --help` needs no torch and the core needs no trainer's libraries.
_HOMES = {
    "Adversarial": "objectives.adversarial",
    "Avila": "experiment.avila",
    "Ball": "geometry.ball",
    "Diabetes": "experiment.data",
    "Digits": "experiment.data",
    "DistDROError": "errors",
    "ERM": "objectives.erm",
    "Given": "sampling.samplers",
    "InputError": "errors",
    "MLP": "experiment.models",
    "NonFiniteLossError": "errors",
    "Objective": "objectives.base",
    "Result": "robust",
    "Robust": "robust",
    "SmoothedPRO": "objectives.smoothed_pro",
    "Uniform": "sampling.samplers",
    "load": "experiment.finished_run",
    "make_accelerator": "parallel.launch",
    "robustify": "robust",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from dist_dro.errors import DistDROError as DistDROError
    from dist_dro.errors import InputError as InputError
    from dist_dro.errors import NonFiniteLossError as NonFiniteLossError
    from dist_dro.experiment.avila import Avila as Avila
    from dist_dro.experiment.data import Diabetes as Diabetes
    from dist_dro.experiment.data import Digits as Digits
    from dist_dro.experiment.finished_run import load as load
    from dist_dro.experiment.models import MLP as MLP
    from dist_dro.geometry.ball import Ball as Ball
    from dist_dro.objectives.adversarial import Adversarial as Adversarial
    from dist_dro.objectives.base import Objective as Objective
    from dist_dro.objectives.erm import ERM as ERM
    from dist_dro.objectives.smoothed_pro import SmoothedPRO as SmoothedPRO
    from dist_dro.parallel.launch import make_accelerator as make_accelerator
    from dist_dro.robust import Result as Result
    from dist_dro.robust import Robust as Robust
    from dist_dro.robust import robustify as robustify
    from dist_dro.sampling.samplers import Given as Given
    from dist_dro.sampling.samplers import Uniform as Uniform
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
