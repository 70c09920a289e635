"""Fooling images: inputs that a model is sure of, whatever they look like."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.attacks.checks import check_share
from feint.attacks.gradient.aim import wanted_classes
from feint.attacks.gradient.pgd import ascend
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.rows import assign
from feint.core.run import Run

_MUTATION_INDEX = 15


@dataclass(frozen=True)
class _Confident(Attack):
    """An attack that goes on until the wanted class has `probability` under the softmax of the scores."""

    past_success = True
    paper = "Nguyen et al. 2015"

    probability: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share(self, "probability")

    def _surplus(self, scores: Tensor, goal: Goal) -> Tensor:
        """The log-odds of the best class that meets the goal, less those that are asked for."""
        leader = Goal(wanted_classes(scores.detach(), goal, 1)[:, 0], targeted=True, reject=goal.reject)
        return cross_entropy(scores, leader) - math.log(self.probability / (1 - self.probability))


@dataclass(frozen=True)
class Fooling(_Confident):
    """Gradient ascent from each input until the model gives the target `probability` (Nguyen et al. 2015).

    For the paper's images, pass noise, a target and a budget as large as the range. With no target, any
    other class will do. Unlike the paper it takes the norm's steepest steps on the log-odds, which do not
    saturate; `step_size` defaults to 2.5 eps / steps, but at least eps / 40.
    """

    steps: int = 200
    step_size: float | None = None

    def search(self, run: Run) -> Iterator[None]:
        # A twin's scores may be off by the threshold, and the model's own must reach the probability.
        run.merit = lambda scores, goal: self._surplus(scores, goal) - run.threshold
        step_size = self.step_size or run.eps * max(2.5 / self.steps, 1 / 40)
        return ascend(run, run.x, self.steps, step_size, self._surplus)


@dataclass(frozen=True)
class EvolvedFooling(_Confident):
    """`Fooling` from scores alone, by evolution of the entries themselves (Nguyen et al. 2015).

    Each query mutates about `fraction` of the entries, and the child replaces its parent unless it is worse.
    The rate and the polynomial mutation of index 15 are those of the paper's direct encoding. Unlike its
    MAP-Elites, each sample has a lineage of its own, and the rate stays as it is. The indirect encoding
    (CPPN) is not included.
    """

    access = "scores"
    norms = ("Linf",)

    queries: int = 20_000
    fraction: float = 0.1

    def search(self, run: Run) -> Iterator[None]:
        s, run.merit = run.state, self._surplus
        s.parent, s.fitness = run.x.clone(), self._surplus(run.score(run.x), run.goal)
        s.span = run.region.high - run.region.low
        yield
        for _ in range(self.queries - 1):
            # One draw does both jobs: those within `fraction` of zero are uniform again once scaled up.
            draw = run.random.uniform(*run.x.shape[1:])
            size = 1 - draw.abs().div_(self.fraction).clamp_(1e-30, 1).log_().div_(_MUTATION_INDEX + 1).exp_()
            child = run.project(s.parent.addcmul(size.copysign_(draw), s.span))
            fitness = self._surplus(run.score(child), run.goal)
            assign(s.parent, fitness >= s.fitness, child)
            s.fitness = s.fitness.fmax(fitness)
            yield
