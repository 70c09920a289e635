"""A cover as a mixed-integer program (Kantchelian et al. 2016), with the tighter rows of Kim et al. 2019.

A variable for each leaf says whether the point is in it, and one for each cut whether the point is above it.
"""

import numpy as np
from scipy import sparse

from feint.attacks.tables.cover import Cover
from feint.attacks.tables.leaves import run_starts


class Program:
    """Cut `c` lies just below cell `c`."""

    def __init__(self, cover: Cover) -> None:
        self.cover = cover
        boxes, prices, (low, high) = cover.boxes, cover.prices, cover.ends
        owner, count = prices.leaves.variable, len(boxes)
        floors = np.flatnonzero(boxes.first > low[boxes.variable])
        ceilings = np.flatnonzero(boxes.last < high[boxes.variable])
        cuts = np.unique(np.r_[boxes.first[floors], boxes.last[ceilings] + 1, boxes.hole_cell, boxes.hole_cell + 1])
        self.cuts, self.width = cuts, count + len(cuts)
        self._blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._ends: list[np.ndarray] = []

        def column(cut: np.ndarray) -> np.ndarray:
            return count + np.searchsorted(cuts, cut)

        trees, tree = np.unique(boxes.tree, return_inverse=True)
        self._add(np.ones(len(trees)), (tree, np.arange(count), 1))
        if cover.whole:
            self._add(-np.ones(len(trees)), (tree, np.arange(count), -1))
        for sides, cut, sign in ((floors, boxes.first, 1), (ceilings, boxes.last + 1, -1)):
            # The leaves of a tree that lie beyond a cut exclude each other, so they share one row.
            group = boxes.tree[boxes.box[sides]] * len(low) + boxes.variable[sides]
            key = group * 2 * (len(owner) + 1) + sign * cut[sides]
            order = key.argsort()
            sides, group, heads = sides[order], group[order], run_starts(key[order])
            sizes = np.searchsorted(group, group[heads], "right") - heads
            members = np.arange(sizes.sum()) + np.repeat(heads - sizes.cumsum() + sizes, sizes)
            rows = np.arange(len(heads))
            self._add(
                np.full(len(heads), sign < 0),
                (np.repeat(rows, sizes), boxes.box[sides[members]], 1),
                (rows, column(cut[sides[heads]]), -sign),
            )
        holed = boxes.box[boxes.hole_side]
        keys, row = np.unique(boxes.tree[holed] * len(owner) + boxes.hole_cell, return_inverse=True)
        rows, hole = np.arange(len(keys)), keys % len(owner)
        self._add(np.ones(len(keys)), (row, holed, 1), (rows, column(hole), 1), (rows, column(hole + 1), -1))
        chained = count + np.flatnonzero(owner[cuts[1:]] == owner[cuts[:-1]])
        rows = np.arange(len(chained))
        self._add(np.zeros(len(rows)), (rows, chained + 1, 1), (rows, chained, -1))

        # Between two cuts, the point takes the cheapest cell.
        self._heads = np.union1d(prices.leaves.starts, cuts)
        stretch = np.searchsorted(self._heads, np.arange(len(owner)), "right")
        self._cheapest = np.lexsort((prices.cell, stretch))[self._heads]
        least, at = prices.cell[self._cheapest], np.searchsorted(self._heads, cuts)
        self.cost = np.r_[np.zeros(count), least[at] - least[at - 1]]
        self.beyond = np.maximum(least[at], least[at - 1])
        """The least cost of crossing each cut, from the side of the row itself."""
        self.base = float(least[np.searchsorted(self._heads, prices.leaves.starts)].sum())
        """The cost of a point that is above no cut."""
        self.gains = np.c_[cover.gains.T, np.zeros((len(cover.need), len(cuts)))]
        rows, columns, values = map(np.concatenate, zip(*self._blocks, strict=True))
        self.ends = np.concatenate(self._ends).astype(float)
        self.matrix = sparse.csr_array((values, (rows, columns)), shape=(len(self.ends), self.width))

    def cells(self, above: np.ndarray) -> np.ndarray:
        """The cheapest point that is above the cuts of a mask."""
        leaves = self.cover.prices.leaves
        passed = self.cuts[above]
        stretch = np.searchsorted(self._heads, leaves.starts)
        return self._cheapest[stretch + np.bincount(leaves.variable[passed], minlength=len(stretch))]

    def _add(self, ends: np.ndarray, *terms: tuple[np.ndarray, np.ndarray, float]) -> None:
        """Rows whose sums are at most `ends`. A term has rows, columns and their coefficient."""
        above = sum(map(len, self._ends))
        self._blocks += [(above + rows, columns, np.full(len(rows), float(value))) for rows, columns, value in terms]
        self._ends.append(ends)
