"""The last attacks on a random model: they raise the chance of a wrong answer, and not the mean margin."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradient.aim import Aimed
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.rows import unit
from feint.core.run import Run
from feint.evaluation.boundary import margin_of_chance
from feint.evaluation.search.board import Board
from feint.evaluation.search.efforts import Effort

_STEP_SIZE, _MOMENTUM = 0.4, 0.9
_STEPS, _LAST_STEPS = 40, 120
_WIDTH = 0.15  # of the margin of chance
_HEADING = 0.25  # the share of an aimed run's steps that go for its rival
_STUBBORN = 0.1  # the share of draws on which a sample must still hold to get fresh starts


def raise_odds(board: Board, effort: Effort) -> None:
    """A run from each survivor's best point, fresh ones towards the likeliest rivals, and a long one from the best."""
    views, ledger = board.views, board.ledger
    width = max(_WIDTH * margin_of_chance(views.fast, ledger), 1e-30)

    def launch(steps: int, rows: Tensor, start: Tensor, rivals: Tensor | None = None) -> None:
        board.launch(
            "averaged steps", Odds(steps * effort.stretch, width), views.fast, rows, rivals=rivals, start=start
        )

    board.remeasure()
    launch(_STEPS, board.survivors(), board.best)
    for rivals in board.leads.topk(min(effort.rivals // 3, board.ways)).indices.T:
        rows = board.survivors()
        rows = rows[board.held[rows] > _STUBBORN]
        launch(_STEPS, rows, board.x, None if board.goal.targeted else rivals[rows])
    board.remeasure()
    launch(_LAST_STEPS, board.survivors(), board.examples)


@dataclass(frozen=True)
class Odds(Attack):
    """Ascent from `state.start` on a sigmoid of the gain, `width` wide, so that the draws near the boundary lead.

    The last point is the answer: the best mean margin belongs to another.
    """

    steps: int
    width: float

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        s.x, s.velocity = run.project(vars(s).pop("start")), torch.zeros_like(run.x)
        for step in range(self.steps):
            loss = _lead if isinstance(run.goal, Aimed) and step < _HEADING * self.steps else self._chance
            s.velocity.mul_(_MOMENTUM).add_(unit(run.gradient(s.x, loss, probe=True)[1]))
            s.x = run.threat.advance(s.x, s.velocity, _STEP_SIZE * (1 - step / self.steps), run.region, run.bounds)
            yield
        run.score(s.x)

    def _chance(self, scores: Tensor, goal: Goal) -> Tensor:
        # The sigmoid's slope, with a floor: a sample that is far from the boundary on every draw must still move.
        gain = goal.gain(scores) / self.width
        return gain * (gain.sigmoid() * (-gain).sigmoid()).detach().clamp_min(1e-12)


def _lead(scores: Tensor, goal: Goal) -> Tensor:
    assert isinstance(goal, Aimed)
    return goal.leads(scores).gather(1, goal.aim[:, None])
