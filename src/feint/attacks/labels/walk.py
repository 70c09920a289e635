"""The moves of a walk that stays where the goal is met. It keeps `point`, and the queries `left`, on the state."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from feint.attacks.box import diameter, within
from feint.core.rows import assign, length, spread, unit
from feint.core.run import Run

PROBE_RADIUS = 0.1
"""As a share of the Euclidean distance to the clean input."""
_NOISE_FIRST, _NOISE_IN_ALL = 20, 1000
_START_BISECTIONS = 7
_HALVINGS = 20
_MOMENTUM = 0.7
_GRID_BISECTIONS = 8


def walk(
    run: Run, queries: int, probes: Callable[[int], int], normal: Callable[[Run, Tensor], Tensor]
) -> Iterator[None]:
    """Step along the boundary's `normal`, estimated from a number of `probes` for each row, and return to it."""
    s = run.state
    yield from set_out(run, queries)
    precision = math.ceil(math.log2(math.sqrt(run.x.shape[1:].numel()) / PROBE_RADIUS))
    approach(run, precision)
    s.velocity = torch.zeros_like(run.x)
    for step in itertools.count(1):
        round_off(run, run.live)
        # Keep enough queries to profit from the last estimate.
        counts = (s.left - precision - rounding_cost(run) - 4).clamp_max(probes(step))
        run.finish(counts < 2)
        counts *= run.live
        s.left -= counts
        s.velocity.lerp_(unit(normal(run, counts)), 1 - _MOMENTUM)
        _jump(run, run.threat.steepest(s.velocity), step)
        approach(run, precision)
        yield


def set_out(run: Run, queries: int, preferred: Iterable[Tensor] = ()) -> Iterator[None]:
    """Find a point that meets the goal, and give up on the rows that have none.

    It is the first of `preferred` that does, or else whichever leads nearer of noise and `state.start`.
    """
    s = run.state
    s.left = torch.full((len(run),), queries, device=run.x.device)
    s.point, s.waiting = run.x.clone(), run.live

    def attempt(candidates: Iterable[Tensor], waiting: Tensor) -> Tensor:
        for x in candidates:
            if not (waiting & run.live & (s.left > 0)).any():
                break
            waiting = accept(run, run.threat.on_grid(x, run.x, run.bounds), waiting, probe=False)
        return waiting

    wanting = attempt(preferred, s.waiting)
    s.waiting = attempt(_noise(run, min(_NOISE_FIRST, queries // 4)), wanting)
    if "start" in vars(s):
        approach(run, _START_BISECTIONS, wanting & ~s.waiting)
        noisy = s.point.clone()
        given = wanting & ~attempt([vars(s).pop("start")], wanting)
        approach(run, _START_BISECTIONS, given)
        assign(s.point, ~s.waiting & (run.threat.size(noisy - run.x) < run.threat.size(s.point - run.x)), noisy)
        s.waiting = s.waiting & ~given
    yield
    run.finish(attempt(_noise(run, _NOISE_IN_ALL), vars(s).pop("waiting")))
    yield


def ask(run: Run, x: Tensor, where: Tensor, *, probe: bool) -> Tensor:
    """Whether `x` meets the goal: false for rows that are left out, or have no queries left."""
    where = where & (run.state.left > 0)
    run.state.left.add_(where, alpha=-1)
    return run.decide(x, where=where, probe=probe)


def accept(run: Run, x: Tensor, where: Tensor, *, probe: bool) -> Tensor:
    """Move to `x` where it meets the goal. Returns the rows of `where` that are still waiting."""
    met = ask(run, x, where, probe=probe)
    assign(run.state.point, met, run.threat.confine(x, run.x))
    return where & ~met


def approach(run: Run, steps: int, where: Tensor | None = None) -> None:
    """Go back to the boundary, through the projections on ever smaller balls."""
    change = run.state.point - run.x
    distance = run.threat.size(change)

    def path(share: Tensor) -> Tensor:
        if run.threat.norm == "L2":
            return run.x.addcmul(change, spread(share, change)).clamp_(*run.bounds)
        return within(run, change, share * distance)

    where = run.live if where is None else where
    run.state.point = _bisect(run, path, steps, where, probe=run.threat.levels is not None)


def rounding_cost(run: Run) -> int:
    """The queries that `round_off` makes."""
    return 0 if run.threat.levels is None else _GRID_BISECTIONS


def round_off(run: Run, where: Tensor) -> None:
    """If there is a grid, look for an example on it just beyond the iterate. Rounding the iterate stalls it."""
    if run.threat.levels is None or not where.any():
        return
    change = run.state.point - run.x
    distance = run.threat.size(change).clamp_min(1e-12)
    cell = diameter(run) / (run.threat.levels - 1)

    def path(share: Tensor) -> Tensor:
        radius = (0.9 * distance + share * (0.3 * distance + cell)).clamp_max(run.eps)
        return run.project(run.x.addcmul(change, spread(radius / distance, change)))

    _bisect(run, path, _GRID_BISECTIONS, where, probe=False)


def probe_scale(run: Run, share: float) -> Tensor:
    """For each row, the deviation of noise whose length is `share` of the distance to the clean input."""
    return length(run.state.point - run.x) * (share / math.sqrt(run.x.shape[1:].numel()))


def _noise(run: Run, count: int) -> Iterator[Tensor]:
    """Uniform noise. Many models give all of it one class, so every other draw varies brightness and contrast."""
    low, high = run.bounds
    for draw in range(count):
        noise = run.random.uniform(*run.x.shape[1:])
        if draw % 2:
            contrast, brightness = spread(run.random.fractions(2).T, noise[None])
            noise = 4 * contrast * noise + 4 * brightness - 2
        yield (low + (high - low) * (noise + 1) / 2).clamp_(low, high)


def _bisect(run: Run, path: Callable[[Tensor], Tensor], steps: int, where: Tensor, *, probe: bool) -> Tensor:
    """The first point that meets the goal on a path from 0, where it is not met, to 1."""
    high = run.x.new_ones(len(run))
    for step in range(1, steps + 1):
        middle = high - 0.5**step
        high = middle.where(ask(run, path(middle), where, probe=probe), high)
    return path(high)


def _jump(run: Run, direction: Tensor, step: int) -> None:
    """Step along `direction`, halving the step until the goal is still met."""
    start, waiting = run.state.point.clone(), run.live
    size = spread(run.threat.size(start - run.x) / math.sqrt(step), start)
    for halving in range(_HALVINGS):
        x = start.addcmul(direction, size, value=0.5**halving).clamp_(*run.bounds)
        waiting = accept(run, x, waiting, probe=run.threat.levels is not None)
        if not waiting.any():
            break
