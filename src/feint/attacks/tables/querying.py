"""The search by queries. Its moves change whole features, so it works where scores are flat between steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch

from feint.attacks.tables.space import Space
from feint.core.random import Random

Judge = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From some rows and points shaped (rows, probes, variables), the gains and whether they meet the goal."""

_STARTS, _LINE, _MUTANTS, _NOISE, _MOST_PROBES = 12, 10, 16, 48, 128
_PATIENCE, _BUYS = 3, 8
_BLENDS = np.array([1, 0.6, 0.3, 0.15, 0.05])[:, None]


@dataclass
class Walk:
    """One entry for each row. Points have an axis of 1 for the probes."""

    row: np.ndarray
    origin: np.ndarray
    best: np.ndarray
    """The nearest point that meets the goal."""
    distance: np.ndarray
    point: np.ndarray
    """The point of most gain within `radius` since the last restart."""
    gain: np.ndarray
    radius: np.ndarray
    stale: np.ndarray
    normal: np.ndarray
    """The estimate of the boundary's normal at `best`."""
    spent: np.ndarray
    failed: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    def __setitem__(self, rows: np.ndarray, other: Walk) -> None:
        for column in fields(self):
            getattr(self, column.name)[rows] = getattr(other, column.name)


class Querying:
    """Two walks that feed each other: one climbs the gain within a radius, and one brings an example nearer."""

    def __init__(self, space: Space, judge: Judge, budget: float, reach: float) -> None:
        """`reach` is a typical distance between samples."""
        self.space, self._judge, self._budget, self._reach = space, judge, budget, reach
        self._free = np.flatnonzero(space.scale > 0)
        self._real = (space.scale > 0) & ~space.categorical

    def run(self, origin: np.ndarray, starts: np.ndarray, keys: np.ndarray, queries: int) -> Walk:
        """`starts` is shaped (rows, any, variables), with the likeliest to meet the goal first."""
        count, origin = len(origin), origin[:, None]
        far, zero = np.full(count, math.inf), np.zeros(count, int)
        radius = np.full(count, self._reach if self._budget == math.inf else self._budget)
        done = Walk(np.arange(count), origin, origin, far, origin, -far, radius, zero, 0 * origin, zero, zero > 0)
        done = done[done.row]
        self._walk, self._queries, self._random = done[done.row], queries, Random(keys, torch.device("cpu"))
        self._starts = starts
        steps = [self._set_out, self._close_in] if len(self._free) else []
        while steps:
            steps.pop(0)()
            walk = self._walk
            going = (
                ~walk.failed & (walk.spent < queries) & ~(np.isfinite(walk.distance) & (walk.distance <= self._goal))
            )
            done[walk.row] = walk
            if not going.any():
                break
            self._walk, self._random.keys = walk[going], self._random.keys[going]
            self._random.advance()
            steps = steps or self._round()
        return done

    def _round(self) -> list[Callable[[], None]]:
        """In Linf all changes within the radius are free, so there is nothing to trade."""
        second = [self._climb] if self.space.power == math.inf else [self._trade, self._pull_back, self._trade]
        return [self._climb, *second, self._pull_back, self._slide, self._close_in, self._restart]

    @property
    def _goal(self) -> float:
        return 0 if self._budget == math.inf else self._budget

    def _draw(self, *shape: int) -> np.ndarray:
        return self._random.fractions(*shape).double().numpy()

    def _ask(self, points: np.ndarray, where: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Query valid points for the rows of a mask, as far as their queries go, and keep what is best."""
        walk, space, probes = self._walk, self.space, points.shape[1]
        asked = ~walk.failed & (walk.spent < self._queries) & (True if where is None else where)
        fits = asked & (walk.spent + probes <= self._queries)
        gain, met = np.full(points.shape[:2], -math.inf), np.zeros(points.shape[:2], bool)
        if fits.any():
            gain[fits], met[fits] = self._judge(walk.row[fits], points[fits])
        for at in np.flatnonzero(asked & ~fits):
            left = slice(self._queries - walk.spent[at])
            gain[at, left], met[at, left] = self._judge(walk.row[at, None], points[None, at, left])
        walk.spent = np.minimum(walk.spent + probes * asked, self._queries)
        change, rows = space.change(points, walk.origin), np.arange(len(points))
        size = space.size(change)
        # A failure beyond the budget says nothing about the sample.
        walk.failed |= (np.isnan(gain) & (size <= np.minimum(self._budget, walk.distance)[:, None])).any(1)
        gain = np.where(np.isnan(gain), -math.inf, gain)

        # Of equally near examples, the one that changes least elsewhere leaves most room.
        rank = np.where(met, size + 1e-9 * np.abs(change).sum(-1), math.inf)
        top, known = rank.argmin(1), walk.distance + 1e-9 * np.abs(space.change(walk.best, walk.origin)).sum((1, 2))
        nearer = (rank[rows, top] < known) & (size[rows, top] <= walk.distance)
        walk.best[nearer, 0], walk.distance[nearer] = points[rows, top][nearer], size[rows, top][nearer]
        inside = np.where(size <= walk.radius[:, None], gain, -math.inf)
        top = inside.argmax(1)
        moves = (inside[rows, top] >= walk.gain) & (inside[rows, top] > -math.inf)
        walk.stale[moves & (inside[rows, top] > walk.gain + 1e-3 * np.abs(walk.gain.clip(-1e30)))] = 0
        walk.point[moves, 0], walk.gain[moves] = points[rows, top][moves], inside[rows, top][moves]
        return gain, met

    def _within(self, points: np.ndarray, radius: np.ndarray | None = None) -> np.ndarray:
        walk = self._walk
        return self.space.settle(points, walk.origin, walk.radius[:, None, None] if radius is None else radius)

    def _fresh(self, probes: int, radius: np.ndarray) -> np.ndarray:
        """Values for all variables, each of them alone within `radius` of the origin: mostly at its ends."""
        space, draw = self.space, self._draw(probes, len(self.space))
        points = self._walk.origin + (4 * draw - 2).clip(-1, 1) * radius * space.scale
        for variable, options in space.options.items():
            points[..., variable] = (draw[..., variable] * len(options)) // 1
        return points

    def _set_out(self) -> None:
        walk, space = self._walk, self.space
        starts = space.snap(self._starts[walk.row, :_STARTS], walk.origin)
        self._ask(np.concatenate([walk.origin, self._within(starts), starts], 1))
        far = self._fresh(_LINE, self._reach * np.geomspace(0.1, 100, _LINE)[:, None])
        self._ask(space.snap(far, walk.origin), np.isinf(walk.distance))

    def _close_in(self) -> None:
        """Along the line from the best example to the origin. With no budget, the climb then aims inside it."""
        walk, found = self._walk, np.isfinite(self._walk.distance)
        for spread in (1, 1 / _LINE):
            shares = 1 - spread * ((np.arange(_LINE) + self._draw(_LINE)) / _LINE) ** 2
            self._ask(self._within(walk.best + 0 * shares[..., None], self._near(shares)), found)
        if self._budget == math.inf:
            shrink = 1 - 0.2 * self._draw() ** 3 - 1e-4
            beaten = found & (walk.radius >= walk.distance)
            walk.radius = np.where(beaten, walk.distance * shrink, np.where(found, walk.radius, 2 * walk.radius))
            walk.gain[beaten], walk.stale[beaten] = -math.inf, 0
        self._ask(self._within(walk.best), found)

    def _near(self, shares: np.ndarray) -> np.ndarray:
        """Shares of each row's best distance, as radii."""
        return (np.nan_to_num(self._walk.distance, posinf=1)[:, None] * shares)[..., None]

    def _single_moves(self, base: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Copies of `base` with one variable each taken from `values`, and those variables."""
        rounds, free = values.shape[1], self._free
        order = free[self._draw(len(free)).argsort(1)][:, : _MOST_PROBES // rounds]
        variable, turn = np.tile(order, rounds), np.repeat(np.arange(rounds), order.shape[1])
        rows, points = np.arange(len(base))[:, None], base.repeat(len(turn), 1)
        points[rows, np.arange(len(turn)), variable] = self.space.snap(values, self._walk.origin)[rows, turn, variable]
        return points, variable

    def _together(self, base: np.ndarray, points: np.ndarray, variable: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """`base` after ever more of the single moves, the most worthwhile first."""
        rows, count = np.arange(len(base))[:, None], len(self.space)
        order = worth.argsort(1, kind="stable")
        variable, value, merit = variable[rows, order], base[:, 0].copy(), np.zeros((len(base), count))
        value[rows, variable], merit[rows, variable] = points[rows, order, variable], worth[rows, order]
        rank = np.where(merit > 0, (-merit).argsort(1, kind="stable").argsort(1), count)
        useful = (merit > 0).sum(1)[:, None, None]
        taken = np.ceil(useful.clip(1) ** np.linspace(0.15, 1, min(count, 8))[::-1, None])
        return np.where(rank[:, None] < taken, value[:, None], base)

    def _climb(self) -> None:
        """Try the variables one by one, and then the good moves together, their slope, and a few at random."""
        walk, space, count = self._walk, self.space, len(self.space)
        base, before, radius = walk.point.copy(), walk.gain.clip(-1e30)[:, None], walk.radius[:, None, None]
        signs, linf = np.array([[1], [-1]]), space.power == math.inf
        if linf:
            values = walk.origin + signs * radius * space.scale
            values = np.where(values == base, walk.origin + signs * radius * space.scale * self._draw(1, count), values)
        else:
            values = base + signs * (radius * space.scale * 0.02 ** self._draw(1, count))
        values = np.where(space.whole & (np.abs(values - base) < 1), base + signs, values)
        values = np.where(space.categorical, self._fresh(2, radius), values)
        if linf:
            values = self._within(values)
        else:
            values = np.concatenate([values, walk.origin + (base - walk.origin) * self._fractions()], 1)
        points, variable = self._single_moves(base, values)
        rise = (self._ask(points)[0] - before).clip(-1e30, 1e30)
        rise[np.abs(rise) > 1e20] = 0
        step = space.change(points, base) * self._real
        slope = np.einsum("rp,rpv->rv", rise, step) / (step**2).sum(1).clip(1e-300)
        worth = rise
        if not linf:
            spent = [(np.abs(space.change(at, walk.origin)) ** space.power).sum(-1) for at in (points, base)]
            extra = (spent[0] - spent[1]) / walk.radius[:, None].clip(1e-100) ** space.power
            worth = np.where((extra < 0) & (rise >= 0), 1e30 * -extra, rise / (extra.clip(0) + 0.01))
        together = self._together(base, points, variable, worth)
        steepest = self._steepest(slope[:, None], radius)
        blends = np.where(space.categorical, together[:, :1], base + _BLENDS * (steepest - base))
        changed = self._draw(_MUTANTS, count) < (1.5 / len(self._free)) ** self._draw(_MUTANTS, 1).clip(0.3)
        mutants = np.where(changed, self._fresh(_MUTANTS, radius * (1 if linf else self._draw(_MUTANTS, 1))), base)
        walk.stale += 1
        self._ask(self._within(np.concatenate([mutants, together, blends], 1)))

    def _fractions(self) -> np.ndarray:
        """How much of each variable's change to keep: none, some, or nearly all."""
        draw = self._draw(1, len(self.space))
        return np.where(self.space.categorical, 0, 1 - (1.25 * draw).clip(max=1) ** 3)

    def _pull_back(self) -> None:
        """Undo parts of the best example's change."""
        walk, space = self._walk, self.space
        base, found = walk.best.copy(), np.isfinite(walk.distance) & (walk.distance < 4 * walk.radius)
        points, variable = self._single_moves(base, walk.origin + (base - walk.origin) * self._fractions())
        met = self._ask(points, found)[1]
        power = min(space.power, 4)
        spent = [(np.abs(space.change(at, walk.origin)) ** power).sum(-1) for at in (points, base)]
        self._ask(self._together(base, points, variable, (spent[1] - spent[0]) * met), found)

    def _trade(self) -> None:
        """From the best example, buy gain where it is cheap, and spend it on undoing the changes that are dear."""
        walk, space, count = self._walk, self.space, len(self.space)
        base, found = walk.best.copy(), np.isfinite(walk.distance) & (walk.distance < 4 * walk.radius)
        reach = self._near(np.ones(1)) * space.scale * 0.6 * 0.1 ** self._draw(1, count)
        values = base + np.array([[1], [-1]]) * np.where(space.whole, reach.clip(1), reach)
        values = np.where(space.categorical, self._fresh(2, walk.radius[:, None, None]), values)
        values = np.concatenate([values, walk.origin + (base - walk.origin) * self._fractions()], 1)
        points, variable = self._single_moves(base, values)
        gain = self._ask(np.concatenate([base, points], 1), found)[0].clip(-1e30, 1e30)
        spent = [(np.abs(space.change(at, walk.origin)) ** space.power).sum(-1) for at in (points, base)]
        rise, extra, rows = gain[:, 1:] - gain[:, :1], spent[0] - spent[1], np.arange(len(base))[:, None]
        buys = np.where(rise > 0, -rise / extra.clip(1e-100), 0).argsort(1, kind="stable")[:, :_BUYS]
        sales = np.where(extra < 0, rise.clip(max=0) / extra.clip(max=-1e-100), math.inf).argsort(1, kind="stable")
        # Each candidate buys one move, or all the best up to it.
        bought = np.r_[np.eye(buys.shape[1]), np.tri(buys.shape[1])] * (rise[rows, buys] > 0)[:, None]
        spare = gain[:, :1] + (bought * rise[rows, buys][:, None]).sum(-1)
        sold = (-rise[rows, sales].clip(max=0)).cumsum(1)[:, None] <= spare[..., None]
        trades = base.repeat(bought.shape[1], 1)
        for moves, taken in ((sales, sold & (extra[rows, sales] < 0)[:, None]), (buys, bought > 0)):
            row, trade, move = np.nonzero(taken)
            changed = variable[row, moves[row, move]]
            trades[row, trade, changed] = points[row, moves[row, move], changed]
        self._ask(trades, found)

    def _slide(self) -> None:
        """Estimate the boundary's normal at the best example from noise, and move along the boundary."""
        walk, space, found = self._walk, self.space, np.isfinite(self._walk.distance)
        noise = np.sign(self._draw(_NOISE, len(space)) - 0.5) * self._real
        width = self._near(0.3 * 0.1 ** self._draw(1)) / max(self._real.sum(), 1) ** (1 / space.power)
        base = walk.best.copy()
        gain = self._ask(space.snap(base + noise * width * space.scale, walk.origin), found)[0].clip(-1e30, 1e30)
        slope = np.einsum("rp,rpv->rv", gain - gain.mean(1, keepdims=True), noise)[:, None]
        walk.normal = 0.7 * walk.normal + slope / np.linalg.norm(slope, axis=-1, keepdims=True).clip(1e-300)
        aim = np.where(space.categorical, base, self._steepest(walk.normal, self._near(np.ones(1))))
        blends = np.tile(base + _BLENDS * (aim - base), (1, 3, 1))
        change = space.size(space.change(blends, walk.origin)).clip(1e-100)[..., None]
        radius = self._near(1 - 0.15 * self._draw(blends.shape[1]) ** 2)
        stretched = np.where(space.categorical, base, walk.origin + (blends - walk.origin) * (radius / change).clip(1))
        self._ask(self._within(stretched, radius), found)

    def _restart(self) -> None:
        walk, space, count = self._walk, self.space, self._starts.shape[1]
        stuck = walk.stale >= _PATIENCE
        walk.gain[stuck], walk.stale[stuck] = -math.inf, 0
        if self._budget == math.inf:
            again = stuck & np.isfinite(walk.distance)
            walk.radius = np.where(again, walk.distance * (1 - 0.1 * self._draw() ** 3 - 1e-4), walk.radius)
        rivals = self._starts[walk.row[:, None], (self._draw(4) ** 2 * count).astype(int)]
        kept = self._draw(4, len(space)) < self._draw(4, 1)
        points = np.concatenate([rivals, np.where(kept, walk.best, self._fresh(4, walk.radius[:, None, None]))], 1)
        self._ask(self._within(points), stuck)

    def _steepest(self, slope: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """The point within the radius and the bounds that is best for a linear gain."""
        space, origin = self.space, self._walk.origin
        down, up = space.room(origin)
        room = np.minimum(np.where(slope > 0, up, down), radius) * (slope != 0)
        pull: Any = np.abs(slope) * (room > 0)
        if space.power == 1:
            order = np.argsort(-pull, axis=-1, kind="stable")
            ahead = np.take_along_axis(np.take_along_axis(room, order, -1).cumsum(-1), order.argsort(-1), -1) - room
            room = (radius - ahead).clip(0, room)
        elif space.power == 2:
            full = np.zeros(room.shape, bool)
            for _ in range(4):
                left = (radius**2 - (room**2 * full).sum(-1, keepdims=True)).clip(0) ** 0.5
                size = pull * left / np.linalg.norm(pull * ~full, axis=-1, keepdims=True).clip(1e-100)
                full |= size > room
            room = np.where(full, room, size)
        return origin + np.copysign(room, slope) * space.scale
