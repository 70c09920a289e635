"""Norm balls in which only some entries may change."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.threat import Bounds, Region, Threat


@dataclass(frozen=True, repr=False)
class Mask:
    """An array of 0 and 1 as text, which compares, hashes and goes into JSON as the array would not."""

    shape: tuple[int, ...]
    cells: str

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, dict):
            return cls(tuple(given["shape"]), given["cells"])
        try:
            values = np.asarray(given.detach().cpu().float() if isinstance(given, Tensor) else given, dtype=float)
        except TypeError, ValueError:
            values = np.zeros(0)
        if values.ndim == 0 or not values.any() or not np.isin(values, (0, 1)).all():
            raise InputError("A mask is an array of 0 and some 1, with 1 for the entries that may change.")
        return cls(values.shape, "".join(np.where(values.ravel(), "1", "0")))

    def __repr__(self) -> str:
        return "mask"

    @lru_cache(maxsize=8)  # noqa: B019
    @torch.inference_mode(False)
    def on(self, device: torch.device | None = None) -> Tensor:
        return torch.tensor(np.frombuffer(self.cells.encode(), np.uint8) == ord("1"), device=device).view(self.shape)


@dataclass(frozen=True)
class Ball(Threat):
    """`mask` broadcasts against one sample, and is 1 for the entries that may change."""

    mask: Any = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask is not None:
            if self.eps is None:
                raise InputError("A mask needs a budget, such as Linf(8 / 255, mask=mask).")
            object.__setattr__(self, "mask", Mask.of(self.mask))

    def __str__(self) -> str:
        return super().__str__() + ("" if self.mask is None else " under a mask")

    def check(self, shape: Sequence[int]) -> None:
        sides = () if self.mask is None else self.mask.shape
        if len(sides) > len(shape) or any(a not in (1, b) for a, b in zip(sides[::-1], shape[::-1], strict=False)):
            raise InputError(f"A mask shaped {sides} does not fit samples shaped {tuple(shape)}. Give it that shape.")

    def confine(self, x: Tensor, origin: Tensor | float) -> Tensor:
        return x if self.mask is None else x.where(self.mask.on(x.device), origin)

    def region(self, x: Tensor, bounds: Bounds) -> Region:
        box = self._box(x, bounds)
        return Region(x, self.confine(box.low, x), self.confine(box.high, x))

    def contains(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        inside = super().contains(x, origin, bounds)
        return inside if self.mask is None else inside & (self.confine(x, origin) == x).flatten(1).all(1)

    def settle(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        return self.confine(super().settle(x, origin, bounds), origin)

    def _box(self, x: Tensor, bounds: Bounds) -> Region:
        return super().region(x, bounds)
