"""Views of a model under any threat."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from feint.core.imaging import Camera
from feint.core.imaging.layout import laid_out, upright
from feint.core.model import Model
from feint.core.norms import Linf, Pixels
from feint.core.oracle import Oracle
from feint.core.precision import widened
from feint.core.random import Random
from feint.core.threat import Bounds, Threat
from feint.core.threats import BlindSpot, Patch, Physical, Transformation
from feint.twin.views import Views

_DRAWS = 8
_PHOTOGRAPHED = (
    "The model saw every input through a simulated printer and camera. Each accuracy, the clean one too, is the "
    "share of right answers on fresh photographs, which had no part in the search."
)


def views_under(threat: Threat, model: Model, x: Tensor, tuning: dict[str, Any] | None) -> Views:
    views = Views(model, x, stand_in(threat.members[0], model.bounds), tuning)
    return Photographed(views, threat.camera) if isinstance(threat, Physical) else views


def stand_in(member: Threat, bounds: Bounds) -> Threat:
    """A ball that moves an input about as far, by which to judge a twin's rounding and soften its activations."""
    if isinstance(member, BlindSpot):
        return member.ball
    if isinstance(member, Patch):
        return Pixels(int(member.mask().sum()))
    return Linf((bounds[1] - bounds[0]) / 10) if isinstance(member, Transformation) else member


def through(camera: Camera, oracle: Oracle, draws: int = 1) -> Oracle:
    """`oracle` behind `camera`. The photographs come from the global generator, which `Model.borrowed` seeds."""

    def forward(x: Tensor) -> Tensor:
        wide = widened(upright(x))
        random = Random(torch.randint(1 << 62, (len(x),), device="cpu").numpy(), x.device, wide.dtype)
        return oracle.forward(laid_out(camera(wide, random, oracle.model.bounds), x.shape[1:]).to(x.dtype))

    return replace(oracle, forward=forward, draws=draws)


class Photographed(Views):
    """The same views behind a camera, which makes any model a random one."""

    def __init__(self, views: Views, camera: Camera) -> None:
        made = {name for name, value in vars(Views).items() if isinstance(value, cached_property)}
        vars(self).update({name: value for name, value in vars(views).items() if name not in made})
        self._bare, self._camera = views, camera
        self.random, self.notes = True, [*views.notes, _PHOTOGRAPHED]
        self.exact, self.plain = through(camera, views.exact), through(camera, views.plain, _DRAWS)

    @cached_property
    def precise(self) -> Oracle:
        return through(self._camera, self._bare.precise, _DRAWS)

    @cached_property
    def coarse(self) -> Oracle | None:
        return self._bare.coarse and through(self._camera, self._bare.coarse, _DRAWS)

    @cached_property
    def wary(self) -> Views:
        return Photographed(self._bare.wary, self._camera)

    def soften_for(self, threat: Threat, twin: Oracle | None = None) -> None:
        self._bare.soften_for(threat)
