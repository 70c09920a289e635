"""A norm ball around an input of other contrast and brightness."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor

from feint.core.errors import InputError
from feint.core.numbers import keep_number
from feint.core.precision import widened
from feint.core.threat import Bounds, Composite, Threat
from feint.core.threats.transformation import Transformation

_EXAMPLE = "BlindSpot(Linf(0.3), scale=0.8, shift=0.1)"


@dataclass(frozen=True)
class BlindSpot(Transformation):
    """Values are scaled about the middle of their range and shifted, and then attacked within `ball`.

    From Huan Zhang et al. 2019. `shift` is a share of the range. For the paper's stricter figure, multiply the
    ball's budget by `scale`. The parameters are the example itself, and distances are the ball's.
    """

    norm = "BlindSpot"

    ball: Threat
    scale: float = 0.8
    shift: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.ball, Threat) or isinstance(self.ball, Composite) or not self.ball.eps:
            raise InputError(f"A blind spot takes a norm ball with a budget above 0, as in {_EXAMPLE}.")
        keep_number(self, "scale", 0.01, 10)
        keep_number(self, "shift", -1, 1)
        levels = self.levels or self.ball.levels
        for name, value in (("eps", self.ball.eps), ("levels", levels), ("ball", replace(self.ball, levels=levels))):
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return f"{self.ball} after scale {self.scale:g} and shift {self.shift:g}"

    def check(self, shape: Sequence[int]) -> None:
        self.ball.check(shape)

    def freedom(self, shape: Sequence[int]) -> int:
        return prod(shape)

    def centre(self, x: Tensor, bounds: Bounds) -> Tensor:
        """The inputs, scaled and shifted."""
        low, high = bounds
        offset = (1 - self.scale) * (low + high) / 2 + self.shift * (high - low)
        wide = widened(x)
        return self.on_grid((wide * self.scale + offset).clamp(low, high), wide, bounds).to(x.dtype)

    def transform(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        return self.ball.settle(parameters.view(x.shape), self.centre(x, bounds), bounds)

    def render(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        return self.transform(x, parameters, bounds)  # only the ball knows which way to round

    def extent(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        return self.ball.distance(self.render(x, parameters, bounds), self.centre(x, bounds), bounds)

    def describe(self, parameters: Tensor) -> str:
        return f"{self.ball.norm} after scale {self.scale:g}, shift {self.shift:g}"
