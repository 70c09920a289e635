"""The gradient attack that `evaluate` uses on flows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from feint.attacks.gradient.aim import take_aim, targeted_dlr, wanted_classes
from feint.attacks.spatial.rendering import shown
from feint.core.attack import Attack
from feint.core.losses import Loss, cross_entropy
from feint.core.rows import unit
from feint.core.run import Run
from feint.core.threats import Flow
from feint.evaluation.composite.reach import extremes

_MOMENTUM, _LAST_STEP = 0.3, 0.05


@dataclass(frozen=True)
class FlowClimb(Attack):
    """Each pixel moves towards whichever of some extreme flows brings it the value that the gradient wants most.

    A flow's own gradient is zero wherever the image is flat, and blind to a better value one pixel further on.
    The first climb is on the cross-entropy, and one more follows for each of `rivals` wrong classes.
    """

    norms = ("Flow",)

    steps: int = 10
    rivals: int | None = None
    step_size: float = 2.0

    def search(self, run: Run) -> Iterator[None]:
        s, threat = run.state, run.threat
        assert isinstance(threat, Flow)
        tried, values = zip(*extremes(threat, run.x, run.bounds, 1), strict=True)
        moves, s.values, pixels = torch.stack(tried), torch.stack(values, 3), run.x.shape[2:].numel()
        del values
        s.rivals = wanted_classes(run.score(run.x, probe=True), run.goal, self.rivals or 1)

        def climb(loss: Loss) -> Iterator[None]:
            s.flow = vars(s).pop("start") if hasattr(s, "start") else 0.5 * run.random.uniform(2 * pixels)
            s.velocity = torch.zeros_like(run.x)
            for step in range(self.steps):
                s.velocity = unit(run.gradient(shown(run, s.flow), loss)[1]).add_(s.velocity, alpha=_MOMENTUM)
                best = (s.values * s.velocity.flatten(2)[..., None]).sum(1).max(2).indices
                size = _LAST_STEP + self.step_size * math.cos(math.pi / 2 * step / max(self.steps - 1, 1)) ** 2
                s.flow = moves[best].transpose(1, 2).flatten(1).clamp(s.flow - size, s.flow + size)
                yield
            run.score(shown(run, s.flow))
            yield

        yield from climb(cross_entropy)
        for rank in range(s.rivals.shape[1] if self.rivals else 0):
            take_aim(run, s.rivals[:, rank])
            yield from climb(cross_entropy if run.goal.targeted else targeted_dlr)
