"""Examples that a decoder draws, from codes near each sample's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from feint import io
from feint.attacks.checks import check_counts, check_weights
from feint.attacks.fitted.base import Fitted
from feint.attacks.fitted.coder import Coder
from feint.attacks.fitted.lesson import Batch, Lesson
from feint.attacks.fitted.scope import Scope
from feint.attacks.fitted.seen import digests
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.losses import margin
from feint.core.model import Model
from feint.core.nets import VAE
from feint.core.norms import L2
from feint.core.precision import widened
from feint.core.random import Random, derive
from feint.core.rows import choose, length, pull_back, spread, unit
from feint.core.run import Found, Run, search
from feint.core.saved import Saved
from feint.core.threat import Threat
from feint.twin import Views

_SHRINK = 0.9


@dataclass(frozen=True, kw_only=True)
class Latent(Fitted):
    """On-manifold examples (Stutz et al. 2019): gradient steps on a code, within an L2 `radius` of the sample's.

    With no `decoder` it fits a VAE with `latent` numbers. A user's decoder takes codes of that size or shape, and
    with no `encoder` they are found by gradient descent. The paper has a decoder for each class and a fixed Linf
    ball; this has one, and shrinks the ball after each success. The threat measures examples in pixels, and those
    beyond its budget do not count: they are never projected, which would take them off the manifold.
    """

    norms = ("Linf", "L2", "L1")
    minimal = True
    paper = "Stutz et al. 2019"
    rows = 30_000
    most_epochs = 100
    usual_threat: ClassVar[Threat] = L2()
    caveat = (
        "The examples are a decoder's outputs, and their distances are in pixels. They need not keep their true "
        "class, so look at them. Examples off the decoder's range may lie much nearer: see feint.evaluate."
    )

    step_size: float = 0.005
    steps: int = 50
    radius: float = 3.0
    latent: Any = 16
    width: int = 8
    decoder: Any = None
    encoder: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(self, "radius")
        check_counts(self, "width", "steps")
        if not all(isinstance(side, Integral) and int(side) > 0 for side in self._code):
            raise InputError(f"{self.name}'s latent is the size of a code, such as 16, not {self.latent!r}.")
        if self.encoder is not None and self.decoder is None:
            raise InputError(f"{self.name} has an encoder and no decoder. Give both, the decoder alone, or neither.")

    @property
    def needs_samples(self) -> bool:
        return self.decoder is None

    @cached_property
    def given(self) -> dict[str, Model]:
        nets = {"decoder": self.decoder, "encoder": self.encoder}
        return {name: io.load_model(net) for name, net in nets.items() if net is not None}

    def apply(self, x: Any, *, seed: int = 0, model: Any = None) -> Tensor:
        """For each row, an example that changes the answer of `model`, or else the row itself.

        It searches, so it needs a model: by default, the one that it was fitted with.
        """
        scope, model = self.learned.scope, self.learned.model if model is None else model
        if model is None:
            raise InputError(f"{self.name} searches on a model. After load, call apply(x, model=...).")
        with torch.inference_mode(False):
            inputs, restore = scope.arrange(x)
        bound, _ = io.prepare(model, inputs, bounds=scope.bounds)
        with bound.borrowed(seed):
            origin = widened(inputs.to(bound.device))
            views = Views(bound, origin, scope.threat)
            self.check_model(views)
            goal = Goal.against(views.exact.scores(origin), bound.reject)
            if scope.target is not None:
                goal = Goal(torch.full_like(goal.classes, scope.target), True, reject=bound.reject)
            found = self.find(views, scope.threat, origin, goal, derive(digests(origin, scope.bounds), seed))
            return restore(scope.settle(inputs, found.x.to(inputs.device)))

    def find(self, views: Views, threat: Threat, x: Tensor, goal: Goal, keys: Any) -> Found:
        oracle = views.precise if self.access == "gradients" else views.exact
        return search(self, oracle, threat, x, goal, keys, stop_early=not views.random)

    def search(self, run: Run) -> Iterator[None]:
        s, coder = run.state, self._coder(run.x.device)
        s.code = coder.encode(run.x)
        s.change, s.reach = torch.zeros_like(s.code), s.code.new_full((len(run),), self.radius)
        for step in range(self.steps):
            self._step(run, coder, step / self.steps)
            yield

    def check(self, scope: Scope) -> None:
        if self.decoder is not None:
            self._coder(torch.device("cpu")).check(scope)

    def saved(self) -> Saved:
        if self.decoder is not None:
            raise InputError(f"{self.name} fits nothing with your own decoder, so there is nothing to save.")
        return super().saved()

    def _step(self, run: Run, coder: Coder, done: float) -> None:
        s = run.state
        with torch.enable_grad():
            x = coder.decode(code := (s.code + s.change).requires_grad_(), run.x)
        drawn = x.detach().clamp(*run.bounds)
        scores, slope = run.gradient(drawn, margin)
        beyond = run.threat.size(drawn - run.x) > run.eps
        slope = pull_back(x, code, choose(beyond, run.x - drawn, slope))
        s.reach = (s.reach * torch.where(run.goal.met(scores), _SHRINK, 1 / _SHRINK)).clamp_max(self.radius)
        moved = s.change + unit(slope.nan_to_num(0, 0, 0)) * spread(s.reach * (1 - done) / 2, slope)
        s.change = _within(moved, s.reach)

    @property
    def _code(self) -> tuple[int, ...]:
        return self.latent if self.decoder is not None and isinstance(self.latent, tuple) else (self.latent,)

    def _coder(self, device: torch.device) -> Coder:
        if self.decoder is not None:
            return Coder(self.given["decoder"], self.given.get("encoder"), self._code)
        vae: Any = self.learned.net.to(device)
        return Coder(Model(vae.decoder), Model(lambda x: vae.encode(x.float())), self._code)

    def _build(self, scope: Scope) -> nn.Module:
        if self.decoder is not None:
            return nn.Module()
        return VAE(scope.shape, bounds=scope.bounds, latent=self.latent, width=self.width)

    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        """What the decoder draws from each row's own code."""
        coder = self._coder(x.device)
        return coder.decode(coder.encode(x), x).clamp(*scope.bounds)

    def _loss(self, net: Any, scope: Scope, lesson: Lesson, batch: Batch) -> Tensor:
        return net.loss(batch.x).mean()


@dataclass(frozen=True, kw_only=True)
class Natural(Latent):
    """Natural adversarial examples (Zhao et al. 2018): as `Latent`, from labels alone, with one query a step.

    It tries random codes on growing spheres, as the paper does. After a success it tries smaller ones near the best,
    where the paper draws them in all directions. The VAE takes the place of the paper's GAN and inverter.
    """

    access = "labels"
    paper = "Zhao et al. 2018"

    steps: int = 200
    radius: float = 5.0

    def _step(self, run: Run, coder: Coder, done: float) -> None:
        s = run.state
        noise, best = unit(run.random.normal(*s.code.shape[1:])), length(s.change)
        nearer = _within(s.change + noise * spread(best / 3, noise), 0.95 * best)
        change = choose(best > 0, nearer, noise * self.radius * min(4 * done, 1))
        with torch.no_grad():
            won = run.decide(coder.decode(s.code + change, run.x).clamp(*run.bounds))
        s.change = choose(won, change, s.change)


def _within(change: Tensor, radius: Tensor) -> Tensor:
    return unit(change) * spread(length(change).minimum(radius), change)
