"""The search where gradients are missing, or cannot be trusted."""

from torch import Tensor

from feint.attacks import Attack, HopSkipJump, RayS, SparseRS, Square
from feint.evaluation.search.board import Board
from feint.evaluation.search.differences import Differences
from feint.evaluation.search.efforts import Effort

_WARM_FRACTION = 0.02


def random_search(board: Board, queries: int, *, warm: bool = False) -> Attack:
    """Square, or its counterpart for sparse threats."""
    if board.threat.norm in SparseRS.norms:
        return SparseRS(queries)
    return Square(queries, _WARM_FRACTION) if warm else Square(queries)


def square(board: Board, rows: Tensor, queries: int, *, warm: bool = False) -> None:
    attack = random_search(board, queries, warm=warm)
    board.launch(attack.name, attack, board.views.scoring, rows, start=board.best if warm else None)


def search_scores(board: Board, effort: Effort) -> None:
    """Square, and finite differences where the input is small enough to try every entry."""
    views, queries = board.views, effort.queries // board.views.plain.draws
    if not views.random and board.x[0].numel() <= effort.measured_entries:
        square(board, board.survivors(), queries // 20)
        board.launch("finite differences", Differences(), views.scoring, board.survivors())
        square(board, board.survivors(), queries // 2)
        board.launch("finite differences", Differences(), views.scoring, board.survivors(), start=board.best)
    else:
        square(board, board.survivors(), queries)


def search_labels(board: Board, effort: Effort) -> None:
    """RayS in Linf, then HopSkipJump. Sparse threats get random search, which wanders until a label changes."""
    if board.threat.norm not in HopSkipJump.norms:
        square(board, board.survivors(), 2 * effort.queries // board.views.plain.draws)
        return
    oracle, queries = board.views.plain, 2 * effort.queries // board.views.plain.draws
    if board.threat.norm in RayS.norms:
        board.launch("RayS", RayS(queries), oracle, board.survivors())
    start = board.ledger.nearest_rivals()
    board.launch("HopSkipJump", HopSkipJump(queries), oracle, board.survivors(), start=start)


def search_longer(board: Board, effort: Effort, rows: Tensor) -> None:
    """Carry on where the search of these rows stopped."""
    oracle = board.views.scoring
    if board.views.access == "scores" or board.threat.norm not in HopSkipJump.norms:
        square(board, rows, effort.queries // 2 // oracle.draws, warm=True)
    else:
        board.launch("HopSkipJump", HopSkipJump(effort.queries // oracle.draws), oracle, rows, start=board.best)
