"""Reading images between their pixels. Positions are in pixels from the centre, with y pointing down."""

import torch
from torch import Tensor
from torch.nn import functional


def axes(height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The y of each pixel, shaped (height, 1), and its x, shaped (width,)."""
    y, x = (torch.arange(side, device=like.device, dtype=like.dtype) - (side - 1) / 2 for side in (height, width))
    return y[:, None], x


def sources(y: Tensor, x: Tensor, degrees: Tensor, scale: Tensor | float = 1) -> tuple[Tensor, Tensor]:
    """Where these positions were before each row was turned anticlockwise and scaled about the centre."""
    angle = degrees.deg2rad()
    cos, sin = (angle.cos() / scale)[:, None, None], (angle.sin() / scale)[:, None, None]
    return cos * y + sin * x, cos * x - sin * y


def sample(images: Tensor, y: Tensor, x: Tensor, outside: str = "zeros") -> Tensor:
    """The bilinear value at each position. Beyond the edge lie `zeros`, or copies of the `border`."""
    height, width = images.shape[2:]
    grid = torch.stack([x * (2 / width), y * (2 / height)], 1).movedim(1, -1)
    return functional.grid_sample(images, grid, padding_mode=outside, align_corners=False)


def cut(values: Tensor, low: float, high: float) -> Tensor:
    """A clamp that passes every gradient. A plain one has none at its limits, where a search spends its time."""
    if not values.requires_grad:
        return values.clamp(low, high)
    return (values - values.detach()) + values.detach().clamp(low, high)


def window(images: Tensor, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
    """Indices into `images.flatten(2)` for one rectangle in each row, to gather or scatter by."""
    rows, channels, _, stride = images.shape
    y, x = (torch.arange(side, device=images.device) for side in (height, width))
    index = (top * stride + left)[:, None] + (y[:, None] * stride + x).flatten()
    return index[:, None].expand(rows, channels, -1)
