"""The inputs that a proof is about."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from feint.core.precision import to_float64

_ROUNDS = 3
_SPARE = 16


@dataclass(frozen=True)
class Box:
    """For each row, the flat inputs from `low` to `high`."""

    low: Tensor
    high: Tensor

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.low[rows], self.high[rows])

    def to_float64(self) -> Self:
        return type(self)(*(to_float64(getattr(self, field.name)) for field in fields(self)))

    def along(self, entries: slice) -> Self:
        """Its shadow on some of the entries."""
        return type(self)(self.low[:, entries], self.high[:, entries])

    def within(self, low: Tensor, high: Tensor) -> Self:
        """Parts of a region that has one row."""
        return type(self)(low, high)

    @cached_property
    def centre(self) -> Tensor:
        return (self.low + self.high) / 2

    @cached_property
    def reach(self) -> Tensor:
        """How far each entry can be from the centre."""
        return (self.high - self.centre).maximum(self.centre - self.low)

    def least(self, slopes: Tensor) -> Tensor:
        """A lower bound on `slopes @ (x - centre)`, for slopes shaped (rows, count, entries)."""
        return -(self.reach[:, None] @ slopes.abs().mT)[:, 0]

    def lowest(self, slopes: Tensor) -> Tensor:
        """The `x - centre` at which that bound is reached, or nearly."""
        return slopes.sign().mul_(-self.reach[:, None])

    def extreme(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`least` and `lowest` for a region of one row, and slopes shaped (entries, count), which it overwrites."""
        x = columns.sign().mul_(-self.reach.T)
        return columns.mul_(x).sum(0), x

    def project(self, x: Tensor) -> Tensor:
        """Inputs near `x` that are in the region, up to rounding."""
        return x.clamp(self.low, self.high)


@dataclass(frozen=True)
class Ball(Box):
    """Those inputs of the box that are within `radius`, shaped (rows, 1), of `origin` in L2."""

    origin: Tensor
    radius: Tensor

    power: ClassVar[int] = 2

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.low[rows], self.high[rows], self.origin[rows], self.radius[rows])

    def along(self, entries: slice) -> Self:
        return type(self)(self.low[:, entries], self.high[:, entries], self.origin[:, entries], self.radius)

    def within(self, low: Tensor, high: Tensor) -> Self:
        return type(self)(low, high, self.origin.expand_as(low), self.radius.expand(len(low), 1))

    @cached_property
    def centre(self) -> Tensor:
        return self.origin

    def least(self, slopes: Tensor) -> Tensor:
        return self._bound(slopes, *self._step(slopes))

    def extreme(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        slopes = columns.T[None].contiguous()
        step, multiplier = self._step(slopes)
        return self._bound(slopes, step, multiplier)[0], step[0].T

    def lowest(self, slopes: Tensor) -> Tensor:
        return self._step(slopes)[0]

    def project(self, x: Tensor) -> Tensor:
        change = super().project(x) - self.origin
        size = change.norm(self.power, 1, keepdim=True).clamp_min(1e-30)
        return self.origin + change * (self.radius / size).clamp_max(1)

    def _bound(self, slopes: Tensor, step: Tensor, multiplier: Tensor) -> Tensor:
        """The Lagrangian of the ball's constraint. Any multiplier gives a sound bound, at the step that is least."""
        excess = (step.square() if self.power == 2 else step.abs()).sum(2) - self.radius**self.power
        return (slopes * step).sum(2) + excess * multiplier[..., 0]

    @cached_property
    def _limits(self) -> tuple[Tensor, Tensor]:
        return (self.low - self.origin)[:, None], (self.high - self.origin)[:, None]

    @torch.no_grad()
    def _step(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """A step down the slopes, cut off by the box, whose length is tuned to end on the sphere."""
        radius = self.radius.clamp_min(1e-12)[:, None]
        length = radius / slopes.norm(dim=2, keepdim=True).clamp_min(1e-15)
        for _ in range(_ROUNDS):
            size = (slopes * -length).clamp_(*self._limits).norm(dim=2, keepdim=True)
            length = length * (radius / size.clamp_min(radius / 8))
        return (slopes * -length).clamp_(*self._limits), 0.5 / length


class Diamond(Ball):
    """The same in L1. It lies within the L2 ball of its radius, so what is proved of that one holds for it."""

    power = 1

    @torch.no_grad()
    def _step(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The steepest entries move as far as the box allows, and the multiplier is the slope of the last."""
        down, up = self._limits
        rooms, radius = up.where(slopes < 0, -down).relu_(), self.radius[:, None]
        worth = slopes.abs().mul_(rooms > 0)
        needed = (radius / (up - down).amax(2, keepdim=True)).nan_to_num(0, 0).max().clamp_max(slopes.shape[2])
        steepest, entries = worth.topk(min(slopes.shape[2], _SPARE + 4 * int(needed)))
        whole = (rooms.gather(2, entries).cumsum(2) < radius).sum(2, keepdim=True)
        rest = steepest[..., -1:] * (entries.shape[2] < slopes.shape[2])
        multiplier = torch.cat([steepest, rest], 2).gather(2, whole)
        moved, tied = rooms * (worth > multiplier), rooms * (worth == multiplier)
        share = (radius - moved.sum(2, keepdim=True)) / tied.sum(2, keepdim=True).clamp_min(1e-30)
        return moved.addcmul_(tied, share.clamp_(0, 1)).mul_(-slopes.sign()).clamp_(down, up), multiplier
