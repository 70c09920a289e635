"""One patch that fools the model wherever it lies, on any image."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.checks import check_weights
from feint.attacks.fitted.base import Fitted
from feint.attacks.fitted.changes import Pattern
from feint.attacks.fitted.files import write_png
from feint.attacks.fitted.lesson import Batch, Lesson
from feint.attacks.fitted.scope import Scope
from feint.core.errors import InputError
from feint.core.imaging import roughness, unprintability
from feint.core.imaging.layout import upright_shape
from feint.core.random import Random
from feint.core.threat import Threat
from feint.core.threats import Patch


@dataclass(frozen=True, kw_only=True)
class AdversarialPatch(Fitted):
    """A universal patch (Brown et al. 2017), with the mask of a `Patch` threat, at a random place on each image.

    It is turned and scaled at random as far as the threat allows, in fitting and scoring alike. `smoothness` and
    `printability` weigh the terms of Sharif et al. 2016, and `palette` holds the printer's colours from 0 to 1.
    `step_size` is a share of half the range of the inputs. The defaults are feint's own.
    """

    norms = ("Patch",)
    paper = "Brown et al. 2017"
    caveat = (
        "Each image got the same patch, at one place. An attacker who chooses the place or the patch for each image "
        "breaks more: see feint.evaluate."
    )

    step_size: float = 0.3
    smoothness: float = 0.0
    printability: float = 0.0
    palette: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(self, "smoothness", "printability")
        if self.palette is not None:
            object.__setattr__(self, "palette", _colours(self.palette))

    @property
    def patch(self) -> Tensor:
        """Its values within the bounds, shaped (channels, height, width). Only those under the mask count."""
        net: Any = self.learned.net
        return net.within(self.learned.scope)

    def save_png(self, path: str | os.PathLike[str], scale: int = 1) -> None:
        """Write the patch, transparent outside its mask, with each pixel `scale` pixels wide."""
        scope = self.learned.scope
        write_png(path, self.patch, scope.bounds, _patch(scope.threat).mask(), scale)

    def export(self, folder: Path) -> None:
        if len(self.patch) in (1, 3):
            self.save_png(folder / "patch.png")

    def check_threat(self, threat: Any) -> Threat:
        if not isinstance(threat, Threat) or not isinstance(threat.digital, Patch):
            raise InputError("AdversarialPatch needs a patch as its threat: feint.Patch(8), or --threat patch:8x8.")
        return threat

    def check(self, scope: Scope) -> None:
        if self.palette is not None and len(self.palette[0]) != (channels := upright_shape(scope.shape)[0]):
            raise InputError(f"Each colour of the palette needs {channels} values: one for each channel.")

    def _build(self, scope: Scope) -> nn.Module:
        return Pattern(torch.zeros(upright_shape(scope.shape)[0], *_patch(scope.threat).sides))

    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        values = net.within(scope).to(x)
        places = x.new_tensor(upright_shape(scope.shape)[1:]) - x.new_tensor(values.shape[1:]) + 1
        corners = (random.fractions(2) * places).floor()
        pose = 2 * random.fractions(_patch(scope.threat).placing - 2) - 1
        return torch.cat([corners.to(x), pose.to(x), values.flatten().expand(len(x), -1)], 1)

    def _loss(self, net: Any, scope: Scope, lesson: Lesson, batch: Batch) -> Tensor:
        loss, shares, mask = super()._loss(net, scope, lesson, batch), (net() + 1) / 2, _patch(scope.threat).mask()
        if self.smoothness:
            loss = loss + self.smoothness * roughness(shares, mask)
        if self.printability:
            palette = None if self.palette is None else torch.tensor(self.palette)
            loss = loss + self.printability * unprintability(shares, mask, palette)
        return loss


def _patch(threat: Any) -> Patch:
    return threat.digital


def _colours(palette: Any) -> tuple[tuple[float, ...], ...]:
    try:
        colours = torch.as_tensor(palette, dtype=torch.float64)
    except TypeError, ValueError, RuntimeError:
        colours = torch.zeros(0)
    if colours.ndim != 2 or not colours.numel() or not ((colours >= 0) & (colours <= 1)).all():
        raise InputError("A palette is a list of colours from 0 to 1, such as [(0.1, 0.1, 0.1), (0.9, 0.2, 0.2)].")
    return tuple(map(tuple, colours.tolist()))
