"""Rotation and translation."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from feint.core.errors import InputError
from feint.core.imaging.layout import upright_shape
from feint.core.imaging.sampling import axes, sample, sources
from feint.core.numbers import keep_number
from feint.core.threat import Bounds
from feint.core.threats.transformation import Transformation


@dataclass(frozen=True)
class Rotation(Transformation):
    """A turn of up to `degrees` about the centre, then a move of up to `shift` pixels along each axis.

    The defaults are those of Engstrom et al. 2019 for MNIST and CIFAR-10. Sampling is bilinear, and what comes into
    view has the value of the low bound. The parameters are the turn anticlockwise, the move down and the move to
    the right, as shares of their limits.
    """

    norm = "Rotation"

    degrees: float = 30.0
    shift: float = 3.0

    def __post_init__(self) -> None:
        keep_number(self, "degrees", 0, 180)
        keep_number(self, "shift", 0, 10_000)

    def __str__(self) -> str:
        return f"Rotation {self.degrees:g} deg, {self.shift:g} px"

    def check(self, shape: Sequence[int]) -> None:
        super().check(shape)
        if self.shift >= min(upright_shape(shape)[1:]):
            raise InputError(f"A shift of {self.shift:g} pixels moves the whole image out of view. Use a smaller one.")

    def freedom(self, shape: Sequence[int]) -> int:
        return 3

    def transform(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        turn, down, right = parameters.clamp(-1, 1).unbind(1)
        rows, columns = axes(x.shape[2], x.shape[3], x)
        at = sources(
            rows - self.shift * down[:, None, None], columns - self.shift * right[:, None, None], self.degrees * turn
        )
        return sample(x, *at) if bounds[0] == 0 else sample(x - bounds[0], *at) + bounds[0]

    def describe(self, parameters: Tensor) -> str:
        turn, down, right = parameters.clamp(-1, 1).tolist()
        return (
            f"turn {self.degrees * turn + 0:.4g}, down {self.shift * down + 0:.3g}, right {self.shift * right + 0:.3g}"
        )
