"""Threats: the set of inputs that an attacker may choose from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import ClassVar, NoReturn, Self

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.precision import move_float64, to_float64
from feint.core.random import Random
from feint.core.rows import assign

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Region:
    """The clean inputs, and the least and greatest value that each of their entries may take."""

    origin: Tensor
    low: Tensor
    high: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(part.index_select(0, rows) for part in (self.origin, self.low, self.high)))


@dataclass(frozen=True)
class Threat(ABC):
    """A ball of radius `eps` around each input, within the model's bounds.

    With no `eps`, an attack looks for the smallest distance. With `levels`, examples lie on that many
    evenly spaced values between the bounds: 256 for 8-bit images. Threats of other shapes are `Composite`.
    """

    eps: float | None = None
    levels: int | None = field(default=None, kw_only=True)

    norm: ClassVar[str]

    def __post_init__(self) -> None:
        if self.eps is None:
            return
        eps = self.eps.item() if isinstance(self.eps, Tensor) and self.eps.numel() == 1 else self.eps
        if not isinstance(eps, Real) or not math.isfinite(eps) or eps < 0:
            raise InputError(f"The budget must be a number from 0 up, such as 8/255, not {self.eps!r}.")
        object.__setattr__(self, "eps", float(eps))

    def __str__(self) -> str:
        return self.norm if self.eps is None else f"{self.norm} {format_budget(self.eps)}"

    @property
    def radius(self) -> float:
        """`eps`, or infinity where there is none."""
        return math.inf if self.eps is None else self.eps

    @property
    def members(self) -> tuple[Threat, ...]:
        """The threats to search one by one: this one, unless it is a union."""
        return (self,)

    @property
    def digital(self) -> Threat:
        """The threat that examples lie within: this one, unless it adds a camera to another."""
        return self

    def check(self, shape: Sequence[int]) -> None:  # noqa: B027
        """Refuse samples of this shape, if it makes no sense on them."""

    def confine(self, x: Tensor, origin: Tensor | float) -> Tensor:
        """`x`, with `origin` in the entries that may not change at all."""
        return x

    def freedom(self, shape: Sequence[int]) -> int:
        """How many parameters an example is rendered from: none, where it speaks for itself."""
        return 0

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def diameter(self, entries: int, bounds: Bounds) -> float:
        """The distance between opposite corners of the input space."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along `gradient`."""

    @abstractmethod
    def noise(self, random: Random, shape: torch.Size) -> Tensor:
        """A draw from the ball of radius 1, for each row: uniform, if the ball is convex."""

    @abstractmethod
    def _shrink(self, x: Tensor, origin: Tensor, radius: float) -> Tensor:
        """Bring `x`, which is inside its region's box, into the ball. It may overwrite `x`."""

    def advance(self, x: Tensor, gradient: Tensor, share: float, region: Region, bounds: Bounds) -> Tensor:
        """The allowed input after a step along `gradient` that makes good use of about `share` of the budget."""
        return self.project(x.add(self.steepest(gradient), alpha=share * self.radius), region, bounds)

    def sample(self, random: Random, region: Region, bounds: Bounds, share: float = 1) -> Tensor:
        """A random change for each row, within `share` of the budget."""
        return self.noise(random, region.origin.shape[1:]).mul_(share * self.radius)

    def region(self, x: Tensor, bounds: Bounds) -> Region:
        reach = self._reach(bounds)
        return Region(x, (x - reach).clamp_(*bounds), (x + reach).clamp_(*bounds))

    def project(self, x: Tensor, region: Region, bounds: Bounds) -> Tensor:
        """An allowed input near `x`, up to rounding and off the grid: the iterate of a search."""
        return self._shrink(torch.clamp(x, region.low, region.high), region.origin, self.radius)

    def on_grid(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        """The allowed `x`, moved to the grid of `levels` and still within the budget."""
        if self.levels is None:
            return x
        start = self._to_steps(origin, bounds).round()
        change = self._round(self._to_steps(x, bounds) - start, self.radius / self._spacing(bounds))
        return (start + change) * (bounds[1] - bounds[0]) / (self.levels - 1) + bounds[0]

    def distance(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        """Each row's distance in float64, or rounded down on a device without it; on a grid, from whole steps."""
        return move_float64(self._compute_exact_distance(x, origin, bounds), x.device)

    def _compute_exact_distance(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        x, origin = to_float64(x), to_float64(origin)
        if self.levels is None:
            return self.size(x - origin)
        steps = self._to_steps(x, bounds).round() - self._to_steps(origin, bounds).round()
        return self._from_steps(self.size(steps), bounds)

    def contains(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        """Whether each row is finite, within the bounds and within the budget, with no tolerance."""
        flat = x.flatten(1)
        inside = (flat.amin(1) >= bounds[0]) & (flat.amax(1) <= bounds[1])
        return inside & (self._compute_exact_distance(x, origin, bounds) <= self.radius).to(x.device)

    def settle(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        """`x` in the type of `origin`, with the budget holding exactly. It only ever moves towards `origin`."""
        device, wide = x.device, to_float64(origin)
        x, origin = x.to(wide.device), origin.to(wide.device)
        point = self.project(to_float64(x), self.region(wide, bounds), bounds)
        if self.levels is not None:
            return self.on_grid(point.to(x.dtype), origin.to(x.dtype), bounds).to(device, origin.dtype)
        # Users measure in their own precision, so leave room for the rounding in their sums.
        point = self._shrink(point, wide, self.radius * (1 - 8 * torch.finfo(x.dtype).eps))
        rounded = point.to(origin.dtype)
        outward = (rounded - wide).abs_() > (point - wide).abs_().clamp_(max=self.radius)
        rounded = torch.where(outward, torch.nextafter(rounded, origin), rounded)
        return self._checked(rounded, origin, bounds).to(device)

    def _checked(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        """`x`, with any row that is not allowed put back to `origin`."""
        assign(x, ~self.contains(x, origin, bounds), origin)
        return x

    def _spacing(self, bounds: Bounds) -> float:
        assert self.levels is not None
        return (bounds[1] - bounds[0]) / (self.levels - 1)

    def _to_steps(self, x: Tensor, bounds: Bounds) -> Tensor:
        return (x - bounds[0]) / self._spacing(bounds)

    def _from_steps(self, size: Tensor, bounds: Bounds) -> Tensor:
        assert self.levels is not None
        return size * (bounds[1] - bounds[0]) / (self.levels - 1)

    def _reach(self, bounds: Bounds) -> float:
        """How far one entry can move."""
        if self.levels is None or self.eps is None:
            return self.radius
        steps = round(self.eps / self._spacing(bounds))
        reach = steps * (bounds[1] - bounds[0]) / (self.levels - 1)
        return reach if reach <= self.eps else reach - self._spacing(bounds)

    def _round(self, change: Tensor, radius: float) -> Tensor:
        """Whole numbers near `change`, with a norm of at most `radius`."""
        return change.round()


class Composite(Threat):
    """A threat that is not one norm ball, and so has no steps or projections to offer."""

    def _not_a_ball(self, *arguments: object) -> NoReturn:
        raise InputError(f"This needs one norm ball, such as Linf(8 / 255), and not {self}. evaluate takes any threat.")

    size = diameter = steepest = noise = _shrink = _not_a_ball  # type: ignore[assignment]


def exact_budget(eps: float) -> str:
    """The budget as people write it, unless that would lose digits."""
    top, _, bottom = (text := format_budget(eps)).partition("/")
    return text if float(top) / float(bottom or 1) == eps else repr(eps)


def format_budget(eps: float) -> str:
    """A budget as people write it: 0.3, or 8/255."""
    steps = round(eps * 255, 2)
    if not math.isclose(round(eps, 4), eps) and steps and math.isclose(steps, eps * 255, rel_tol=1e-7):
        return f"{steps:g}/255"
    return f"{eps:g}"
