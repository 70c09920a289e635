"""Exact answers for trees, forests and boosted trees: cheap bounds, then a greedy climb, then branch and bound."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from feint.attacks.tables.branching import Branching
from feint.attacks.tables.cover import Cover, Prices
from feint.attacks.tables.ensemble import Ensemble
from feint.attacks.tables.leaves import Leaves
from feint.attacks.tables.question import Answer, Question
from feint.attacks.tables.simplex import Undecided
from feint.attacks.tables.space import Space

_TIE = 2.0**-20
"""A lead this small, as a share of the largest leaf's, is for the model itself to judge."""
_EXACT_VOTES = 2**10
_GAP = 1e-9
"""The share by which a sum of costs must be below the best so far."""
_REBUILD = 0.85
_CLEARANCE = 1e-12
"""A share of a value that outlasts the rounding of a careless CSV parser."""


class Forest:
    exact = True

    def __init__(self, ensemble: Ensemble, space: Space) -> None:
        self.space, self.leaves, self.offset = space, Leaves.of(ensemble, space), ensemble.offset
        # Most leaves of a forest are pure, so ties are common, and those among such leaves have no rounding.
        clean = ((self.leaves.scores * _EXACT_VOTES) % 1 == 0).all(1)
        self._unclean = ~clean if ensemble.votes else None

    def scores(self, points: np.ndarray) -> np.ndarray:
        held = (self.leaves.boxes.holding(self.leaves.cells(point)) for point in points)
        return self.offset + np.array([self.leaves.scores[leaves].sum(0) for leaves in held])

    def surely_wins(self, cells: np.ndarray, winner: int, losers: np.ndarray) -> bool:
        """Whether no rounding could decide otherwise."""
        leaves = self.leaves.boxes.holding(cells)
        scores = self.offset + self.leaves.scores[leaves].sum(0)
        lead = scores[winner] - scores[losers]
        if self._unclean is None or self._unclean[leaves].any():
            return bool((lead > 1e-9 * (1 + np.abs(scores).max())).all())
        return bool(((lead > 0) | (lead == 0) & (winner < losers)).all())

    def alike(self, held: np.ndarray) -> np.ndarray:
        """The leaves with the scores of the held one in their tree. The model rounds all such sums the same way."""
        scores = self.leaves.scores
        return (scores == scores[held][self.leaves.boxes.tree]).all(1)

    def decide(self, question: Question) -> Answer:
        return _Hunt(self, question).run()

    def approximate(self, question: Question, rivals: np.ndarray, count: int) -> Answer:
        prices, leaves = Prices(self.leaves, self.space, question.origin), self.leaves
        nearest = self.space.size(self.space.change(rivals, question.origin)).argsort(kind="stable")[:count]
        found = (prices.nearest_in(leaves.boxes.holding(leaves.cells(rival))) for rival in rivals[nearest])
        best = min((cells for cells in found if cells is not None), key=prices.total, default=None)
        return Answer([] if best is None else self.points(prices, best))

    def points(self, prices: Prices, cells: np.ndarray) -> list[np.ndarray]:
        """A point just inside these cells, and the one on their edge."""
        edge, space = prices.value[cells], self.space
        inside = edge + np.sign(cells - prices.own) * _CLEARANCE * np.abs(edge) * ~space.whole
        return [space.snap(inside.clip(self.leaves.low[cells], self.leaves.high[cells]), edge), edge]

    def contest(self, winner: int, losers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each leaf's gain over each loser, and a sum that every point reaches at which the model might agree."""
        scores = self.leaves.scores
        gains, need = scores[:, [winner]] - scores[:, losers], self.offset[losers] - self.offset[winner]
        unit = np.abs(gains).max() or 1
        gains, need = gains / unit, need / unit
        if self._unclean is None:
            return gains, need - _TIE
        loses_ties = losers < winner
        return gains + 32 * _TIE * self._unclean[:, None] * loses_ties, need + np.where(loses_ties, 16 * _TIE, -_TIE)


@dataclass
class _Contest:
    winner: int
    losers: np.ndarray
    gains: np.ndarray
    need: np.ndarray
    floor: float = 0.0
    """No point that costs less wins it."""
    refused: list[np.ndarray] = field(default_factory=list)
    """Masks of leaves. A point that is in those alone gains about enough, and yet is no example."""

    def refuses(self, held: np.ndarray) -> bool:
        return any(known[held].all() for known in self.refused)


class _Hunt:
    """One row. `limit` is the cost within which a point would be news."""

    def __init__(self, forest: Forest, question: Question) -> None:
        self.forest, self.question = forest, question
        self.prices = prices = Prices(forest.leaves, forest.space, question.origin)
        dearest = np.maximum.reduceat(np.nan_to_num(prices.cell, posinf=0), forest.leaves.starts).sum()
        self.limit = min(question.radius**prices.power, 2 * float(dearest)) * (1 + 1e-14 * prices.adds)
        self.best: np.ndarray | None = None
        self.method = "leaf bounds"
        self._asked: dict[bytes, bool] = {}

    def run(self) -> Answer:
        pairs = self.question.contests(len(self.forest.offset))
        contests = [_Contest(*pair, *self.forest.contest(*pair)) for pair in pairs]
        contests = [contest for contest in contests if self._cover(contest).possible]
        for contest in contests:
            self._climb(contest)
        try:
            while contests and not self._done:
                self._branch(contests[-1])
                contests.pop()
        except Undecided:
            floor = min(self.limit, *(contest.floor for contest in contests))
            return self._answer(self._below(floor) ** (1 / self.prices.power))
        if self.best is None:
            return self._answer(self.question.radius)
        return self._answer(-math.inf if self._done else self.limit ** (1 / self.prices.power))

    @property
    def _done(self) -> bool:
        return self.best is not None and not self.question.minimal

    def _answer(self, proved: float) -> Answer:
        return Answer([] if self.best is None else self.forest.points(self.prices, self.best), proved, self.method)

    def _below(self, cost: float) -> float:
        return cost * (1 - _GAP) if self.prices.adds else math.nextafter(cost, 0)

    def _cover(self, contest: _Contest, limit: float = math.inf) -> Cover:
        return Cover(self.prices, contest.gains, contest.need, min(limit, self.limit), bool(contest.refused))

    def _climb(self, contest: _Contest) -> None:
        if self._done or (self._try(contest, self._cover(contest).climb()) and self._done):
            return
        prices = self.prices
        costs = np.unique(prices.leaf[prices.leaf <= self.limit]).tolist()
        low = bisect_left(costs, True, key=lambda cost: self._cover(contest, cost).possible)
        if low == len(costs):
            contest.floor = math.inf
            return
        contest.floor = costs[low]
        # The leaf that first makes a win possible is the answer for one tree, and a second start for many.
        first = np.where(prices.leaf == contest.floor, contest.gains.min(1), -math.inf).argmax()
        if (start := prices.nearest_in(np.arange(len(prices.leaf)) == first)) is not None:
            self._try(contest, self._cover(contest).climb(start))
        if self.question.minimal and not prices.adds:

            def suffices(cost: float) -> bool:
                return cost > self.limit or self._try(contest, self._cover(contest, cost).climb())

            bisect_left(costs, True, low, key=suffices)

    def _branch(self, contest: _Contest) -> None:
        prices = self.prices
        while not self._done and (cover := self._cover(contest)).possible:
            if self.best is None:
                self.method = "branch and bound"
            branching = Branching(cover, contest.refused, self.question)
            for cells, stalls in branching.points():
                leaves = prices.leaves.boxes.holding(cells)
                if self._try(contest, prices.nearest_in(leaves), "branch and bound"):
                    branching.limit = self.limit
                    if self._done or not prices.adds or self.limit < _REBUILD * cover.limit:
                        break
                elif stalls:
                    if contest.refuses(leaves):
                        raise Undecided
                    if not self._meets(cells):
                        leaves = self.forest.alike(leaves)
                    contest.refused.append(leaves)
                    if not cover.whole:
                        break
                    branching.refuse(leaves)
            else:
                return

    def _meets(self, cells: np.ndarray) -> bool:
        leaves = self.forest.leaves
        if (key := leaves.scores[leaves.boxes.holding(cells)].tobytes()) not in self._asked:
            self._asked[key] = self.question.meets(self.prices.value[cells])
        return self._asked[key]

    def _try(self, contest: _Contest, cells: np.ndarray | None, method: str = "greedy climb") -> bool:
        """Keep the point if it is an example, and news."""
        if cells is None or (cost := self.prices.total(cells)) > self.limit:
            return False
        forest, question, point = self.forest, self.question, self.prices.value[cells]
        if forest.space.distance(point, question.origin) > question.radius:
            return False
        if not forest.surely_wins(cells, contest.winner, contest.losers) and not self._meets(cells):
            return False
        self.best, self.limit, self.method = cells, self._below(cost), method
        return True
