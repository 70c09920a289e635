"""A patch on each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.imaging import Placement, place
from feint.core.imaging.layout import upright_shape
from feint.core.imaging.sampling import cut, window
from feint.core.numbers import keep_number
from feint.core.precision import to_widest_float
from feint.core.threat import Bounds
from feint.core.threats.transformation import Transformation

Shape = tuple[int, int] | tuple[str, ...]


@dataclass(frozen=True)
class Patch(Transformation):
    """The pixels under a mask may take any value. It may lie anywhere inside the image, on whole pixels.

    `shape` is a side, a height and a width, or a mask: a 2-D array of 0 and 1, or strings with # for 1. `at` fixes
    the mask's top row and left column. From there it may be turned about its centre by up to `degrees`, and scaled by
    up to the share `zoom` either way (Brown et al. 2017). What then lies outside the image is lost.

    The parameters are the row, the column, the turn and the change of scale as shares of their limits if it is
    `posed`, and the values of the patch.
    """

    norm = "Patch"

    shape: Any = 5
    at: tuple[int, int] | None = None
    degrees: float = field(default=0.0, kw_only=True)
    zoom: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _shape(self.shape))
        keep_number(self, "degrees", 0, 180)
        keep_number(self, "zoom", 0, 0.9)
        if self.at is not None:
            if not _whole_pair(self.at, 0):
                raise InputError(f"A patch's place is a row and a column, such as at=(0, 4), not {self.at!r:.60}.")
            object.__setattr__(self, "at", tuple(map(int, self.at)))

    def __str__(self) -> str:
        height, width = self.sides
        area = "".join(self.shape).count("#") if isinstance(self.shape[0], str) else height * width
        text = f"Patch {height}x{width}" if area == height * width else f"Patch of {area} pixels in {height}x{width}"
        text += "" if self.at is None else f" at {self.at[0]},{self.at[1]}"
        text += f", turned {self.degrees:g} deg" * bool(self.degrees)
        return text + f", scaled {self.zoom:.0%}" * bool(self.zoom)

    @property
    def posed(self) -> bool:
        return bool(self.degrees or self.zoom)

    @property
    def placing(self) -> int:
        """How many parameters come before the values."""
        return 4 if self.posed else 2

    @property
    def square_on(self) -> Self:
        """The same patch, neither turned nor scaled."""
        return replace(self, degrees=0, zoom=0)

    @property
    def sides(self) -> tuple[int, int]:
        return (len(self.shape), len(self.shape[0])) if isinstance(self.shape[0], str) else self.shape

    def mask(self, device: torch.device | None = None) -> Tensor:
        return _mask(self.shape, device)

    def check(self, shape: Sequence[int]) -> None:
        super().check(shape)
        shape = upright_shape(shape)
        if any(a + side > room for a, side, room in zip(self.at or (0, 0), self.sides, shape[1:], strict=True)):
            raise InputError(f"{self} does not fit inside images of {shape[1]}x{shape[2]}. Use a smaller one.")

    def freedom(self, shape: Sequence[int]) -> int:
        return self.placing + shape[0] * self.sides[0] * self.sides[1]

    def corners(self, x: Tensor, parameters: Tensor) -> Tensor:
        """The top row and left column of each patch, shaped (rows, 2)."""
        wanted = parameters[:, :2].detach().round().long()
        if self.at is not None:
            return wanted.new_tensor(self.at).expand_as(wanted)
        return wanted.clamp_min(0).minimum(wanted.new_tensor(x.shape[2:]) - wanted.new_tensor(self.sides))

    def covered(self, x: Tensor, parameters: Tensor) -> Tensor:
        """Indices into `x.flatten(2)` for the rectangle around each patch."""
        top, left = self.corners(x, parameters).unbind(1)
        return window(x, top, left, *self.sides)

    def transform(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        values = cut(parameters[:, self.placing :], *bounds)
        if self.posed:
            centres = self.corners(x, parameters) + (x.new_tensor(self.sides) - x.new_tensor(x.shape[2:])) / 2
            turn, size = parameters[:, 2:4].detach().clamp(-1, 1).unbind(1)
            at = Placement(centres[:, 0], centres[:, 1], self.degrees * turn, 1 + self.zoom * size)
            return place(x, values.unflatten(1, (-1, *self.sides)), self.mask(x.device), at)
        flat, index = x.flatten(2), self.covered(x, parameters)
        values = values.reshape(index.shape)
        return flat.scatter(2, index, values.where(self.mask(x.device).flatten(), flat.gather(2, index))).view_as(x)

    def extent(self, x: Tensor, parameters: Tensor, bounds: Bounds) -> Tensor:
        return to_widest_float(parameters.new_ones(len(x)))

    def describe(self, parameters: Tensor) -> str:
        top, left = self.at or parameters[:2].round().long().tolist()
        text = f"patch at row {top}, column {left}"
        if not self.posed:
            return text
        turn, size = parameters[2:4].clamp(-1, 1).tolist()
        return f"{text}, turn {self.degrees * turn + 0:.3g}, scale {1 + self.zoom * size:.3g}"


def _whole_pair(value: Any, least: int) -> bool:
    pair = isinstance(value, tuple | list) and len(value) == 2
    return pair and all(isinstance(part, Integral) and int(part) >= least for part in value)


def _shape(given: Any) -> Shape:
    """Two sides or rows of text, which compare, hash and go into JSON as a mask would not."""
    if _whole_pair(sides := (given, given) if isinstance(given, Integral) else given, 1):
        return int(sides[0]), int(sides[1])
    rows = given.detach().cpu().float() if isinstance(given, Tensor) else given
    if isinstance(rows, tuple | list) and all(isinstance(row, str) for row in rows):
        rows = [[cell == "#" for cell in row] for row in rows]
    try:
        mask = np.asarray(rows, dtype=float)
    except TypeError, ValueError:
        mask = np.zeros(0)
    mask = mask[0] if mask.ndim == 3 and len(mask) == 1 else mask
    if mask.ndim != 2 or not mask.any() or not np.isin(mask, (0, 1)).all():
        raise InputError("A patch takes a side in pixels, a height and a width, or a 2-D mask of 0 and some 1.")
    return mask.shape if mask.all() else tuple("".join(row) for row in np.where(mask, "#", "."))


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _mask(shape: Any, device: torch.device | None) -> Tensor:
    if isinstance(shape[0], str):
        return torch.tensor([[cell == "#" for cell in row] for row in shape], device=device)
    return torch.ones(shape, dtype=torch.bool, device=device)
