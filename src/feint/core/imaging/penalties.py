"""What makes a patch hard to print (Sharif et al. 2016). Each is a mean over the pixels of an optional mask."""

import itertools

import torch
from torch import Tensor

_INKS = (0.1, 0.5, 0.9)


def roughness(patch: Tensor, mask: Tensor | None = None) -> Tensor:
    """Total variation: how far a pixel is from its neighbours below and to the right. One value a patch.

    `patch` is shaped (..., channels, h, w). Steps that cross the edge of the mask do not count.
    """
    mask = patch.new_ones(patch.shape[-2:]) if mask is None else mask.to(patch)
    down = patch.diff(dim=-2, append=patch[..., -1:, :]) * mask.roll(-1, -2)
    across = patch.diff(dim=-1, append=patch[..., -1:]) * mask.roll(-1, -1)
    return _mean(_root((down.square() + across.square()).sum(-3)), mask)


def unprintability(patch: Tensor, mask: Tensor | None = None, palette: Tensor | None = None) -> Tensor:
    """How far a pixel, from 0 to 1, is from the nearest colour of `palette`, shaped (colours, channels).

    The paper multiplies the distances to all colours, which underflows; this takes the least, as Thys et al. 2019
    do. The default palette mixes 0.1, 0.5 and 0.9 in each channel: measure your own printer's for real use.
    """
    mask = patch.new_ones(patch.shape[-2:]) if mask is None else mask.to(patch)
    if palette is None:
        palette = torch.tensor(list(itertools.product(_INKS, repeat=patch.shape[-3])))
    squares = (patch.unsqueeze(-4) - palette.to(patch)[..., None, None]).square().sum(-3)
    return _mean(_root(squares.amin(-3)), mask)


def _root(squares: Tensor) -> Tensor:
    """A square root that has a gradient at zero."""
    return (squares + 1e-12).sqrt() - 1e-6


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum((-2, -1)) / mask.sum()
