"""Leaves as boxes. The thresholds cut each variable into cells, which are numbered through all the variables."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from feint.attacks.tables.ensemble import Ensemble
from feint.attacks.tables.space import Space, rounded_down


@dataclass(frozen=True)
class Boxes:
    """A box has a side for each variable that it limits: the cells from `first` to `last`, but for its holes.

    Sides are in the order of their boxes, and boxes in that of their trees. Only categories leave holes.
    """

    tree: np.ndarray
    """Of each box."""
    box: np.ndarray
    """Of each side."""
    variable: np.ndarray
    first: np.ndarray
    last: np.ndarray
    hole_side: np.ndarray
    hole_cell: np.ndarray

    def __len__(self) -> int:
        return len(self.tree)

    def missed(self, cells: np.ndarray) -> np.ndarray:
        """A mask of the sides that a point is outside of, from its cell in each variable."""
        own = cells[self.variable]
        missed = (own < self.first) | (own > self.last)
        missed[self.hole_side[own[self.hole_side] == self.hole_cell]] = True
        return missed

    def holding(self, cells: np.ndarray) -> np.ndarray:
        """A mask of the boxes that the point is in."""
        return np.bincount(self.box[self.missed(cells)], minlength=len(self)) == 0

    def within(self, kept: np.ndarray, low: np.ndarray, high: np.ndarray) -> Boxes:
        """The boxes of a mask, as they are seen from between these cells of each variable."""
        holes = kept[self.box[self.hole_side]] & (low < high)[self.variable[self.hole_side]]
        sides = np.flatnonzero(kept[self.box])
        variable = self.variable[sides]
        binding = (self.first[sides] > low[variable]) | (self.last[sides] < high[variable])
        binding[np.searchsorted(sides, self.hole_side[holes])] = True
        sides, variable = sides[binding], variable[binding]
        return Boxes(
            self.tree[kept],
            (np.cumsum(kept) - 1)[self.box[sides]],
            variable,
            np.maximum(self.first[sides], low[variable]),
            np.minimum(self.last[sides], high[variable]),
            np.searchsorted(sides, self.hole_side[holes]),
            self.hole_cell[holes],
        )


@dataclass(frozen=True)
class Leaves:
    """Every box has a side here, so that sides can be reduced by box."""

    boxes: Boxes
    scores: np.ndarray
    """Of each box."""
    starts: np.ndarray
    """The first cell of each variable."""
    variable: np.ndarray
    """Of each cell."""
    low: np.ndarray
    """The least valid value of each cell, whatever the bounds."""
    high: np.ndarray

    @classmethod
    def of(cls, ensemble: Ensemble, space: Space) -> Self:
        trees = ensemble.trees
        sizes = [len(tree.left) for tree in trees]
        roots = np.cumsum(sizes) - sizes
        left, right, column, threshold, scores = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("left", "right", "column", "threshold", "scores")
        )
        sets = {root + at: rule for root, tree in zip(roots, trees, strict=True) for at, rule in tree.sets.items()}
        splits, leaves, shift = np.flatnonzero(left >= 0), np.flatnonzero(left < 0), np.repeat(roots, sizes)
        left, right, asked = left + shift, right + shift, space.owner[column[splits]]

        # What the step into each node demands. A root demands nothing of the first variable.
        parent, variable = np.full(len(left), -1), np.zeros(len(left), int)
        for child in (left[splits], right[splits]):
            parent[child], variable[child] = splits, asked
        first, last = np.zeros(len(left), int), np.full(len(left), np.iinfo(int).max)
        lows, highs, allowed = [], [], {}
        for number in range(len(space)):
            own = splits[asked == number]
            if (options := space.options.get(number)) is None:
                whole = space.whole[number]
                edges = rounded_down(
                    np.floor(threshold[own]) if whole else threshold[own], space.variable_dtypes[number]
                )
                edges, cell = np.unique(edges, return_inverse=True)
                after = np.nextafter(edges, np.inf)
                lows.append(np.r_[-np.inf, np.ceil(after) if whole else after])
                highs.append(np.r_[edges, np.inf])
                last[left[own]], first[right[own]] = cell, cell + 1
                continue
            values = options.T[np.searchsorted(space.columns[number], column[own])]
            goes_left = values <= threshold[own, None]
            for at in np.flatnonzero(np.isin(own, list(sets))):
                goes_left[at] = np.isin(values[at], sets[own[at]][0]) == sets[own[at]][1]
            allowed[number] = np.r_[goes_left, ~goes_left, np.ones((1, len(options)), bool)]
            first[left[own]], first[right[own]] = np.arange(2 * len(own)).reshape(2, -1)
            lows.append(np.arange(len(options), dtype=float))
            highs.append(lows[-1])

        steps = [(np.arange(len(leaves)), leaves)]
        while (going := parent[steps[-1][1]] >= 0).any():
            steps.append((steps[-1][0][going], parent[steps[-1][1][going]]))
        box, node = map(np.concatenate, zip(*steps, strict=True))
        key = box * len(space) + variable[node]
        order = key.argsort(kind="stable")
        key, node = key[order], node[order]
        heads = run_starts(key)
        box, limited = np.divmod(key[heads], len(space))
        counts = np.array(list(map(len, lows)))
        starts = np.cumsum(counts) - counts
        least = np.maximum.reduceat(first[node], heads)
        most = np.minimum.reduceat(last[node], heads).clip(max=counts[limited] - 1)
        holes = [np.zeros((2, 0), int)]
        for number, masks in allowed.items():
            if len(sides := np.flatnonzero(limited == number)):
                own = variable[node] == number
                rows = np.where(parent[node[own]] < 0, -1, first[node[own]])
                mask = np.logical_and.reduceat(masks[rows], run_starts(key[own]))
                least[sides] = mask.argmax(1)
                most[sides] = np.where(mask.any(1), counts[number] - 1 - mask[:, ::-1].argmax(1), -1)
                cells = np.arange(counts[number])
                at, cell = np.nonzero(~mask & (cells > least[sides, None]) & (cells < most[sides, None]))
                holes.append(np.stack([sides[at], cell + starts[number]]))
        tree = np.repeat(np.arange(len(trees)), sizes)[leaves]
        boxes = Boxes(tree, box, limited, least + starts[limited], most + starts[limited], *np.hstack(holes))
        cell_variable = np.repeat(np.arange(len(space)), counts)
        return cls(boxes, scores[leaves], starts, cell_variable, np.concatenate(lows), np.concatenate(highs))

    def cells(self, point: np.ndarray) -> np.ndarray:
        """The point's cell in each variable."""
        return self.starts + np.add.reduceat(self.high < point[self.variable], self.starts, dtype=int)


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])
