"""Allocates attack runs to pairs of sample and target class, by what each attack has achieved in this shard.

A pair's *gap* is the margin that is left, in units of how far the first attacks moved that sample's margin. Each attack
is the arm of a bandit, with two limits that follow the evidence about it:

- `max_gap` bounds the breadth. Every pair within it gets one run, and no other pair gets any.
- `max_price` bounds the depth. The price of a pair's n-th run is n times its gap, so near pairs get many restarts.

Both cover the improvements that the attack has made, and both double past every success. On a model whose margins give
no warning of a misclassification they grow to cover every pair, and the restarts continue until twice as many as were
ever needed have failed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.evaluation.search.board import Board

_GAP_OFFSET = 0.05
"""Added to every gap, which limits the restarts of a pair that is on the boundary."""
_MIN_UNIT = 0.35
"""The least unit of a gap, as a fraction of the median clean margin."""
_IMPROVEMENT_QUANTILE, _IMPROVEMENT_FACTOR = 0.9, 1.5
_MAX_IMPROVEMENT_FACTOR = 1.25
_SUCCESS_FACTOR, _YIELD_FACTOR = 2, 8
_MAX_REPEATS = 8
"""The runs on one pair in one launch, unless more are needed to fill it."""


@dataclass(eq=False)
class Arm:
    """An attack, and the evidence about it."""

    run: Callable[[Tensor, Tensor], Tensor]
    """Attacks the given rows and target classes, and returns the best gain of each run."""
    attempts: Tensor
    """Its runs so far on each pair, shaped (samples, candidate classes)."""
    max_gap: float = 0.0
    max_price: float = 0.0
    restarts: bool = True
    """Whether a pair may get more than one run."""
    targeted: bool = True
    """If false, it ignores the target class, and is given only the nearest pair of each sample."""
    succeeded: bool = False
    """Whether its last launch broke a sample."""


class Allocator:
    """The pairs of one search, by flat index.

    Args:
        board: The search state, after the first attacks.
        classes: The candidate target classes, shaped (samples, candidates).
        scale: A multiple on both limits of every arm.
    """

    def __init__(self, board: Board, classes: Tensor, scale: float) -> None:
        self._board, self.classes, self._scale = board, classes, scale
        rows = board.survivors()
        # Where the first attacks barely moved the margins, a later one may still move a few of them far.
        least = _MIN_UNIT * board.clean_leads[rows].amax(1).abs().median()
        self.unit = torch.ones_like(board.gain).index_copy_(0, rows, board.travel(rows).fmax(least))

    def create_arm(
        self, run: Callable[[Tensor, Tensor], Tensor], max_gap: float, *, restarts: bool = True, targeted: bool = True
    ) -> Arm:
        return Arm(run, self.unit.new_zeros(self.classes.shape), max_gap, max_gap, restarts, targeted)

    def get_gaps(self) -> Tensor:
        """Return the gap of each pair, shaped like the classes: infinity where the sample needs no more search."""
        board = self._board
        gaps = (board.leads.gather(1, self.classes).abs() / self.unit[:, None]).nan_to_num_(1e30, 1e30)
        rows = board.survivors()
        rows = rows[~board.fallen(rows)]
        return torch.full_like(gaps, torch.inf).index_copy_(0, rows, gaps[rows])

    def get_nearest_pairs(self, rows: Tensor) -> Tensor:
        """Return the pair with the smallest gap, for each of `rows`."""
        return rows * self.classes.shape[1] + self.get_gaps()[rows].argmin(1)

    def rank_runs(self, arm: Arm, min_count: int) -> tuple[Tensor, int]:
        """Return the pairs of the arm's next runs, best first and with repeats, and how many are within its limits.

        Runs beyond the limits are included as far as needed to make `min_count`.
        """
        gaps = self.get_gaps()
        if not arm.targeted:
            nearest = gaps.min(1, keepdim=True)
            gaps = torch.full_like(gaps, torch.inf).scatter_(1, nearest.indices, nearest.values)
        if not arm.restarts:
            gaps = gaps.masked_fill(arm.attempts > 0, torch.inf)
        repeat_count = max(min_count // max(len(self._board.survivors()), 1), _MAX_REPEATS) if arm.restarts else 1
        numbers = arm.attempts[..., None] + torch.arange(1, repeat_count + 1, device=gaps.device)
        prices = (gaps[..., None] + _GAP_OFFSET) * numbers
        affordable = (prices < self._scale * arm.max_price + _GAP_OFFSET) | (numbers == 1)
        due = affordable & (gaps[..., None] < self._scale * arm.max_gap)
        due_count, run_count = torch.stack([due.sum(), prices.isfinite().sum()]).tolist()
        # The reciprocal puts the runs that are due ahead of the others, and keeps the order within both groups.
        order = (-1 / prices).where(due, prices).flatten()
        indices = order.topk(min(max(due_count, min_count), run_count), largest=False).indices
        return indices // repeat_count, due_count

    def run_arm(self, arm: Arm, pairs: Tensor) -> int:
        """Attack `pairs` and update the arm's limits. Return the number of samples that were broken."""
        if len(pairs) == 0:
            return 0
        board, attempts = self._board, arm.attempts.view(-1)
        rows, classes = pairs // self.classes.shape[1], self.classes.flatten()[pairs]
        gaps, leads, best = self.get_gaps().flatten()[pairs], board.leads[rows, classes], board.gain[rows]
        prices = (gaps + _GAP_OFFSET) * (attempts[pairs] + 1)
        gains = arm.run(rows, classes)
        attempts.index_add_(0, pairs, torch.ones_like(gaps))

        improvements = ((board.leads[rows, classes] - leads).fmax(gains - best) / self.unit[rows]).nan_to_num_(0, 0, 0)
        typical = _IMPROVEMENT_FACTOR * float(improvements.quantile(_IMPROVEMENT_QUANTILE))
        arm.max_gap = max(arm.max_gap, typical, _MAX_IMPROVEMENT_FACTOR * float(improvements.max()))
        arm.max_price = max(arm.max_price, typical)
        broken = board.is_settled(rows)
        successes = broken & (gains > -board.views.fast.tolerance)
        arm.succeeded = bool(successes.any())
        if arm.succeeded:
            gap, price = (self._get_largest_needed(rows[successes], values[successes]) for values in (gaps, prices))
            arm.max_gap = max(arm.max_gap, _SUCCESS_FACTOR * gap + _GAP_OFFSET)
            # Where a large fraction of the runs succeed, the failures are more likely bad luck than robust samples.
            factor = _SUCCESS_FACTOR + _YIELD_FACTOR * len(rows[successes].unique()) / len(pairs)
            arm.max_price = max(arm.max_price, factor * price - _GAP_OFFSET)
        return len(rows[broken].unique())

    def _get_largest_needed(self, rows: Tensor, values: Tensor) -> float:
        """Return the maximum over the samples of each one's least value: its cheapest success would have done."""
        return float(torch.zeros_like(self.unit).scatter_reduce_(0, rows, values, "amin", include_self=False).max())
