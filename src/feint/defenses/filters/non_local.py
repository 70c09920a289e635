"""Non-local means. Images are laid out (channel, row, column, image), so that even small ones make long runs."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.defenses.filters.images import Filter, mirrored
from feint.defenses.settings import positive, whole

_FAINTEST = -30.0  # smaller weights add nothing, and subnormal numbers are slow
_Place = tuple[slice, slice]


class _Pairs(NamedTuple):
    """The pixels that lie one offset apart. A weight serves both of its pixels."""

    offset: tuple[int, int]
    here: _Place
    there: _Place
    weights: Tensor


class NonLocalMeans(Filter):
    """Average each pixel with those in a `search` window whose `patch` looks like its own (Buades et al. 2005).

    A pixel's weight is exp(-d / h²), where d is the mean squared difference between the patches and h is
    `strength` grey levels out of 255. The defaults are those of Xu et al. 2018. Unlike the OpenCV function that
    they call, it compares colours as they are and not in CIELAB. The gradient is exact, and is worked out afresh
    on the way back, since keeping every offset's weights would take a hundred times the images' memory.
    """

    paper = "Buades et al. 2005; Xu et al. 2018"

    def __init__(self, search: int = 11, patch: int = 3, strength: float = 4.0) -> None:
        super().__init__()
        self.search, self.patch = whole(self, "search", search, 3, 63), whole(self, "patch", patch, 1, 31)
        self.strength = positive(self, "strength", strength)
        if not self.search % 2 == self.patch % 2 == 1:
            raise InputError(f"{self.name}'s search and patch must be odd, not {search} and {patch}.")

    def filter(self, images: Tensor) -> Tensor:
        values = images.movedim(0, -1).contiguous()
        pairs, total = self._weights(self._padded(values))
        return _sums(values, pairs).div_(total).movedim(-1, 0).contiguous()

    def surrogate(self, x: Tensor) -> Tensor:
        return self.pulled(x, self._pull)

    def _pull(self, images: Tensor, gradient: Tensor) -> Tensor:
        values, gradient = (t.movedim(0, -1).contiguous() for t in (images, gradient))
        pairs, total = self._weights(padded := self._padded(values))
        gradient = gradient / total
        level = (gradient * _sums(values, pairs)).sum(0).div_(total)
        by_patches = torch.zeros_like(padded)
        for offset, here, there, weights in pairs:
            slope = level[here] + level[there]
            for channel, pull in zip(values, gradient, strict=True):
                slope.addcmul_(pull[here], channel[there], value=-1).addcmul_(pull[there], channel[here], value=-1)
            slope = _smeared(_smeared(slope.mul_(weights), 0, self.patch), 1, self.patch)
            here, there = _overlap(padded.shape[1:3], *offset)
            change = (padded[:, *here] - padded[:, *there]).mul_(slope)
            by_patches[:, *here].add_(change)
            by_patches[:, *there].sub_(change)
        for axis in (1, 2):
            shape = (*values.shape[: axis + 1], *padded.shape[axis + 1 :])
            by_patches = values.new_zeros(shape).index_add_(axis, self._sources(values, axis), by_patches)
        return _sums(gradient, pairs).add_(by_patches, alpha=2 * self._scale(values)).movedim(-1, 0).contiguous()

    def _scale(self, values: Tensor) -> float:
        return 255 / self.strength / self.patch / len(values) ** 0.5

    def _sources(self, values: Tensor, axis: int) -> Tensor:
        return mirrored(values.shape[axis], self.patch // 2, self.patch // 2, values.device)

    def _padded(self, values: Tensor) -> Tensor:
        """With room for the patches at the edges, and scaled so that squared differences add up to d / h²."""
        padded = values.index_select(1, self._sources(values, 1)).index_select(2, self._sources(values, 2))
        return padded.mul_(self._scale(values))

    def _weights(self, padded: Tensor) -> tuple[list[_Pairs], Tensor]:
        """The pairs for half of the offsets, and every pixel's total weight."""
        (height, width), reach = (side - self.patch + 1 for side in padded.shape[1:3]), self.search // 2
        pairs, total = [], torch.ones_like(padded[0, :height, :width])
        for offset in itertools.product(range(reach + 1), range(-reach, reach + 1)):
            if offset <= (0, 0) or offset[0] >= height or abs(offset[1]) >= width:
                continue
            here, there = _overlap(padded.shape[1:3], *offset)
            first, *others = padded[:, *here] - padded[:, *there]
            distance = first.square_()
            for other in others:
                distance.addcmul_(other, other)
            weights = _windowed(_windowed(distance, 0, self.patch), 1, self.patch).neg_().clamp_min_(_FAINTEST).exp_()
            here, there = _overlap((height, width), *offset)
            total[here].add_(weights)
            total[there].add_(weights)
            pairs.append(_Pairs(offset, here, there, weights))
        return pairs, total


def _sums(values: Tensor, pairs: list[_Pairs]) -> Tensor:
    sums = values.clone()
    for _, here, there, weights in pairs:
        sums[:, *here].addcmul_(values[:, *there], weights)
        sums[:, *there].addcmul_(values[:, *here], weights)
    return sums


def _overlap(size: tuple[int, ...], down: int, across: int) -> tuple[_Place, _Place]:
    """The pixels that have a partner at this offset, and those partners."""
    left, right = max(-across, 0), max(across, 0)
    return (slice(size[0] - down), slice(left, size[1] - right)), (slice(down, None), slice(right, size[1] - left))


def _windowed(values: Tensor, axis: int, size: int) -> Tensor:
    """The sum of each window along an axis."""
    first, *others = (values.narrow(axis, start, values.shape[axis] - size + 1) for start in range(size))
    return sum(others, first)


def _smeared(values: Tensor, axis: int, size: int) -> Tensor:
    """The transpose of `_windowed`."""
    total = values.new_zeros([side + (size - 1) * (at == axis) for at, side in enumerate(values.shape)])
    for start in range(size):
        total.narrow(axis, start, values.shape[axis]).add_(values)
    return total
