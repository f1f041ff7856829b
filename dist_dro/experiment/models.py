"""The trainer's models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import nn

from dist_dro.errors import InputError, require_count

_ACTIVATIONS = {"elu": nn.ELU, "gelu": nn.GELU, "relu": nn.ReLU, "tanh": nn.Tanh}


class Architecture(ABC):
    """A model whose sizes the data set gives."""

    @abstractmethod
    def build(self, inputs: int, outputs: int) -> nn.Module: ...

    def initialised(self, inputs: int, outputs: int, *, seed: int, dtype: torch.dtype) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.build(inputs, outputs).to(dtype)


@dataclass
class MLP(Architecture):
    """A multilayer perceptron, by default the paper's.

    Args:
        hidden: The widths of the hidden layers. With none the model is linear.
        activation: What follows each of them.
    """

    hidden: tuple[int, ...] = (200, 200)
    activation: Literal["elu", "gelu", "relu", "tanh"] = "elu"

    def __post_init__(self) -> None:
        for width in self.hidden:
            require_count("each width in hidden", width)

    def build(self, inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for sizes in pairwise([inputs, *self.hidden, outputs]):
            layers += [nn.Linear(*sizes), _ACTIVATIONS[self.activation]()]
        return nn.Sequential(*layers[:-1])


@dataclass
class LeNet(Architecture):
    """LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, for flat rows of 28 x 28 pixels."""

    def build(self, inputs: int, outputs: int) -> nn.Module:
        if inputs != 28 * 28:
            raise InputError(f"LeNet needs rows of 28 x 28 = 784 pixels, and these have {inputs} values")
        first = nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*first, *second, MLP((120, 84), "relu").build(16 * 5 * 5, outputs))
