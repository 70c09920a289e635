"""The Square attack."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from feint.attacks.movable import movable
from feint.attacks.scores.windows import Windows
from feint.core.attack import Attack
from feint.core.losses import LOSSES, Loss
from feint.core.rows import assign
from feint.core.run import Run

_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""The shares of the schedule after which a square's area halves."""
_SCHEDULE = 10_000
_MOST_STRETCH = {"Linf": 3, "L2": 6, "L1": 4}
"""How many times as long as the queries the schedule may be."""
_TILES = 5
_TINY = 1e-20
_L1_OVERSHOOT = 3
"""In L1 a new dipole is this much too heavy, so that the projection leaves a sparse change."""


@dataclass(frozen=True)
class Square(Attack):
    """Random search that changes one square at a time, for one query a step (Andriushchenko et al. 2020).

    `queries` and `fraction`, the share of the input that the first squares cover, are AutoAttack's. It sets
    out from `run.state.start` where the caller gives one; a good start calls for a small `fraction`.

    The squares shrink on AutoAttack's schedule of 10,000 queries, which is compressed for far smaller budgets
    and stretched for larger ones. In L1 it is the version of Croce and Hein 2021.

    Unlike the authors' code, each row draws its own squares, they reach the last row and column, and they
    are boxes in however many dimensions the input has.
    """

    access = "scores"
    norms = ("Linf", "L2", "L1")
    paper = "Andriushchenko et al. 2020"

    queries: int = 5000
    fraction: float = 0.8
    loss: str = "margin"

    def search(self, run: Run) -> Iterator[None]:
        s, loss = run.state, LOSSES[self.loss]
        massed = run.threat.norm != "Linf"
        first, advance = (_tiles, _move_mass) if massed else (_stripes, _repaint)
        start = vars(s).pop("start", None)
        s.point = run.project(first(run) if start is None else start).contiguous()
        s.value = run.measure(s.point, loss)
        yield
        free = movable(run)
        sizes = [Windows(run.x, self.fraction / 2**k, centred=massed, movable=free) for k in range(len(_HALVINGS) + 1)]
        schedule = min(max(_SCHEDULE, self.queries), _MOST_STRETCH[run.threat.norm] * self.queries)
        for query in range(1, self.queries):
            advance(run, sizes[bisect_left(_HALVINGS, query / schedule)], loss)
            yield


def _improves(run: Run, x: Tensor, loss: Loss) -> Tensor:
    value = run.measure(x, loss)
    better = value > run.state.value
    run.state.value = value.where(better, run.state.value)
    return better


def _stripes(run: Run) -> Tensor:
    """A corner of the box that varies only by channel and along the last axis."""
    shape = [size if axis in (1, run.x.ndim - 1) else 1 for axis, size in enumerate(run.x.shape)]
    return run.region.high.where(run.random.signs(*shape[1:]) > 0, run.region.low)


def _repaint(run: Run, windows: Windows, loss: Loss) -> None:
    """Send each channel of one square to its lowest or highest values."""
    at, point = windows.draw(run.random), run.state.point.flatten(1)
    old, low, high = (
        windows.by_channel(values.flatten(1).gather(1, at)) for values in (point, run.region.low, run.region.high)
    )
    up = run.random.fractions(windows.channels, 1).round_()
    # Where the draw would change nothing, its opposite does.
    same = low.lerp(high, up).sub_(old).abs_().amax((1, 2), keepdim=True) == 0
    new = low.lerp_(high, (1 - up).where(same, up))
    # Painting in place and undoing it touches only the square.
    point.scatter_(1, at, new.flatten(1))
    better = _improves(run, run.state.point, loss)
    point.scatter_(1, at, old.lerp_(new, better.to(old.dtype)[:, None, None]).flatten(1))


def _tiles(run: Run) -> Tensor:
    """A grid of dipoles with random signs, on the surface of the ball."""
    windows = Windows(run.x, 1)
    change = run.x.new_zeros(len(run), windows.channels, *windows.extent)
    sides = tuple(max(size // _TILES, 1) for size in windows.extent)
    counts = [max(size // side, 1) for size, side in zip(windows.extent, sides, strict=True)]
    dipoles = _dipoles(sides, _power(run), run.x.device, run.x.dtype)
    tiles = dipoles[run.random.integers(len(dipoles), 1, *counts)].unflatten(-1, sides)
    tiles = tiles * run.random.signs(windows.channels, *counts, *(1,) * len(sides))
    paired = [2 + axis + half for axis in range(len(sides)) for half in (0, len(sides))]
    covered = [count * side for count, side in zip(counts, sides, strict=True)]
    middle = [slice((size - n) // 2, (size + n) // 2) for size, n in zip(windows.extent, covered, strict=True)]
    grid = tiles.permute(0, 1, *paired).reshape(*change.shape[:2], *covered)
    change[(slice(None), slice(None), *middle)] = grid
    change = normalize(run.threat.confine(change.view_as(run.x), 0).flatten(1), _power(run), eps=_TINY).view_as(run.x)
    return run.x.add(change, alpha=run.eps * (_L1_OVERSHOOT if _power(run) == 1 else 1))


def _power(run: Run) -> int:
    return 1 if run.threat.norm == "L1" else 2


def _move_mass(run: Run, windows: Windows, loss: Loss) -> None:
    """Empty one square, and spend what it held, and what the bounds cut off, on a dipole in another."""
    into, out_of = windows.draw(run.random), windows.draw(run.random)
    change, power = (run.state.point - run.x).flatten(1), _power(run)

    def held(at: Tensor) -> Tensor:
        return windows.by_channel(change.gather(1, at))

    def weight(values: Tensor) -> Tensor:
        return values.abs().sum(-1, keepdim=True) if power == 1 else values.norm(dim=-1, keepdim=True).square_()

    def scaled(values: Tensor) -> Tensor:
        return values / weight(values).pow_(1 / power).clamp_min_(_TINY)

    unused = (run.eps**power - weight(change)).clamp_min_(0)[:, None] / windows.channels
    old, freed = held(into), weight(held(out_of))
    change.scatter_(1, out_of, 0)
    mass = unused + freed + weight(held(into))

    if run.x.ndim == 2:  # neighbouring features have nothing in common
        pattern = scaled(run.random.normal(*old.shape[1:]))
    else:
        dipoles = _dipoles(tuple(windows.sides), power, old.device, old.dtype)
        pattern = dipoles[run.random.integers(len(dipoles), 1)] * run.random.signs(windows.channels, 1)
    if windows.movable is not None:
        pattern = scaled(pattern * windows.by_channel(windows.movable.take(into)))
    new = scaled(scaled(old) + pattern) * (mass * _L1_OVERSHOOT if power == 1 else mass.sqrt())
    candidate = change.scatter_(1, into, new.flatten(1)).view_as(run.x).add_(run.x)
    # In L2 the length is already right, and the bounds only shorten it.
    candidate = run.project(candidate) if power == 1 else candidate.clamp_(*run.bounds)
    assign(run.state.point, _improves(run, candidate, loss), candidate)


@lru_cache(maxsize=64)
def _dipoles(sides: tuple[int, ...], power: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """For each axis, a peak beside a trough along it: flattened, and of length 1."""
    dipoles = []
    for axis in [axis for axis, side in enumerate(sides) if side > 1] or [0]:
        half = sides[axis] // 2
        peak, trough = ((*sides[:axis], n, *sides[axis + 1 :]) for n in (half, sides[axis] - half))
        dipoles.append(torch.cat([_peak(peak, power), -_peak(trough, power)], axis).flatten())
    return normalize(torch.stack(dipoles), power).to(device, dtype)


def _peak(sides: tuple[int, ...], power: int) -> Tensor:
    """Nested boxes around the centre, the k-th of height 1 / k^2 (in L1, 1 / k^4), summed and scaled to length 1."""
    offsets = torch.meshgrid([(torch.arange(side) - side // 2).abs() for side in sides], indexing="ij")
    heights = torch.arange(max(sides) // 2 + 1, 0, -1).double().pow(-4 / power).cumsum(0).flip(0)
    peak = heights[torch.stack(offsets).amax(0)]
    return peak / peak.norm(power)
