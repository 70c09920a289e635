"""Input transforms that move pixels. Each row gets a draw of its own."""

from abc import abstractmethod
from dataclasses import dataclass
from math import radians
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.transfer.limits import Limits
from feint.attacks.transfer.transforms import Transform, is_image
from feint.core.masks import Ball
from feint.core.random import Random
from feint.core.rows import choose
from feint.core.run import Run

_OUTSIDE = 3.0


@dataclass(frozen=True, kw_only=True)
class Warp(Transform):
    """Resamples an image, with black for what comes from outside it. Other inputs pass as they are."""

    limits: ClassVar[Limits] = {"probability": (0, 1)}

    probability: float = 1.0

    @abstractmethod
    def source(self, down: Tensor, across: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        """Where each pixel comes from. Both axes run from -1 to 1, and broadcast to (rows, height, width)."""

    def __call__(self, x: Tensor, run: Run, copy: int) -> Tensor:
        # No query may differ from the clean input outside a mask, so a warp would only misplace what lies inside.
        if not is_image(x) or (isinstance(run.threat, Ball) and run.threat.mask is not None):
            return x
        down, across = (
            (torch.arange(size, device=x.device, dtype=x.dtype) + 0.5) * 2 / size - 1 for size in x.shape[2:]
        )
        down, across = torch.broadcast_tensors(*self.source(down[None, :, None], across[None, None], run.random))
        black = run.bounds[0]
        moved = functional.grid_sample(x - black if black else x, torch.stack([across, down], 3), align_corners=False)
        moved = moved + black if black else moved
        return moved if self.probability == 1 else choose(run.random.fractions() < self.probability, moved, x)


@dataclass(frozen=True)
class Resize(Warp):
    """Input diversity (Xie et al. 2019): a zoom from `low` to `high`, anywhere. Under 1 pads, and over 1 crops."""

    limits = Warp.limits | {"low": (0.05, 20), "high": (0.05, 20), "stretch": (0, 0.9)}

    low: float = 0.9
    high: float = 1.0
    stretch: float = 0.0
    """The share by which each axis may zoom more or less than that."""

    def source(self, down: Tensor, across: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        zoom = self.low * (self.high / self.low) ** random.fractions(1, 1)

        def axis(points: Tensor) -> Tensor:
            span = 1 / (zoom * (1 + self.stretch * _centred(random, 1, 1)))
            return points * span + (1 - span) * _centred(random, 1, 1)

        return axis(down), axis(across)


@dataclass(frozen=True)
class Jitter(Warp):
    """A random affine map. Each of its six entries is within `amount` of the identity's."""

    limits = Warp.limits | {"amount": (0, 1)}

    amount: float = 0.05

    def source(self, down: Tensor, across: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        a, b, c, d, e, f = (self.amount * _centred(random, 6, 1, 1)).unbind(1)
        return ((1 + a) * down + b) + c * across, ((1 + d) * across + e) + f * down


@dataclass(frozen=True)
class Shuffle(Warp):
    """Block shuffle and rotation (Wang et al. 2024), with `blocks` along each axis, turned by up to `degrees`."""

    limits = Warp.limits | {"blocks": (1, 16), "degrees": (0, 180)}

    blocks: int = 2
    degrees: float = 24.0

    def source(self, down: Tensor, across: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        row, dy, y, height = (part[:, :, None] for part in self._strips(down.flatten(), random))
        column, dx, x, width = (part[:, None] for part in self._strips(across.flatten(), random))
        angles = radians(self.degrees) * _centred(random, int(self.blocks), int(self.blocks))
        cos, sin = (part.take_along_dim(row, 1).take_along_dim(column, 2) for part in (angles.cos(), angles.sin()))
        dy, dx = (cos * dy).addcmul_(sin, dx, value=-1), (cos * dx).addcmul_(sin, dy)
        corner = (dy.abs() > height) | (dx.abs() > width)
        return dy.add_(y).masked_fill_(corner, _OUTSIDE), dx.add_(x)

    def _strips(self, points: Tensor, random: Random) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each point of an axis: its strip, its offset from the middle, where that was, and half the width."""
        widths = 1 + random.fractions(int(self.blocks))
        widths = 2 * widths / widths.sum(1, keepdim=True)
        order = random.fractions(int(self.blocks)).argsort(1)
        before, widths = (widths.cumsum(1) - 1 - widths / 2).gather(1, order), widths.gather(1, order)
        ends = widths.cumsum(1) - 1
        strip = (points[None, :, None] > ends[:, None, :-1]).sum(2)
        half = widths.gather(1, strip) / 2
        return strip, points - ends.gather(1, strip) + half, before.gather(1, strip), half + 1e-6


def _centred(random: Random, *shape: int) -> Tensor:
    return 2 * random.fractions(*shape) - 1
