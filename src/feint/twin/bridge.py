"""A linear stand-in for whatever comes before a model's first layer (BPDA, Athalye et al. 2018)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Layout = Callable[[Tensor], Tensor]
_LEAST_FIT = 0.05
_MOST_CHANNELS = 16


@dataclass(frozen=True)
class Bridge:
    """Moves the input's entries to where the first layer has them, then mixes its channels."""

    layout: Layout
    mix: Tensor
    """Shaped (channels out, channels in), or one scale for each channel."""
    fit: float
    """The share of the variance at the first layer that it explains."""

    def __call__(self, x: Tensor) -> Tensor:
        moved = self.layout(x).movedim(1, -1)
        mixed = moved * self.mix if self.mix.ndim == 1 else (moved[..., None, :] * self.mix).sum(-1)
        return mixed.movedim(-1, 1)


def fit_bridge(x: Tensor, z: Tensor) -> Bridge | None:
    """The bridge that best explains the first layer's input `z` from the model's input `x`, if any does."""
    if len(z) != len(x) or z.ndim < 2:
        return None
    bridges = [_regress(layout, x, z.nan_to_num()) for layout in _layouts(x.shape[1:], z.shape[1:])]
    return max((b for b in bridges if b is not None and b.fit > _LEAST_FIT), key=lambda b: b.fit, default=None)


def _layouts(source: torch.Size, target: torch.Size) -> Iterator[Layout]:
    if source.numel() == target.numel():
        yield lambda x: x.reshape(-1, *target)
        if len(source) > 1:
            yield lambda x: x.movedim(1, -1).reshape(-1, *target)
            yield lambda x: x.movedim(-1, 1).reshape(-1, *target)
            yield lambda x: x.flip(-1).reshape(-1, *target)
    if len(source) == len(target) == 3 and source != target:
        yield lambda x: functional.interpolate(x, target[1:], mode="bilinear", antialias=True)
        yield lambda x: _centre(x, target[1:])
        enlarged = [round(size / 0.875) for size in target[1:]]  # ImageNet's resize before its crop
        yield lambda x: _centre(functional.interpolate(x, enlarged, mode="bilinear", antialias=True), target[1:])


def _centre(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Crop or pad evenly on all sides."""
    rows, columns = size[0] - x.shape[2], size[1] - x.shape[3]
    return functional.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def _regress(layout: Layout, x: Tensor, z: Tensor) -> Bridge | None:
    inputs, outputs = (v.movedim(1, -1).flatten(0, -2).cpu().double() for v in (layout(x), z))
    inputs, outputs = inputs - inputs.mean(0), outputs - outputs.mean(0)
    if z.ndim > 2 and max(inputs.shape[1], outputs.shape[1]) <= _MOST_CHANNELS:
        mix = torch.linalg.lstsq(inputs, outputs, driver="gelsd").solution.T
        left = outputs - inputs @ mix.T
    elif inputs.shape == outputs.shape:
        # Few samples say little about one feature, so each leans on the slope of them all.
        products, squares = (inputs * outputs).sum(0), inputs.square().sum(0)
        mix = (products + products.mean()) / (squares + squares.mean())
        left = outputs - inputs * mix
    else:
        return None
    return Bridge(layout, mix.to(x), float(1 - left.square().sum() / outputs.square().sum()))
