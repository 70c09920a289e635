"""Branch and bound on the cuts of a program. Knowing that they are thresholds, it far outruns a general solver."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from feint.attacks.tables.cover import Cover
from feint.attacks.tables.program import Program
from feint.attacks.tables.question import Question
from feint.attacks.tables.simplex import Simplex, Undecided

_WHOLE = 1e-9
_ROUNDING = 1e-9
"""More than the error in adding up a bound, on gains of about 1."""
_ROOT_LEVELS, _LEVELS, _NODES_PER_CLIMB = (0.05, 0.3, 0.6), (0.4,), 8


class Branching:
    """Each relaxation seeks the most gain to spare. A node is the cuts that must be crossed, and those that may."""

    def __init__(self, cover: Cover, refused: Sequence[np.ndarray], question: Question) -> None:
        self.limit = cover.limit
        """The caller may lower it between points."""
        self._cover, self._question = cover, question
        self._program = program = Program(cover)
        prices, adds = cover.prices, cover.prices.adds
        self._variable = prices.leaves.variable[program.cuts]
        self._up = program.cuts > prices.own[self._variable]
        self._step = np.abs(program.cost[len(cover.gains) :]) if adds else np.ones(len(self._up))
        self._columns = np.arange(len(cover.gains), program.width, dtype=np.int32)

        # Two more variables: the gain to spare, and the limit.
        self._unit = cover.limit or 1
        spare = np.c_[-program.gains, np.ones(len(cover.need)), np.zeros(len(cover.need))]
        spending = np.r_[program.cost / self._unit * adds, 0, -1]
        padded = sparse.hstack([program.matrix, sparse.csr_array((len(program.ends), 2))])
        most = 1 + np.abs(cover.need).max() + cover.gains.sum()
        self._simplex = Simplex(
            np.r_[np.zeros(program.width), -1, 0],
            sparse.vstack([padded, sparse.csr_array(np.r_[spare, spending[None]])]),
            np.r_[program.ends, -cover.need, -program.base / self._unit * adds],
            np.r_[np.zeros(program.width), -most, 0],
            np.r_[np.ones(program.width), most, 1],
        )
        for leaves in refused:
            self.refuse(leaves)

    def refuse(self, leaves: np.ndarray) -> None:
        """From now on, some tree must keep out of the leaves of this mask. The cover must be whole."""
        cover = self._cover
        self._simplex.limit_sum(np.flatnonzero(leaves[cover.leaves]), cover.prices.leaves.boxes.tree[-1])

    def points(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Points within the limit that gain about enough, each with whether the search would stall on it.

        If one does, the caller must lower the limit below it, refuse it or stop. When they run out, none is left.
        """
        cover, up, nodes = self._cover, self._up, 0
        stack = [(np.zeros(len(up), bool), np.ones(len(up), bool))]
        while stack:
            must, may = stack.pop()
            if (relaxed := self._relax(must, may)) is None:
                continue
            crossed, must, may = relaxed
            doubt = np.minimum(crossed, 1 - crossed) * (may & ~must)
            if nodes % _NODES_PER_CLIMB == 0:
                for level in _LEVELS if nodes else _ROOT_LEVELS:
                    cells = cover.climb(self._program.cells((crossed > level) == up))
                    if cells is not None and cover.prices.total(cells) <= self.limit:
                        yield cells, False
            nodes += 1
            if doubt.max(initial=0) <= _WHOLE:
                cells = self._program.cells((crossed > 0.5) == up)
                if cover.prices.total(cells) <= self.limit:
                    rows = len(self._simplex.ends)
                    yield cells, True
                    if len(self._simplex.ends) > rows:
                        stack.append((must, may))
                        continue
                # It is too dear now, if only by less than the solver can tell.
                doubt = 1.0 * ((crossed > 0.5) & may & ~must)
                if not doubt.any():
                    continue
            cut = self._choose(doubt * (doubt > _WHOLE))
            same = self._variable == self._variable[cut]
            side, past = same & (up == up[cut]), (np.arange(len(up)) - cut) * (1 if up[cut] else -1)
            children = [(must, may & ~(side & (past >= 0))), (must | side & (past <= 0), may & (side | ~same))]
            stack += children if crossed[cut] > 0.5 else children[::-1]

    def _relax(self, must: np.ndarray, may: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """How far the relaxation crosses each cut, and the node narrowed down. None if it holds no point."""
        simplex, up, variable, far = self._simplex, self._up, self._variable, self._program.beyond
        if self._cover.prices.adds:
            paid = np.zeros(len(self._cover.prices.own))
            np.maximum.at(paid, variable[must], far[must])
            if paid.sum() > self.limit:
                return None
            may = may & (must | (far + (paid.sum() - paid[variable]) <= self.limit * (1 + 1e-14)))
        if (must & ~may).any():
            return None
        simplex.confine(self._columns, np.where(up, must, ~may), np.where(up, may, ~must))
        simplex.confine(np.array([len(simplex.cost) - 1], np.int32), np.zeros(1), np.array([self.limit / self._unit]))
        for enough in (1e-3, np.inf):
            if (solved := simplex.solve(self._question.seconds, enough)) is None:
                return None
            short, reduced = simplex.bound(solved[1])
            if short > _ROUNDING:
                return None
            if solved[0] is not None:
                crossed = np.where(up, solved[0][self._columns], 1 - solved[0][self._columns])
                loss, free = reduced[self._columns] * np.where(up, 1, -1), may & ~must
                return crossed, must | free & (short - loss > _ROUNDING), may & ~(free & (short + loss > _ROUNDING))
        raise Undecided

    def _choose(self, doubt: np.ndarray) -> int:
        """The middle one of the undecided cuts of the variable with most at stake."""
        stakes = doubt * (self._step + 1e-6 * self._step.max() + 1e-100)
        stakes = (stakes * (self._variable == np.bincount(self._variable, stakes).argmax())).cumsum()
        return int(np.searchsorted(stakes, stakes[-1] / 2))
