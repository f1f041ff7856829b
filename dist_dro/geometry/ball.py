"""The lp ball."""

import math
from dataclasses import dataclass

from torch import Tensor

from dist_dro.geometry.extents import Bounds, Extent, as_bounds, as_scale, describe, require_within
from dist_dro.geometry.frame import Frame
from dist_dro.geometry.norms import norm, require_norm_order
from dist_dro.noise import Noise, to_laplace, to_normal


@dataclass(frozen=True)
class Ball:
    """The offsets u with `||u / radius||_p <= 1`. The norm runs over all values of a row, whatever its shape.

    Args:
        radius: In the units of the model's input. One number, or an array that broadcasts to a row, in which
            0 marks a feature that may not move.
        p: Any number from 1 to infinity.
        bounds: (lower, upper), each a number or such an array, that no point may pass. Samples are uniform on
            the part of an l-infinity ball within them; those of other balls are clipped to them.
    """

    radius: Extent
    p: float = math.inf
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        require_norm_order(self.p)
        object.__setattr__(self, "radius", as_scale("radius", self.radius))
        object.__setattr__(self, "bounds", as_bounds(self.bounds))

    def __str__(self) -> str:
        return f"l{self.p:g} ball of radius {describe(self.radius)}"

    def check(self, x: Tensor) -> None:
        """Refuse rows that its radius or its bounds do not fit."""
        require_within(self.bounds, x)
        self.frame(x[:1])

    def frame(self, x: Tensor) -> Frame:
        frame = Frame.around(x, self.radius, self.bounds)
        return frame.fitted() if self.p == math.inf else frame

    def draw(self, noise: Noise, size: int, cube: Tensor | None = None) -> Tensor:
        """One uniform point of the unit ball for each source: `[*noise.keys.shape, size]`.

        It is made from a uniform point of `(-1, 1)^(size + 1)`, which `cube` may give.
        """
        if self.p == math.inf:
            return noise.signed(size) if cube is None else cube[..., :size]
        cube = noise.at(0).signed(size + 1) if cube is None else cube
        # A density that depends on the norm alone gives the direction; the volume within r grows as r^size.
        direction = self._generalised_normal(cube[..., :size], noise)
        return direction * (((cube[..., size:] + 1) / 2).pow_(1 / size) / norm(direction, self.p))

    def _generalised_normal(self, cube: Tensor, noise: Noise) -> Tensor:
        """Density proportional to exp(-|t|^p), up to a scale."""
        if self.p in (1, 2):
            return to_laplace(cube) if self.p == 1 else to_normal(cube)
        return cube * noise.at(1).gamma(cube.shape[-1], 1 + 1 / self.p).pow_(1 / self.p)
