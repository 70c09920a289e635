"""The gradient attack that `evaluate` is built from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import Tensor

from feint.attacks.gradient.aim import Aimed
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.norms import L0, L1
from feint.core.rows import unit
from feint.core.run import Run
from feint.core.threat import Threat
from feint.evaluation.search.joint import joint_gradient
from feint.twin.soft import Softness

_HEEDLESS = 0.5
"""The largest share of its steps for which a lane ignores a detector."""
_WARMUP_FRACTION, _SHRINKING_FRACTION = 0.25, 0.6
_MIN_NORMALIZED_CLASSES = 3
"""The standard deviation of two logits is their margin, so the normalized margin would be constant."""


@dataclass(frozen=True)
class Recipe:
    """Step size, softness and the loss's temperature all fall over the steps. Sizes are shares of the budget."""

    steps: int
    softness: float
    step_size: float = 2.0
    last_step_size: float = 0.1
    momentum: float = 0.0
    noise: float = 1.0
    """The radius of the random move before the first step."""
    warm: bool = False
    """Whether it sets out from the best point so far, and not from the clean input."""
    precise: bool = False
    """Whether it needs full precision."""
    normalized: bool = False
    """Whether the loss is computed on logits divided by their standard deviation, which makes it scale-invariant.

    On some models the plain margin rises fastest by shrinking every logit, which never changes the prediction.
    """
    warmup: Literal["target", "random"] | None = None
    """The loss in the first quarter of the steps, if it is not the usual one.

    `target` is the target class's logit alone (margin decomposition, Jiang et al. 2020), and `random` is a random
    combination of the logits (output diversified initialization, Tashiro et al. 2020).
    """
    initial_radius: float = 1.0
    """The ball's radius at the first step. It shrinks to the budget over 60% of the steps (Croce and Hein 2021)."""


@dataclass(frozen=True)
class Climb(Attack):
    """Projected steepest ascent with softened activations: on the rival's lead if aimed, else cross-entropy.

    `report` hears, for the rows that are left at the end, their `state.lane` and their best `Goal.leads`.
    """

    recipe: Recipe
    softness: Softness
    temperature: float
    report: Callable[[Tensor, Tensor], None]

    def search(self, run: Run) -> Iterator[None]:
        s, recipe = run.state, self.recipe
        s.ball = self._get_ball(run, 0)
        s.x = self._set_out(run, vars(s).pop("start", run.x))
        if run.goal.reject is not None:
            # Some detectors are loudest at the boundary and quiet far beyond it, so lanes start without them.
            s.heedless = run.random.fractions() * (0 if recipe.warm else _HEEDLESS * recipe.steps)
        for step in range(recipe.steps):
            left = 1 - step / max(recipe.steps - 1, 1)
            size = (
                recipe.last_step_size + (recipe.step_size - recipe.last_step_size) * math.sin(left * math.pi / 2) ** 2
            )
            self.softness.value = recipe.softness * left**2
            scores, direction = self._direction(run, self.temperature * max(left, 0.03), size, step)
            self.softness.value = 0
            if s.ball is run.threat:
                _note(run, scores)
            s.ball = self._get_ball(run, step + 1)
            if isinstance(run.threat, L0):
                # A shorter step is one that changes the average gradient less.
                direction = unit(direction)
                s.velocity = direction = s.velocity.lerp_(direction, 0.05 + size / 3) if step else direction
            elif recipe.momentum:
                direction = unit(direction)
                s.velocity = direction = direction.add_(s.velocity, alpha=recipe.momentum) if step else direction
            s.x = self._advance(run, direction, size)
            yield
        _note(run, run.score(s.x))
        if hasattr(s, "lane"):
            self.report(s.lane[run.live], s.leads[run.live])

    def _get_ball(self, run: Run, step: int) -> Threat:
        """Return the set that the iterate of `step` lies in. A point outside the threat is never an example."""
        excess = (self.recipe.initial_radius - 1) * (1 - step / max(_SHRINKING_FRACTION * self.recipe.steps, 1))
        if excess <= 0 or self.recipe.initial_radius == 1 or run.goal.reject is not None:
            return run.threat
        return replace(run.threat, eps=run.eps * (1 + excess))

    def _direction(self, run: Run, temperature: float, size: float, step: int) -> tuple[Tensor, Tensor]:
        loss = partial(_loss, temperature=temperature)
        if run.goal.reject is None:
            if self.recipe.warmup and step < _WARMUP_FRACTION * self.recipe.steps:
                return self._compute_warmup_gradient(run, step)
            if self.recipe.normalized:
                loss = partial(_compute_normalized_loss, temperature=temperature / self.temperature / 4)
            return run.gradient(run.state.x, loss, probe=run.state.ball is not run.threat)
        units = 1 if isinstance(run.goal, Aimed) else temperature
        advance = partial(self._advance, run, size=size)
        return joint_gradient(run, lambda *args: units * loss(*args), advance, run.state.heedless <= step)

    def _compute_warmup_gradient(self, run: Run, step: int) -> tuple[Tensor, Tensor]:
        if step == 0 and self.recipe.warmup == "random":
            run.state.logit_weights = run.random.fractions(run.column_count) - 0.5

        def compute_loss(scores: Tensor, rows: Tensor) -> Tensor:
            logits, goal = _center(scores), run.goal[rows]
            if self.recipe.warmup == "random":
                return (logits * run.state.logit_weights[rows]).sum(1, keepdim=True)
            if isinstance(goal, Aimed):
                return logits.gather(1, goal.aim[:, None])
            return goal.towards(logits.gather(1, goal.classes[:, None]))

        scores, gradients = run.gradients(run.state.x, compute_loss, 1, probe=run.state.ball is not run.threat)
        return scores, gradients[:, 0]

    def _set_out(self, run: Run, x: Tensor) -> Tensor:
        noise, shape, span = self.recipe.noise, run.x.shape[1:], run.bounds[1] - run.bounds[0]
        if noise and isinstance(run.threat, L1):
            # A uniform draw from this ball barely moves any element, so every restart would take the same path.
            chosen = run.random.uniform(*shape).abs_() < noise * max(run.eps / span, 1) / shape.numel()
            x = x.addcmul(run.random.normal(*shape), chosen, value=2 * span)
        elif noise:
            x = run.threat.sample(run.random, run.region, run.bounds, noise).add_(x)
        return run.state.ball.project(x, run.region, run.bounds)

    def _advance(self, run: Run, direction: Tensor, size: float) -> Tensor:
        return run.state.ball.advance(run.state.x, direction, size, run.region, run.bounds)


def _loss(scores: Tensor, goal: Goal, temperature: float) -> Tensor:
    if isinstance(goal, Aimed):
        return scores.gather(1, goal.aim[:, None]) - scores.gather(1, goal.classes[:, None])
    return cross_entropy(scores / temperature, goal)


def _compute_normalized_loss(scores: Tensor, goal: Goal, temperature: float) -> Tensor:
    if scores.shape[1] < _MIN_NORMALIZED_CLASSES:
        return goal.gain(scores)
    logits = _center(scores)
    # A constant factor, which keeps the squares of very small or large logits within the range of float32.
    logits = logits / logits.detach().abs().amax(1, keepdim=True).clamp_min(1e-30)
    return _loss(logits * logits.square().mean(1, keepdim=True).clamp_min(1e-12).rsqrt(), goal, temperature)


def _center(scores: Tensor) -> Tensor:
    """Subtract each row's mean. A class that the model masks, with a score of minus infinity, ranks last."""
    if scores.is_cpu and scores.detach().amin().isfinite():
        return scores - scores.mean(1, keepdim=True)
    masked = scores.isneginf()
    scores = scores.where(~masked, scores.masked_fill(masked, math.inf).amin(1, keepdim=True))
    return scores - scores.mean(1, keepdim=True)


def _note(run: Run, scores: Tensor) -> None:
    leads = run.goal.leads(scores)
    run.state.leads = leads.fmax(getattr(run.state, "leads", leads))
