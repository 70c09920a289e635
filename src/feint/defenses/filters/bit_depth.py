"""Fewer bits for each value."""

from collections.abc import Sequence

from torch import Tensor

from feint.core.attack import Attack
from feint.core.precision import widened
from feint.core.threat import Threat
from feint.defenses.base import Defense
from feint.defenses.filters.flips import LevelFlips, LevelSwaps
from feint.defenses.settings import whole


class BitDepth(Defense):
    """Round each value to `bits` bits (Xu et al. 2018, who use 1 for MNIST and 4 or 5 for colour images)."""

    paper = "Xu et al. 2018"

    def __init__(self, bits: int = 4) -> None:
        super().__init__()
        self.bits = whole(self, "bits", bits, 1, 16)

    def forward(self, x: Tensor) -> Tensor:
        steps = 2**self.bits - 1
        return widened(x).mul(steps).round_().div_(steps).to(x.dtype)

    def surrogate(self, x: Tensor) -> Tensor:
        return x

    def attacks(self, threat: Threat) -> Sequence[Attack]:
        return [LevelFlips(self.bits), LevelSwaps(self.bits)]
