"""Tests of the search itself (Carlini et al. 2019; Pintor et al. 2022). A failed one makes it search harder."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks import Square
from feint.core.norms import L0, Linf
from feint.core.result import Check
from feint.evaluation.search.board import Board
from feint.evaluation.search.climb import Recipe
from feint.evaluation.search.differences import Differences
from feint.evaluation.search.efforts import Effort
from feint.evaluation.search.gradients import GradientSearch
from feint.evaluation.search.queries import search_scores, square

_RETRIES = 2
_BLACK_BOX_QUERIES = 16
_STRAY_FRACTION = 0.02
"""Queries beat gradients on up to this fraction of an ordinary model's samples, by chance."""
_CLEAR_LEAD = 0.1
"""The share of a sample's travel by which queries must beat gradients for that to count."""
_UNBOUNDED_ROWS, _MEASURED_ROWS, _MEASURABLE = 8, 6, 1 << 12
_UNBOUNDED = Recipe(30, softness=0, step_size=0.25, last_step_size=0.02, momentum=0.5, noise=0.05)


def more_steps(board: Board, longer: Callable[[], Tensor], harder: Callable[[], None]) -> Check:
    """`longer` attacks the nearest survivors at length, and returns them."""
    for retry in range(_RETRIES + 1):
        rows = longer().unique()
        fallen = int(board.fallen(rows).sum())
        if not fallen or retry == _RETRIES:
            break
        harder()
    meaning = "Longer searches were still breaking samples, so a higher effort may lower the figure a little."
    return Check("More steps gain nothing", len(rows), fallen, meaning)


def black_box(board: Board, search: GradientSearch, effort: Effort, *, suspicious: bool) -> Check:
    """Try Square on the nearest survivors, and afresh on those that the gradients moved least."""
    rows = board.survivors()
    count = search.trial_size
    stuck = rows[board.travel(rows).argsort(stable=True)[:count]]
    near, white = board.nearest(count), board.gain.clone()
    lead = torch.zeros_like(white).index_put_((rows,), _CLEAR_LEAD * board.travel(rows))
    lead += 2 * board.views.fast.tolerance

    def beaten() -> Tensor:
        ahead = board.gain[rows] > (white + lead)[rows]
        # On a random model the best of many noisy answers is ahead by luck alone.
        return rows[board.fallen(rows) & (white[rows] < -lead[rows]) | ahead & (not board.views.random)]

    square(board, near, _BLACK_BOX_QUERIES, warm=True)
    square(board, stuck, _BLACK_BOX_QUERIES)
    tried = len(torch.cat([near, stuck]).unique())
    doubts = 0
    if suspicious or len(beaten()):
        square(board, board.survivors(), 8 * _BLACK_BOX_QUERIES)
        tried = len(rows)
        if len(beaten()) > _STRAY_FRACTION * len(rows):
            search_scores(board, effort)
        # In L0 a step cannot be short, so queries often refine a margin that the gradients had right.
        wins = int(board.fallen(beaten()).sum()) if isinstance(board.threat, L0) else len(beaten())
        # A few wins have been followed up on every survivor, and say nothing about the gradients.
        doubts = wins if wins > max(_STRAY_FRACTION * len(rows), 1) or 2 * wins >= len(rows) else 0
        search.restart_from_best()
    meaning = "The gradients mislead in places, and queries are a weaker tool, so the figure may be too high."
    return Check("Black box does not beat white box", tried, doubts, meaning)


def unbounded(board: Board, effort: Effort, count: int = _UNBOUNDED_ROWS) -> Check:
    """Attack the survivors that look safest, with a budget that allows any input at all."""
    rows, views = board.nearest(len(board.x)).flip(0)[: min(count, _UNBOUNDED_ROWS)], board.views
    threat = Linf(views.model.bounds[1] - views.model.bounds[0])  # with no limit, all norms are one
    if views.access == "gradients":
        held = board.withstand(board.climber(_UNBOUNDED), views.fast, threat, rows)
    else:
        held = board.withstand(Square(effort.queries // 5), views.scoring, threat, rows)
    meaning = (
        "Either the model gives one class nearly everywhere, or the search cannot find its way on this model "
        "and the figure is too high."
    )
    return Check("An unbounded budget breaks everything", len(rows), int(held.sum()), meaning)


def whole_gradients(board: Board, effort: Effort) -> list[Check]:
    """Where the gradients fail to predict the scores, see whether measured slopes get further than they did."""
    views, rows = board.views, board.nearest(_MEASURED_ROWS)
    if len(rows) == 0 or views.gradients_agree:
        return []
    beaten = len(rows)
    if board.x[0].numel() <= max(effort.measured_entries, _MEASURABLE):
        enough = board.gain[rows] + _CLEAR_LEAD * board.travel(rows) + 2 * views.fast.tolerance
        board.launch("finite differences", Differences(2), views.scoring, rows, start=board.best)
        beaten = int((board.gain[rows] > enough).sum())
    if beaten:
        search_scores(board, effort)
    meaning = "The gradients miss part of the model, so the search fell back on queries. The figure may be too high."
    return [Check("The gradients tell the whole story", len(rows), beaten, meaning)]
