"""A patch for each image, by gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradient.aim import take_aim, targeted_dlr
from feint.attacks.spatial.places import Places
from feint.attacks.spatial.rendering import shown
from feint.core.attack import Attack
from feint.core.losses import Loss, cross_entropy
from feint.core.rows import pull_back, unit
from feint.core.run import Run
from feint.core.threats import Patch

_STEP_SIZE, _LAST_STEP, _MOMENTUM = 0.8, 0.1, 0.5


@dataclass(frozen=True)
class PatchPGD(Attack):
    """Signed gradient steps on a patch's pixels (Karmon et al. 2018), from a new place at each restart.

    The search for places is feint's own. The first start is where the gradient promises most. Then it tries up to
    `probes` plain patches all over the image, since a robust model's gradient hides its weak places. Half of the other
    starts are the best of those, a quarter follow the gradient towards a wrong class, and a quarter lie beside the
    best so far (Rao et al. 2020).
    `step_size` is the first step, as a share of the range, and later ones shrink.
    """

    norms = ("Patch",)
    paper = "Karmon et al. 2018"

    steps: int = 10
    restarts: int = 12
    step_size: float | None = None
    probes: int = 512

    def search(self, run: Run) -> Iterator[None]:
        s, threat = run.state, run.threat
        assert isinstance(threat, Patch)
        s.leads = run.goal.leads(run.score(run.x, probe=True)).nan_to_num(-torch.inf, neginf=-torch.inf)
        s.tries = torch.zeros_like(s.leads)
        places = Places(run, threat)
        warm = hasattr(s, "start")
        first = vars(s).pop("start") if warm else places.promising(cross_entropy, noise=0)
        yield from self._climb(run, threat, first, cross_entropy)
        if self.restarts > 1 and not warm:
            yield from places.scout(self.probes)
        for restart in range(self.restarts - 1):
            if warm or restart % 4 == 3:
                yield from self._climb(run, threat, places.nudged(), cross_entropy)
            elif restart % 4 == 1 or (threat.at and restart):
                loss = cross_entropy if run.goal.targeted else _aim(run)
                yield from self._climb(run, threat, places.promising(loss), loss)
            else:
                yield from self._climb(run, threat, places.scouted(), cross_entropy)

    def _climb(self, run: Run, threat: Patch, start: Tensor, loss: Loss) -> Iterator[None]:
        s, (low, high) = run.state, run.bounds
        s.patch, s.velocity = start, torch.zeros_like(start[:, threat.placing :])
        for step in range(self.steps):
            scores, gradient = run.gradient(shown(run, s.patch), loss)
            s.leads = s.leads.fmax(run.goal.leads(scores))
            s.velocity = unit(_slope(run, threat, gradient)).add_(s.velocity, alpha=_MOMENTUM)
            left = math.cos(math.pi / 2 * step / self.steps) ** 2
            size = (self.step_size or _STEP_SIZE) * (_LAST_STEP + (1 - _LAST_STEP) * left) * (high - low)
            values = s.patch[:, threat.placing :].add(s.velocity.sign(), alpha=size).clamp_(low, high)
            s.patch = torch.cat([s.patch[:, : threat.placing], values], 1)
            yield
        run.score(shown(run, s.patch))
        yield


def _slope(run: Run, threat: Patch, gradient: Tensor) -> Tensor:
    """The gradient of the patch's values, from that of the input."""
    if not threat.posed:
        return gradient.flatten(2).gather(2, threat.covered(run.x, run.state.patch)).flatten(1)
    parameters = run.state.patch.detach().requires_grad_()
    images = threat.transform(run.x, parameters, run.bounds)
    return pull_back(images, parameters, gradient)[:, threat.placing :]


def _aim(run: Run) -> Loss:
    """Aim each row at the class that has come nearest, for the tries that it has had."""
    s = run.state
    rivals = (s.leads.clamp_max(-1e-30) * (1 + s.tries) ** 2).argmax(1, keepdim=True)
    s.tries.scatter_add_(1, rivals, torch.ones_like(s.tries))
    take_aim(run, rivals[:, 0])
    return targeted_dlr
