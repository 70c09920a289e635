"""Fooling an ensemble as a covering problem: find a cheap point whose leaves gain enough."""

import math
from functools import cached_property

import numpy as np

from feint.attacks.tables.leaves import Boxes, Leaves, run_starts
from feint.attacks.tables.space import Space

_HOPES = (0.5, 0.2, 0.0)
_MOST_MOVES = 200


class Prices:
    """What it costs one row to reach each cell and each leaf. In L2 costs are squares, so that they add up."""

    def __init__(self, leaves: Leaves, space: Space, origin: np.ndarray) -> None:
        self.leaves, self.adds = leaves, space.power != math.inf
        self.power = space.power if self.adds else 1
        variable, boxes = leaves.variable, leaves.boxes
        self.own = leaves.cells(origin)
        low, high = np.maximum(leaves.low, space.low[variable]), np.minimum(leaves.high, space.high[variable])
        self.value = np.clip(origin[variable], low, high)
        """The nearest in each cell."""
        change = np.where(space.categorical[variable], 1, np.abs(self.value - origin[variable])) / space.unit[variable]
        self.cell = np.where((low <= high) & (space.scale[variable] > 0), change**self.power, math.inf)
        self.cell[self.own], self.value[self.own] = 0, origin
        own = self.own[boxes.variable]
        side = self.cell[np.where(own > boxes.last, boxes.last, boxes.first).clip(0, len(variable) - 1)]
        side = np.where(boxes.first > boxes.last, math.inf, np.where(boxes.missed(self.own), side, 0))
        self.leaf = (np.add if self.adds else np.maximum).reduceat(side, run_starts(boxes.box))

    def total(self, cells: np.ndarray) -> float:
        return float(self.cell[cells].sum() if self.adds else self.cell[cells].max())

    def nearest_in(self, chosen: np.ndarray) -> np.ndarray | None:
        """The cheapest point in all the leaves of a mask, unless the limits rule them out."""
        leaves, boxes = self.leaves, self.leaves.boxes
        sides, count = chosen[boxes.box], len(self.cell)
        inside = np.bincount(boxes.first[sides], minlength=count + 1)
        inside -= np.bincount(boxes.last[sides] + 1, minlength=count + 1)
        fits = inside.cumsum()[:-1] == np.bincount(boxes.variable[sides], minlength=len(self.own))[leaves.variable]
        fits[boxes.hole_cell[sides[boxes.hole_side]]] = False
        cost = np.where(fits, self.cell, math.inf)
        cells = np.lexsort((cost, leaves.variable))[leaves.starts]
        return cells if np.isfinite(cost[cells]).all() else None


class Cover:
    """The leaves within a cost of `limit`. Each of their gains counts from the least in its tree.

    `gains` has a column for each class to beat. Leaves that gain nothing are left out, unless it is `whole`.
    """

    def __init__(self, prices: Prices, gains: np.ndarray, need: np.ndarray, limit: float, whole: bool = False) -> None:
        self.prices, self.limit, self.whole = prices, limit, whole
        leaves = prices.leaves
        near = np.flatnonzero(prices.leaf <= limit)
        tree, gains = leaves.boxes.tree[near], gains[near]
        heads = run_starts(tree)
        least = np.minimum.reduceat(gains, heads)
        gains = gains - least[tree]
        self.need = need - least.sum(0)
        self.possible = bool((np.maximum.reduceat(gains, heads).sum(0) >= self.need).all())
        """Whether it is enough if each tree gives its best leaf."""
        kept = gains.any(1) | whole
        self.leaves, self.gains = near[kept], gains[kept]
        self.reachable = prices.cell <= limit

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last cell of each variable that is within reach."""
        cells = np.flatnonzero(self.reachable)
        heads = run_starts(self.prices.leaves.variable[cells])
        return cells[heads], np.maximum.reduceat(cells, heads)

    @cached_property
    def boxes(self) -> Boxes:
        kept = np.zeros(len(self.prices.leaf), bool)
        kept[self.leaves] = True
        return self.prices.leaves.boxes.within(kept, *self.ends)

    def climb(self, start: np.ndarray | None = None) -> np.ndarray | None:
        """A point that gains enough, from changing one variable at a time. It may cost more than the limit."""
        prices, variable = self.prices, self.prices.leaves.variable
        cells = (prices.own if start is None else start).copy()
        for hope in _HOPES:
            for _ in range(_MOST_MOVES):
                missed, misses = self._misses(cells)
                short = self.need - self.gains[misses == 0].sum(0)
                if (short <= 0).all():
                    return self.pull_back(cells)
                gain = self._moves(cells, missed, misses, self.gains @ (short > 0), hope)
                useful = self.reachable & (gain > 1e-9 * short.max())
                if not useful.any():
                    break
                if prices.adds:
                    spent = prices.cell[cells]
                    gain /= (prices.cell - spent[variable]).clip(0) + 0.01 * spent.sum() + 1e-100
                best = np.where(useful, gain, 0).argmax()
                cells[variable[best]] = best
        return None

    def pull_back(self, cells: np.ndarray) -> np.ndarray:
        """Undo as much of the change as the gain allows."""
        prices, variable, cells = self.prices, self.prices.leaves.variable, cells.copy()
        while True:
            missed, misses = self._misses(cells)
            spare = self.gains[misses == 0].sum(0) - self.need
            spent = prices.cell[cells][variable]
            loss = -np.array([self._moves(cells, missed, misses, gains, 0) for gains in self.gains.T])
            fine = np.flatnonzero((prices.cell < spent) & (loss <= spare[:, None]).all(0))
            if len(fine) == 0:
                return cells
            saving = spent[fine] - prices.cell[fine]
            if prices.adds:
                saving /= loss[:, fine].max(0).clip(0) + 0.1 * spare.max() + 1e-100
            best = fine[saving.argmax()]
            cells[variable[best]] = best

    def _misses(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        missed = self.boxes.missed(cells)
        return missed, np.bincount(self.boxes.box[missed], minlength=len(self.gains))

    def _moves(
        self, cells: np.ndarray, missed: np.ndarray, misses: np.ndarray, gains: np.ndarray, hope: float
    ) -> np.ndarray:
        """What a move to each cell would gain. A leaf counts by `hope` for each other side that the point misses."""
        boxes, count = self.boxes, len(self.reachable)
        weights = gains[boxes.box] * (hope ** np.arange(len(cells) + 1))[misses[boxes.box] - missed]
        steps = np.bincount(boxes.first, weights, count + 1) - np.bincount(boxes.last + 1, weights, count + 1)
        value = steps.cumsum(dtype=float)[:-1]
        if len(boxes.hole_side):
            value -= np.bincount(boxes.hole_cell, weights[boxes.hole_side], count)
        return value - value[cells][self.prices.leaves.variable]
