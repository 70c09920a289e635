"""The checks of `evaluate` on a model's gradients, for a job that runs a single attack."""

import numpy as np
from torch import Tensor

from feint.core.ledger import Ledger
from feint.core.result import Check
from feint.core.threat import Threat
from feint.evaluation.search.board import Board
from feint.evaluation.search.checks import black_box, unbounded, whole_gradients
from feint.evaluation.search.efforts import EFFORTS
from feint.evaluation.search.gradients import GradientSearch
from feint.twin import Views

CANDIDATE_COUNT = 16
"""The size of the random sample of a job's data in which unbroken samples are checked."""
_MAX_CHECKED_ROWS = 8


def check_gradients(views: Views, ledger: Ledger, threat: Threat, rows: Tensor, keys: np.ndarray) -> list[Check]:
    """Check the gradients on some of the unbroken `rows`. A separate ledger keeps the attack's own figure intact."""
    rows, effort = rows[:_MAX_CHECKED_ROWS], EFFORTS["quick"]
    if len(rows) == 0:
        return []
    scratch = Ledger(views.exact, [threat], ledger.x[rows], *ledger.classes(rows), random=ledger.random)
    board = Board(views, scratch, 0, threat, keys[rows.cpu().numpy()], lambda stage: None)
    if len(board.survivors()) == 0:
        return []
    search = GradientSearch(board, effort)
    if len(board.survivors()) == 0:
        return []
    reach = unbounded(board, effort)
    return [black_box(board, search, effort, suspicious=reach.doubts > 0), reach, *whole_gradients(board, effort)]
