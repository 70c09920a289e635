"""The job behind `feint.evaluate`."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from feint.attacks import HopSkipJump
from feint.core.errors import InputError
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.progress import Progress, report_shard_accuracy, unheard
from feint.core.result import Check
from feint.core.threat import Threat
from feint.defenses.binding import Guarded
from feint.evaluation.search.board import Board
from feint.evaluation.search.checks import black_box, more_steps, unbounded, whole_gradients
from feint.evaluation.search.defended import DefenseSearch
from feint.evaluation.search.distances import DistanceSearch
from feint.evaluation.search.efforts import EFFORTS, Effort
from feint.evaluation.search.gradients import GradientSearch
from feint.evaluation.search.odds import raise_odds
from feint.evaluation.search.queries import search_labels, search_longer, search_scores
from feint.evaluation.solver import Solver, Tuning
from feint.evaluation.workload import estimate_search_passes
from feint.twin import Views

PROTOCOL = "4"
"""The version of the search. It changes whenever the same seed could give other results."""

_LONGER_ROWS = 8
_NOTES = {
    "scores": "The model gives no gradients, so the search used its scores alone.",
    "labels": (
        "The model gives only labels, so the search used label-only attacks. They are far weaker than the "
        "others: if the model has scores, evaluate those, and expect a lower figure."
    ),
}


class Evaluator(Solver):
    """Finds out what the model reveals, and searches with the tools that fit."""

    def __init__(
        self,
        model: Model,
        threats: Sequence[Threat],
        effort: str,
        x: Tensor,
        seed: int,
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__(model, threats, x, seed, tuning)
        self._effort_name, self._effort = effort, EFFORTS[effort]
        self._take_up(self._views)
        if model.reject is not None and self._views.access == "gradients":
            self._effort = self._effort.against_detectors()
        self._bare = Evaluator(model.bare, threats, effort, x, seed) if isinstance(model, Guarded) else None
        self._defenses = DefenseSearch.of(model, x, None if self._bare is None else self._bare._views, self._effort)
        if self._defenses is not None:
            self.notes.append(self._defenses.note)

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        checks = self._search_model(ledger, keys, progress)
        if self._bare is not None and (self._threats[0].eps is None or ledger.open(0).any()):
            self._bare._lend(ledger, keys)
        return checks

    def _lend(self, other: Ledger, keys: np.ndarray) -> None:
        """Evaluate this model as if on its own, and try the examples on the model of the `other` ledger."""
        self._threats = list(other.threats)  # those of one member's ball, where the job's threat is not a ball
        with self._model.borrowed(int(keys[0])):
            ledger = Ledger(self._views.exact, self._threats, other.x, *other.classes(), random=self._views.random)
            self._search(ledger, keys, unheard)
        rows = ((other.clean > 0) | other.goal.targeted).logical_and_(~other.error).nonzero()[:, 0]
        other.submit(rows, ledger.adversarial[rows].to(other.wide), "ignoring the defenses")
        other.forward += ledger.forward
        other.backward += ledger.backward

    def _search_model(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        budgeted = self._threats[0].eps is not None
        pass_count = estimate_search_passes(self._effort_name, self._views.access, budgeted) * self._views.plain.draws
        if not budgeted:
            return self._search_distances(ledger, keys, _build_reporter(progress, ledger, pass_count))
        checks = []
        # From the largest budget down, so that each one has only what the last one broke.
        stages = [
            (level, member)
            for level, threat in reversed(list(enumerate(self._threats)))
            for member in threat.members
            if threat.eps != 0
        ]
        for done, (level, member) in enumerate(stages):
            tell = _build_reporter(progress, ledger, pass_count, done, len(stages))
            board = Board(self._views, ledger, level, member, keys, tell)
            made = _search_board(board, self._effort, self._defenses)
            if board.misled:
                board = Board(self._wary(), ledger, level, member, keys, tell)
                made = _search_board(board, self._effort, self._defenses)
            checks += made
        return checks

    def _search_distances(self, ledger: Ledger, keys: np.ndarray, tell: Callable[[str], None]) -> list[Check]:
        rows = ledger.open().nonzero()[:, 0]
        search = DistanceSearch(self._views, ledger, rows, keys, tell)
        extra = None if self._defenses is None else self._defenses.without_budget
        checks = search.run(self._effort, extra)
        if search.misled:
            checks = DistanceSearch(self._wary(), ledger, rows, keys, tell).run(self._effort, extra)
        return checks

    def _wary(self) -> Views:
        self._take_up(views := super()._wary())
        return views

    def _take_up(self, views: Views) -> None:
        """Refuse views that cannot serve the threat, and tell the user what they lack."""
        threat = self._threats[0]
        if threat.eps is None and views.access != "gradients" and threat.norm not in HopSkipJump.norms:
            raise InputError(f"The model gives no gradients, so an evaluation in {threat.norm} needs a budget.")
        if (note := _NOTES.get(views.access)) and note not in self.notes:
            self.notes.append(note)


def _search_board(board: Board, effort: Effort, defenses: DefenseSearch | None) -> list[Check]:
    if len(board.survivors()) == 0:
        return []
    checks = (_with_gradients if board.views.access == "gradients" else _with_queries)(board, effort, defenses)
    board.conclude()
    if board.views.random and board.views.access == "gradients":
        raise_odds(board, effort)
    return checks


def _with_gradients(board: Board, effort: Effort, defenses: DefenseSearch | None) -> list[Check]:
    search = GradientSearch(board, effort)
    search.run_targeted()
    if defenses is not None:
        defenses.within_budget(board)
    search.run_restarts()
    if len(board.survivors()) == 0:
        return []
    reach = unbounded(board, effort, search.trial_size)
    queries = black_box(board, search, effort, suspicious=reach.doubts > 0)
    steps = search.run_longer()
    search.polish()
    return [steps, queries, reach, *whole_gradients(board, effort), search.audit()]


def _with_queries(board: Board, effort: Effort, defenses: DefenseSearch | None) -> list[Check]:
    search = search_scores if board.views.access == "scores" else search_labels
    if defenses is not None:
        defenses.within_budget(board)
    search(board, effort)
    if len(board.survivors()) == 0:
        return []

    def longer() -> Tensor:
        rows = board.nearest(_LONGER_ROWS)
        search_longer(board, effort, rows)
        return rows

    return [
        more_steps(board, longer, lambda: search_longer(board, effort, board.survivors())),
        unbounded(board, effort),
    ]


def _build_reporter(
    progress: Progress, ledger: Ledger, pass_count: float, done: int = 0, stage_count: int = 1
) -> Callable[[str], None]:
    """Return the callback for stage `done` of `stage_count`, which expects `pass_count` passes for each open sample."""

    def count_passes() -> int:
        return int(ledger.forward.sum() + ledger.backward.sum())

    start, expected = count_passes(), pass_count * max(int(ledger.open().sum()), 1)

    def report(stage: str) -> None:
        # The work depends on what the search finds, so the fraction approaches 1 and never reaches it.
        fraction = math.tanh((count_passes() - start) / expected)
        report_shard_accuracy(float((ledger.clean * ledger.held[:, -1]).sum()), len(ledger.x))
        progress(stage, (done + fraction) / stage_count)

    return report
