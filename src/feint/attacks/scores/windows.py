"""Boxes within inputs of any shape, as positions in the flattened row."""

import math

import torch
from torch import Tensor

from feint.core.random import Random


class Windows:
    """The boxes that cover about `fraction` of the positions, across all channels.

    The first axis of a sample holds its channels, unless it is the only one. A `centred` box has a middle
    and a ring around it: odd sides, of 3 or more where the input is large enough to spare them.

    `movable` is 1 for the entries of a row that may change. Where some may not, `fraction` is of the least box that
    holds the rest, and each box lies around one of them.
    """

    def __init__(self, x: Tensor, fraction: float, *, centred: bool = False, movable: Tensor | None = None) -> None:
        self.channels, *self.extent = x.shape[1:] if x.ndim > 2 else (1, x.shape[1])
        self.movable = None if movable is None or movable.all() else movable.reshape(self.channels, *self.extent)
        places = None if self.movable is None else self.movable.amax(0).nonzero()
        span = self.extent if places is None else (places.amax(0) - places.amin(0) + 1).tolist()
        scale = fraction ** (1 / max(sum(size > 1 for size in span), 1))
        self.sides = [max(round(size * scale), 1) for size in span]
        if centred:
            pairs = zip(self.sides, span, strict=True)
            self.sides = [min(max(side, min(3, size // 4)) | 1, size) for side, size in pairs]
        positions = torch.arange(x.shape[1:].numel(), device=x.device).view(self.channels, *self.extent)
        self._first = positions[(slice(None), *map(slice, self.sides))].flatten()
        self._strides = positions.new_tensor(positions.stride()[1:])
        self._room = x.new_tensor(self.extent) - x.new_tensor(self.sides) + 1
        self._corners = None
        if places is not None:
            sides = places.new_tensor(self.sides)
            self._corners = (places - sides // 2).clamp_(places.amin(0), places.amax(0) + 1 - sides)

    def draw(self, random: Random) -> Tensor:
        """A box for each row, anywhere up to the edges, shaped (rows, channels * positions)."""
        if self._corners is None:
            corner = (random.fractions(len(self.sides)) * self._room).long()
        else:
            corner = self._corners[random.integers(len(self._corners))]
        return self._first + (corner * self._strides).sum(1, keepdim=True)

    def by_channel(self, values: Tensor) -> Tensor:
        """What was gathered from a box, shaped (rows, channels, positions)."""
        return values.view(len(values), self.channels, math.prod(self.sides))
