"""The norm balls."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.imaging.layout import channels_last
from feint.core.masks import Ball
from feint.core.precision import to_float64
from feint.core.random import Random
from feint.core.rows import length, piecewise, spread, unit
from feint.core.threat import Bounds, Region, Threat

_BISECTIONS = 10


class Linf(Ball):
    """Every entry may change by up to `eps`."""

    norm = "Linf"

    def size(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).amax(1)

    def diameter(self, entries: int, bounds: Bounds) -> float:
        return bounds[1] - bounds[0]

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def noise(self, random: Random, shape: torch.Size) -> Tensor:
        return random.uniform(*shape)

    def _box(self, x: Tensor, bounds: Bounds) -> Region:
        """The widest box whose faces are within the budget exactly, so that the final check moves nothing.

        On a model that rounds down to 8 bits, the last place of a float decides a whole grey level.
        """
        if self.levels is not None or self.eps is None:
            return super()._box(x, bounds)
        eps = self._radius_in(x.dtype)
        low = piecewise(lambda x: _furthest(x.neg(), eps).neg_().clamp_(*bounds), x)
        return Region(x, low, piecewise(lambda x: _furthest(x, eps).clamp_(*bounds), x))

    def _radius_in(self, dtype: torch.dtype) -> float:
        """The radius, rounded down to this type."""
        reach = torch.tensor(self.radius, dtype=dtype)
        return float(reach if float(reach) <= self.radius else reach.nextafter(torch.zeros_like(reach)))

    def settle(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        if self.levels is not None or x.dtype != origin.dtype:
            return super().settle(x, origin, bounds)
        # A search keeps to the box, and to see that it did costs less than to make the box again.
        if x.is_cpu and self.eps and replace(self, eps=self._radius_in(x.dtype)).contains(x, origin, bounds).all():
            return x.clone()
        return self._checked(self.project(x, self.region(origin, bounds), bounds), origin, bounds)

    def _shrink(self, x: Tensor, origin: Tensor, radius: float) -> Tensor:
        return x


class L2(Ball):
    """The change has a Euclidean length of up to `eps`."""

    norm = "L2"

    def size(self, change: Tensor) -> Tensor:
        return length(change)

    def diameter(self, entries: int, bounds: Bounds) -> float:
        return (bounds[1] - bounds[0]) * math.sqrt(entries)

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def noise(self, random: Random, shape: torch.Size) -> Tensor:
        direction = unit(random.normal(*shape))
        return direction * spread(random.fractions() ** (1 / shape.numel()), direction)

    def _shrink(self, x: Tensor, origin: Tensor, radius: float) -> Tensor:
        return _scaled_into(self, x, origin, radius)

    def _round(self, change: Tensor, radius: float) -> Tensor:
        return _round_within(change, radius, 2)


class L1(Ball):
    """The changes to all entries sum to at most `eps`."""

    norm = "L1"

    def size(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).sum(1)

    def diameter(self, entries: int, bounds: Bounds) -> float:
        return (bounds[1] - bounds[0]) * entries

    def steepest(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        top = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter_(1, top, flat.gather(1, top).sign()).view_as(gradient)

    def advance(self, x: Tensor, gradient: Tensor, share: float, region: Region, bounds: Bounds) -> Tensor:
        # The steepest step moves one entry, which the bounds stop short. Here the projection picks the entries.
        size = 2 * share * math.sqrt(self.radius * (bounds[1] - bounds[0]))
        return self.project(x.add(unit(gradient), alpha=size), region, bounds)

    def noise(self, random: Random, shape: torch.Size) -> Tensor:
        direction = random.uniform(*shape)
        direction = direction.abs().clamp_min_(1e-9).log_().copysign_(direction)
        return direction * spread(random.fractions() ** (1 / shape.numel()) / self.size(direction), direction)

    def project(self, x: Tensor, region: Region, bounds: Bounds) -> Tensor:
        """The nearest point of the ball that is within the bounds (Croce and Hein 2021), found with no sort."""
        inside = torch.clamp(x, region.low, region.high)
        if math.isinf(self.radius):
            return inside
        change = x - region.origin
        room, wanted = inside.sub_(region.origin).abs_().flatten(1), change.abs().flatten(1)
        zero = room.new_zeros(())

        def shrunk(threshold: Tensor) -> Tensor:
            return (wanted - threshold).clamp_(zero, room)

        # Every entry gives up the same amount, and bisection finds how much.
        low, width = torch.zeros_like(room[:, :1]), (wanted * room.sign()).amax(1, keepdim=True)
        for _ in range(_BISECTIONS):
            width = width / 2
            low = low.addcmul(width, shrunk(low + width).sum(1, keepdim=True) > self.radius)
        more, less = shrunk(low), shrunk(low + width)
        most, least = more.sum(1, keepdim=True), less.sum(1, keepdim=True)
        share = ((self.radius - least) / (most - least)).nan_to_num_(1, 1, 0).clamp_(0, 1)
        return less.lerp_(more, share).view_as(x).copysign_(change).add_(region.origin).clamp_(*bounds)

    def _shrink(self, x: Tensor, origin: Tensor, radius: float) -> Tensor:
        return _scaled_into(self, x, origin, radius)

    def _round(self, change: Tensor, radius: float) -> Tensor:
        return _round_within(change, radius, 1)


class L0(Ball):
    """Up to `eps` entries may change, by any amount. A colour pixel is three entries; see `Pixels`."""

    norm = "L0"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps != round(self.eps):
            raise InputError(f"The budget in {self.norm} is a count, such as 10, not {self.eps:g}.")

    def units(self, x: Tensor) -> Tensor:
        """`x` shaped (rows, entries that count as one, units)."""
        return x.flatten(1)[:, None]

    def merge_units(self, units: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `units`, for a batch of this `shape`."""
        return units.reshape(shape)

    def size(self, change: Tensor) -> Tensor:
        units = self.units(change).abs()
        return (units[:, 0] if units.shape[1] == 1 else units.amax(1)).sign_().sum(1)

    def diameter(self, entries: int, bounds: Bounds) -> float:
        return entries

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.largest(gradient, 1).sign_()

    def advance(self, x: Tensor, gradient: Tensor, share: float, region: Region, bounds: Bounds) -> Tensor:
        """The allowed input that is best along `gradient`. There are no short steps here: average the gradients."""
        ends = region.high.where(gradient > 0, region.low)
        worth = ((ends - region.origin) * gradient).sqrt_()
        return ends.where(self.largest(worth, round(self.radius)) > 0, region.origin)

    def noise(self, random: Random, shape: torch.Size) -> Tensor:
        return self.steepest(random.uniform(*shape))

    def sample(self, random: Random, region: Region, bounds: Bounds, share: float = 1) -> Tensor:
        origin = region.origin
        chosen = self.largest(random.uniform(*origin.shape[1:]), math.ceil(share * self.radius))
        return (region.high.where(chosen > 0, region.low) - origin).mul_(chosen != 0)

    def largest(self, change: Tensor, count: int) -> Tensor:
        """`change`, with all but its `count` largest units set to zero."""
        units = self.units(change)
        top = units.square().sum(1, keepdim=True).topk(min(count, units.shape[2]), sorted=False).indices
        top = top.expand(-1, units.shape[1], -1)
        return self.merge_units(torch.zeros_like(units).scatter_(2, top, units.gather(2, top)), change.shape)

    def _shrink(self, x: Tensor, origin: Tensor, radius: float) -> Tensor:
        return x if math.isinf(radius) else x.where(self.largest(x - origin, round(radius)) != 0, origin)

    def _reach(self, bounds: Bounds) -> float:
        return math.inf

    def _from_steps(self, size: Tensor, bounds: Bounds) -> Tensor:
        return size


class Pixels(L0):
    """Up to `eps` pixels may change, in all their channels, by any amount. Samples shaped (H, W) have one channel."""

    norm = "Pixels"

    def units(self, x: Tensor) -> Tensor:
        if _has_channels_last(x.shape):
            return x.flatten(1, 2).mT
        return x.flatten(2) if x.ndim > 3 else super().units(x)

    def merge_units(self, units: Tensor, shape: Sequence[int]) -> Tensor:
        return (units.mT if _has_channels_last(shape) else units).reshape(shape)


THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "l1": L1, "l0": L0, "pixels": Pixels}


def _has_channels_last(batch_shape: Sequence[int]) -> bool:
    return len(batch_shape) == 4 and channels_last(batch_shape[1:])


def _furthest(x: Tensor, eps: float) -> Tensor:
    """`x + eps`, rounded down."""
    end = x + eps
    # One of these two differences is exact, and neither can err above zero.
    over = (end - x).sub_(eps).clamp_min_((end - eps).sub_(x)).sign_().relu_()
    return end.addcmul_(over, end.abs(), value=-0.6 * torch.finfo(x.dtype).eps)


def _scaled_into(threat: Threat, x: Tensor, origin: Tensor, radius: float) -> Tensor:
    if math.isinf(radius):
        return x
    change = x.sub_(origin)
    scale = (radius / threat.size(change).clamp_min(torch.finfo(x.dtype).tiny)).clamp_(max=1)
    return torch.addcmul(origin, change, spread(scale, change))


def _round_within(change: Tensor, radius: float, power: int) -> Tensor:
    """Round towards zero, then spend what is left of the budget on the entries that lost most."""
    if math.isinf(radius):
        return change.round()
    size = change.abs().flatten(1)
    floor = size.floor()
    loss, order = (size - floor).sort(dim=1, descending=True, stable=True)
    left = radius**power * (1 - 1e-9) - to_float64(floor).pow(power).sum(1, keepdim=True)
    before = to_float64(floor.gather(1, order))
    raised = (((before + 1) ** power - before**power).cumsum(1) <= left).to(loss.device) & (loss > 1e-3)
    return floor.scatter_add_(1, order, raised.to(floor.dtype)).view_as(change).copysign(change)
