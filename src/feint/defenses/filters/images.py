"""What the filters of images share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.defenses.base import Defense
from feint.twin.sealed import sealed

_CACHED_ENTRIES, _GPU_ENTRIES = 1 << 16, 1 << 24


class Filter(Defense):
    """A defense that works on images, a cacheful at a time."""

    def forward(self, x: Tensor) -> Tensor:
        return sealed(x, lambda x: self.piecewise(self.filter, x))

    def filter(self, images: Tensor) -> Tensor:
        """The real thing, for images shaped (rows, channels, height, width) in float32 or wider."""
        raise NotImplementedError

    def piecewise(self, step: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise InputError(f"{self.name} works on images, and not on samples shaped {tuple(x.shape[1:])}.")
        if x.numel() == 0:
            return x
        wide = torch.promote_types(x.dtype, torch.float32)
        rows = max(1, (_CACHED_ENTRIES if x.is_cpu else _GPU_ENTRIES) // x.shape[1:].numel())
        pieces = (t.to(wide).reshape(len(x), -1, *x.shape[-2:]).split(rows) for t in (x, *others))
        parts = [step(*piece) for piece in zip(*pieces, strict=True)]
        images = parts[0] if len(parts) == 1 else torch.cat(parts)
        return (images if x.ndim == 4 else images[:, 0]).to(x.dtype)

    def pulled(self, x: Tensor, pull: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """A surrogate that costs nothing on the way forward, and whose gradient is `pull(images, gradient)`."""
        return _Pulled.apply(x, lambda gradient: self.piecewise(pull, x.detach(), gradient))


class _Pulled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pull: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.pull = pull
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.pull(gradient), None


def mirrored(size: int, before: int, after: int, device: torch.device) -> Tensor:
    """The positions along an axis that is extended by reflection about its edges, as SciPy's filters do."""
    at = torch.arange(-before, size + after, device=device) % (2 * size)
    return at.minimum(2 * size - 1 - at)
