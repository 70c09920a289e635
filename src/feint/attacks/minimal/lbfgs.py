"""The box-constrained L-BFGS attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from feint.attacks.box import unblocked
from feint.attacks.minimal.penalty import note, search_constant, survey
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.rows import assign, length, spread
from feint.core.run import Run

_MEMORY = 5
_BACKTRACK = 0.3


@dataclass(frozen=True)
class LBFGS(Attack):
    """L-BFGS on squared distance plus c times cross-entropy, searching for c (Szegedy et al. 2014).

    `steps` is the gradients in each of the `rounds` of that search, line searches included. The paper gives
    neither. Deviations:

    - Each row has its own curvature and line search, and all rows advance in one batch.
    - Steps are projected onto the bounds, and entries that a bound holds stay out of the direction.
    - With no target, the loss is the cross-entropy of all the other classes together.
    - c starts a little above the value that a linear model would need.
    """

    norms = ("L2",)
    minimal = True
    paper = "Szegedy et al. 2014"

    steps: int = 20
    rounds: int = 12

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        survey(run)
        s.c = 5 * s.reach / s.slope
        yield
        yield from search_constant(run, self.rounds, self._minimise, hinged=False)

    def _minimise(self, run: Run) -> Iterator[None]:
        s = run.state
        s.point, s.trial, s.descent = run.x.clone(), run.x, torch.zeros_like(run.x)
        s.value, s.share, s.scale = torch.full_like(s.c, torch.inf), torch.ones_like(s.c), torch.full_like(s.c, 0.5)
        s.moves, s.turns = (run.x.new_zeros(len(run), _MEMORY, run.x.shape[1:].numel()) for _ in range(2))
        s.weights = run.x.new_zeros(len(run), _MEMORY)
        for step in range(self.steps):
            scores, gradient = run.gradient(s.trial, _likelihood)
            note(run, scores)
            change = s.trial - run.x
            value = length(change).square() - s.c * _likelihood(scores, run.goal)
            descent = unblocked(gradient.mul_(spread(s.c, gradient)).sub_(change, alpha=2), s.trial, run.bounds)
            # A step that is refused still measures the curvature.
            _remember(run, step % _MEMORY, (s.trial - s.point).flatten(1), (s.descent - descent).flatten(1))
            better = value < s.value
            s.value, s.share = value.where(better, s.value), (_BACKTRACK * s.share).masked_fill_(better, 1)
            assign(s.point, better, s.trial)
            assign(s.descent, better, descent)
            direction = _direction(run, step)
            # The loss is all but linear far from the boundary, so nothing else limits a first step.
            share = s.share * (2 * s.reach / length(direction)).clamp_(max=1)
            s.trial = s.point.addcmul(direction, spread(share, direction)).clamp_(*run.bounds)
            yield


def _likelihood(scores: Tensor, goal: Goal) -> Tensor:
    """The log of the probability that the model gives to the goal."""
    return logsigmoid(cross_entropy(scores, goal))


def _remember(run: Run, slot: int, move: Tensor, turn: Tensor) -> None:
    s, curvature = run.state, torch.linalg.vecdot(move, turn)
    convex = curvature > 1e-6 * length(move) * length(turn) + 1e-30
    s.moves[:, slot], s.turns[:, slot] = move, turn
    s.weights[:, slot] = curvature.reciprocal().where(convex, 0)
    s.scale = (curvature / length(turn).square()).where(convex, s.scale)


def _direction(run: Run, step: int) -> Tensor:
    """The two-loop recursion (Nocedal 1980), on the entries that are free to move."""
    s = run.state
    slots = [(step - back) % _MEMORY for back in range(min(step, _MEMORY))]
    direction, amounts = s.descent.flatten(1).clone(), []
    for slot in slots:
        amounts.append(s.weights[:, slot] * torch.linalg.vecdot(s.moves[:, slot], direction))
        direction.addcmul_(s.turns[:, slot], amounts[-1][:, None], value=-1)
    direction *= s.scale[:, None]
    for slot in reversed(slots):
        amount = amounts.pop() - s.weights[:, slot] * torch.linalg.vecdot(s.turns[:, slot], direction)
        direction.addcmul_(s.moves[:, slot], amount[:, None])
    return direction.view_as(s.descent).mul_(s.descent.sign().abs_())
