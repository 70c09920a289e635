"""Small changes to images that keep their class."""

import torch
from torch import Tensor

from feint.core.random import Random
from feint.core.rows import choose

_SIDE_PER_SHIFT = 16


def augmented(x: Tensor, kind: str, random: Random) -> Tensor:
    """Each image moved by up to a sixteenth of its side, with its edge repeated; for `flip`, half are mirrored too."""
    if kind == "none":
        return x
    if kind == "flip":
        x = choose(random.fractions() < 0.5, x.flip(3), x)
    for axis in (2, 3):
        side = x.shape[axis]
        reach = max(1, side // _SIDE_PER_SHIFT)
        at = (torch.arange(side, device=x.device) + random.integers(2 * reach + 1, 1) - reach).clamp_(0, side - 1)
        x = x.gather(axis, (at[:, None, :, None] if axis == 2 else at[:, None, None]).expand_as(x))
    return x
