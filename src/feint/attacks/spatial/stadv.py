"""Spatially transformed adversarial examples."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.checks import check_weights
from feint.attacks.moments import adam_moments
from feint.attacks.spatial.rendering import shown
from feint.core.attack import Attack
from feint.core.imaging import roughness
from feint.core.losses import LOSSES
from feint.core.rows import unit
from feint.core.run import Run
from feint.core.threats import Flow

_STEP_SIZE, _START, _MOMENTUM, _CELLS = 0.3, 0.1, 0.5, 4


@dataclass(frozen=True)
class StAdv(Attack):
    """Raises the loss, less `smoothness` times the flow's total variation in pixels (Xiao et al. 2018).

    The loss and the weight are the paper's. It runs L-BFGS with no limit on the flow. This keeps within the threat's
    limit, of which `step_size` is a share, and blurs the gradient, less at each step. Halfway it drops the penalty
    and runs Adam, so that a smooth flow is found where there is one, and a rough one where there is not.
    """

    norms = ("Flow",)
    paper = "Xiao et al. 2018"

    steps: int = 100
    step_size: float | None = None
    smoothness: float = 0.05
    loss: str = "margin"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(self, "smoothness")

    def search(self, run: Run) -> Iterator[None]:
        s, threat = run.state, run.threat
        assert isinstance(threat, Flow)
        pixels, size = run.x.shape[2:].numel(), self.step_size or _STEP_SIZE
        # With no flow, every pixel sits on a kink of the interpolation and sees only two of its neighbours.
        s.flow = (
            vars(s).pop("start") if hasattr(s, "start") else _START * run.random.signs(2).repeat_interleave(pixels, 1)
        )
        s.velocity, s.mean, s.square = (torch.zeros_like(s.flow) for _ in range(3))
        smooth = self.steps // 2 if self.smoothness else 0
        for step in range(smooth):
            slope = self._slope(run, threat, self.smoothness).unflatten(1, (2, *run.x.shape[2:]))
            s.velocity = unit(_blurred(slope, step / smooth).flatten(1)).add_(s.velocity, alpha=_MOMENTUM)
            s.flow = s.flow.add(functional.normalize(s.velocity, torch.inf), alpha=size / 2).clamp_(-1, 1)
            yield
        for step in range(left := self.steps - smooth):
            mean, scale = adam_moments(run, self._slope(run, threat, 0), step + 1, 1e-30)
            s.flow = s.flow.addcdiv(mean, scale, value=size * min(1, 4 - 4 * step / left)).clamp_(-1, 1)
            yield
        run.score(shown(run, s.flow))
        yield

    def _slope(self, run: Run, threat: Flow, weight: float) -> Tensor:
        run.state.parameters, flow = run.state.flow, run.state.flow.detach().requires_grad_()
        images, sides = threat.transform(run.x, flow, run.bounds), run.x.shape[2:]
        _, gradient = run.gradient(images.detach().clamp(*run.bounds), LOSSES[self.loss])
        gained = (images * gradient).sum()
        if weight:
            gained = gained - weight * threat.shift * sides.numel() * roughness(flow.unflatten(1, (2, *sides))).sum()
        return torch.autograd.grad(gained, flow)[0]


def _blurred(fields: Tensor, done: float) -> Tensor:
    """By way of a grid that grows from a few cells a side to half of the pixels."""
    high, wide = (max(1, round(_CELLS * (side / 2 / _CELLS) ** done)) for side in fields.shape[2:])
    coarse = functional.adaptive_avg_pool2d(fields, (high, wide))
    return functional.interpolate(coarse, fields.shape[2:], mode="bilinear")
