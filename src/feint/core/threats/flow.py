"""Flow fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from feint.core.imaging.sampling import axes, cut, sample
from feint.core.numbers import keep_number
from feint.core.threat import Bounds
from feint.core.threats.transformation import Transformation


@dataclass(frozen=True)
class Flow(Transformation):
    """Each pixel takes its value from up to `shift` pixels away along each axis (Xiao et al. 2018).

    Sampling is bilinear, and stops at the edge. The paper penalises rough flows and sets no limit. A threat needs
    one, and allows every flow within it, smooth or not. The parameters are the field of moves down and then the
    field of moves to the right, as shares of `shift`.
    """

    norm = "Flow"

    shift: float = 0.5

    def __post_init__(self) -> None:
        keep_number(self, "shift", 0, 10_000)

    def __str__(self) -> str:
        return f"Flow {self.shift:g} px"

    def freedom(self, shape: Sequence[int]) -> int:
        return 2 * shape[1] * shape[2]

    def transform(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        down, right = cut(parameters, -1, 1).unflatten(1, (2, *x.shape[2:])).unbind(1)
        rows, columns = axes(x.shape[2], x.shape[3], x)
        return sample(x, rows.add(down, alpha=self.shift), columns.add(right, alpha=self.shift), "border")

    def describe(self, parameters: Tensor) -> str:
        return f"flow of up to {self.shift * min(float(parameters.abs().max()), 1):.3g} px"
