"""Putting a patch of any shape on images (Brown et al. 2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.imaging.sampling import axes, sample, sources, window


@dataclass(frozen=True)
class Placement:
    """For each row: the patch's centre in pixels from the image's, its turn anticlockwise, and its scale."""

    y: Tensor
    x: Tensor
    degrees: Tensor
    scale: Tensor


def place(images: Tensor, patch: Tensor, mask: Tensor, at: Placement) -> Tensor:
    """`images` with `patch` on them, which is shaped (channels, h, w) or has a row for each.

    `mask`, shaped (h, w), is the patch's opacity from 0 to 1. Only the window that the patch can reach is resampled.
    """
    rows, channels, height, width = images.shape
    mask = mask.to(patch).expand(*patch.shape[:-3], 1, -1, -1)
    # Colours are weighted by opacity before they are resampled, so that hidden ones cannot bleed into the edge.
    layers = torch.cat([patch * mask, mask], -3).expand(rows, -1, -1, -1)
    turn, (h, w) = at.degrees.deg2rad(), patch.shape[-2:]
    reach = at.scale * (turn.cos().abs() + turn.sin().abs()) * (max(h, w) + 1)
    tall, wide = (min(side, math.ceil(float(reach.detach().max())) + 2) for side in (height, width))
    top = (at.y + (height - tall) / 2).round().clamp(0, height - tall)
    left = (at.x + (width - wide) / 2).round().clamp(0, width - wide)
    y, x = axes(tall, wide, patch)
    y = y + (top - (height - tall) / 2 - at.y)[:, None, None]
    x = x + (left - (width - wide) / 2 - at.x)[:, None, None]
    colour, opacity = sample(layers, *sources(y, x, at.degrees, at.scale)).flatten(2).split([channels, 1], 1)
    flat, index = images.flatten(2), window(images, top.long(), left.long(), tall, wide)
    return flat.scatter(2, index, torch.addcmul(colour, flat.gather(2, index), 1 - opacity)).view_as(images)
