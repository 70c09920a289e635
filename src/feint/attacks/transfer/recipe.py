"""The one loop of the transfer attacks, and the pieces that it takes."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from feint.attacks.transfer.ensemble import Ensemble
from feint.attacks.transfer.limits import check_limits
from feint.attacks.transfer.transforms import Transform
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.losses import LOSSES
from feint.core.rows import pull_back, spread
from feint.core.run import Run

Schedule = Sequence[Sequence[int]]
_FUSIONS = ("logits", "sum", "balanced")
_LIMITS = {"momentum": (0.0, 10.0), "copies": (1.0, 1000.0), "softness": (0.0, 100.0)}


@dataclass(frozen=True)
class TransferAttack(Attack):
    """An attack that is a `Recipe`. It never stops early, and its example is its last iterate."""

    past_success = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits(self, {name: ends for name, ends in _LIMITS.items() if hasattr(self, name)})
        if (schedule := getattr(self, "schedule", None)) is not None:
            object.__setattr__(self, "schedule", _subsets(self.name, schedule))

    @abstractmethod
    def recipe(self, run: Run) -> Recipe:
        """The pieces, which may depend on the size of the inputs, the budget and the goal."""

    def search(self, run: Run) -> Iterator[None]:
        yield from self.recipe(run).climb(run, None)
        run.score(run.state.point)
        yield

    def on(self, ensemble: Ensemble) -> Attack:
        """This attack, for a search whose oracle is that of `ensemble`."""
        return _Steered(self, ensemble)

    def check_schedule(self, members: int) -> None:
        last = max(max(subset) for subset in getattr(self, "schedule", None) or [[0]])
        if last >= members:
            raise InputError(f"The schedule names surrogate {last}, but they count from 0 to {members - 1}.")


@dataclass(frozen=True)
class _Steered(Attack):
    attack: TransferAttack
    ensemble: Ensemble

    def search(self, run: Run) -> Iterator[None]:
        yield from self.attack.recipe(run).climb(run, self.ensemble)
        # What the surrogates make of the example decides nothing, so it is kept without asking them.
        run.found.x = run.state.point
        run.found.gain.masked_fill_(~run.state.answered, torch.inf)


@dataclass(frozen=True)
class Recipe(TransferAttack):
    """Any combination of step rule, input transforms, ensemble and schedule. The defaults are plain momentum."""

    steps: int = 10
    step_size: float | None = None
    """By default 2.5 eps / steps, and at least eps / 10."""
    momentum: float = 1.0
    """What is kept of the earlier gradients, which all count as equally large (Dong et al. 2018)."""
    nesterov: bool = False
    """Whether gradients are taken one step ahead (Lin et al. 2020)."""
    transforms: Sequence[Transform] = ()
    """Applied in order, with fresh draws for each gradient."""
    copies: int = 1
    """How many gradients a step adds up, on each surrogate."""
    softness: float = 0.0
    """Above 0, each activation's slope is averaged over this share of how far an attack moves its input."""
    fusion: str = "logits"
    """One gradient of the surrogates' mean `logits`; or one of each, in a `sum` or `balanced` to equal sizes."""
    schedule: Schedule | None = None
    """The numbers of the surrogates that each step asks, repeated to fill `steps`. By default, all."""
    loss: str = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fusion not in _FUSIONS:
            raise InputError(f"{self.name}'s fusion must be one of {', '.join(_FUSIONS)}, not {self.fusion!r}.")
        if not isinstance(self.transforms, list | tuple) or not all(isinstance(t, Transform) for t in self.transforms):
            raise InputError(
                f"{self.name}'s transforms must be a list such as [Resize()], not {self.transforms!r:.60}."
            )
        object.__setattr__(self, "transforms", tuple(self.transforms))

    def recipe(self, run: Run) -> Recipe:
        return self

    def climb(self, run: Run, ensemble: Ensemble | None) -> Iterator[None]:
        """Leaves the example on `state.point`, and on `state.answered` whether any query of a row had an answer."""
        s, size = run.state, self.step_size or run.eps * max(2.5 / self.steps, 0.1)
        s.point, s.velocity = run.x, torch.zeros_like(run.x)
        s.answered = torch.zeros_like(run.live)
        for step in range(self.steps):
            ahead = s.point.add(s.velocity, alpha=self._lead(run, size)) if self.nesterov else s.point
            s.velocity = _balanced(self._slope(run, ahead, ensemble, step)).add_(s.velocity, alpha=self.momentum)
            s.point = run.threat.advance(s.point, s.velocity, size / run.eps, run.region, run.bounds)
            yield

    def _lead(self, run: Run, size: float) -> float:
        """How far to look ahead along the velocity, in which each gradient has entries of mean size 1."""
        return self.momentum * size / float(run.threat.size(torch.ones(1, *run.x.shape[1:])))

    def _slope(self, run: Run, x: Tensor, ensemble: Ensemble | None, step: int) -> Tensor:
        everyone = range(len(ensemble) if ensemble else 1)
        subset = self.schedule[step % len(self.schedule)] if self.schedule else everyone
        slopes = []
        for group in [subset] if self.fusion == "logits" else [[member] for member in subset]:
            with ensemble.asking(group, self.softness) if ensemble else nullcontext():
                slope = self._gradient(run, x, 0)
                for copy in range(1, self.copies):
                    slope += self._gradient(run, x, copy)
            slopes.append(_balanced(slope) if self.fusion == "balanced" and len(subset) > 1 else slope)
        return sum(slopes[1:], slopes[0])

    def _gradient(self, run: Run, x: Tensor, copy: int) -> Tensor:
        with torch.enable_grad():
            seen = x = x.detach().requires_grad_()
            for transform in self.transforms:
                seen = transform(seen, run, copy)
        scores, gradient = run.gradient(seen.detach().clamp(*run.bounds), LOSSES[self.loss], probe=True)
        run.state.answered |= scores.amax(1).isfinite()
        return gradient if seen is x else run.threat.confine(pull_back(seen, x, gradient), 0)


def _balanced(gradient: Tensor) -> Tensor:
    """Each row scaled so that its entries have a mean size of 1. A zero row stays zero."""
    size = gradient.abs().flatten(1).mean(1).clamp_min_(torch.finfo(gradient.dtype).tiny)
    return gradient / spread(size, gradient)


def _subsets(owner: str, schedule: Any) -> tuple[tuple[int, ...], ...]:
    def listed(values: Any) -> bool:
        return isinstance(values, list | tuple | range) and len(values) > 0

    def subset(values: Any) -> bool:
        return listed(values) and all(isinstance(value, Integral) and int(value) >= 0 for value in values)

    if not (listed(schedule) and all(map(subset, schedule))):
        raise InputError(f"{owner}'s schedule lists surrogates for each step, such as [[0, 1], [2]], not {schedule!r}.")
    return tuple(tuple(map(int, values)) for values in schedule)
