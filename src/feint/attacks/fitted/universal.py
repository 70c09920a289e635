"""One change that fools the model on most inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.checks import check_counts
from feint.attacks.fitted.base import Fitted
from feint.attacks.fitted.changes import Pattern, changed
from feint.attacks.fitted.scope import Scope
from feint.core.errors import InputError
from feint.core.imaging.layout import laid_out, upright_shape
from feint.core.random import Random
from feint.core.rows import unit

_LARGE, _TILE = 128, 32


@dataclass(frozen=True, kw_only=True)
class Universal(Fitted):
    """A universal perturbation (Moosavi-Dezfooli et al. 2017).

    The paper adds up DeepFool steps, one sample at a time. This takes Adam steps on batches, as Shafahi et al. 2020
    do, weighted towards the samples near the boundary. `step_size` is a share of the budget.

    On images it may repeat one `tile` of that many pixels a side, which carries over far better from few samples
    (Huang et al. 2024). By default it does so where both sides have 128 or more. The defaults are feint's own.
    """

    paper = "Moosavi-Dezfooli et al. 2017"

    tile: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "tile")

    @property
    def perturbation(self) -> Tensor:
        """The change, shaped like one sample. `apply` adds it and cuts the sum to the bounds."""
        return self._change(self.learned.net, self.learned.scope)

    def check(self, scope: Scope) -> None:
        if self.tile is not None and len(scope.shape) != 3:
            raise InputError(f"A tile is for images, and these samples are shaped {scope.shape}. Leave it out.")

    def _build(self, scope: Scope) -> nn.Module:
        large = len(scope.shape) == 3 and sorted(scope.shape)[1] >= _LARGE
        tile = self.tile or (_TILE if large else None)
        shape = scope.shape
        if tile is not None:
            channels, height, width = upright_shape(shape)
            shape = (channels, min(tile, height), min(tile, width))
        return Pattern(0.1 * (2 * torch.rand(shape) - 1))

    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        return changed(x, self._change(net, scope), scope)

    def _change(self, net: Any, scope: Scope) -> Tensor:
        linf = scope.threat.digital.norm == "Linf"
        # Adam with a projection would settle on the gradient's sign, which in L2 is not the best direction.
        values = (net() if linf else net.values)[None]
        if values.shape[1:] != scope.shape:
            _, height, width = upright_shape(scope.shape)
            copies = values.tile(-(-height // values.shape[2]), -(-width // values.shape[3]))
            values = laid_out(copies[..., :height, :width], scope.shape)
        values = scope.threat.digital.confine(values, 0)
        return scope.threat.radius * (values if linf else unit(values))[0]
