"""Threats whose inputs are rendered from parameters."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from feint.core.errors import InputError
from feint.core.imaging.layout import laid_out, upright, upright_shape
from feint.core.precision import to_widest_float
from feint.core.threat import Bounds, Composite, Region


@dataclass(frozen=True)
class Transformation(Composite):
    """The allowed inputs are whatever `render` can return.

    It takes any finite parameters to an allowed input. So an attack hands in parameters, the final check renders
    them itself, and no example can lie outside the threat. Distances are shares of the threat's limits.
    """

    eps: float = field(default=1.0, init=False, repr=False)

    @abstractmethod
    def freedom(self, shape: Sequence[int]) -> int: ...

    @abstractmethod
    def transform(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        """Each row of `x`, channels first, under its parameters, which are first cut to their limits."""

    @abstractmethod
    def describe(self, parameters: Tensor) -> str:
        """What one row of parameters does, in a few words."""

    def extent(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        """Each row's distance, in float64."""
        return to_widest_float(parameters.abs().amax(1).clamp_max(1))

    def render(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        """The example that `parameters` stand for: in the type of `x`, within the bounds, and on the grid."""
        wide = upright(x).to(parameters.dtype)
        example = self.on_grid(self.transform(wide, parameters, bounds), wide, bounds)
        return laid_out(example, x.shape[1:]).to(x.dtype).clamp(*bounds)

    def region(self, x: Tensor, bounds: Bounds) -> Region:
        return Region(x, *(x.new_full((len(x),) + (1,) * (x.ndim - 1), end) for end in bounds))

    def check(self, shape: Sequence[int]) -> None:
        check_images(self.norm, shape)


def check_images(name: str, shape: Sequence[int]) -> None:
    if len(shape) != 3 or min(upright_shape(shape)[1:]) < 2:
        raise InputError(
            f"{name} works on images shaped (channels, height, width), and the model takes samples shaped "
            f"{tuple(shape)}.\nUse a norm ball or, if they are images, give the data that shape and the model a "
            "wrapper if it needs one."
        )
