"""The median filter, as a network of minima and maxima."""

import itertools
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from feint.defenses.filters.images import Filter, mirrored
from feint.defenses.settings import whole

_NEAR = 3 / 255
"""How far from the median a value may be and still get a good share of its gradient."""


class Median(Filter):
    """The median of each `size` by `size` window, as SciPy's `median_filter` (Xu et al. 2018, who use 2 and 3).

    Of an even number of values it takes the upper middle one. The true gradient goes to one value a window, and
    an attack soon moves another into its place, so the surrogate shares it among all that are near the median.
    """

    paper = "Xu et al. 2018"

    def __init__(self, size: int = 3) -> None:
        super().__init__()
        self.size = whole(self, "size", size, 1, 31)

    def filter(self, images: Tensor) -> Tensor:
        return _median(self._windows(self._padded(images))).clone()

    def surrogate(self, x: Tensor) -> Tensor:
        return self.pulled(x, self._pull)

    def _pull(self, images: Tensor, gradient: Tensor) -> Tensor:
        padded = self._padded(images)
        windows, total = self._windows(padded), torch.zeros_like(padded)
        shares = torch.stack(windows).sub_(_median(windows)).abs_().mul_(-1 / _NEAR).exp_()
        gradient = gradient / shares.sum(0)
        for window, share in zip(self._windows(total), shares, strict=True):
            window.addcmul_(share, gradient)
        for axis in (2, 3):
            shape = (*images.shape[: axis + 1], *padded.shape[axis + 1 :])
            total = total.new_zeros(shape).index_add_(axis, self._sources(images, axis), total)
        return total

    def _sources(self, images: Tensor, axis: int) -> Tensor:
        return mirrored(images.shape[axis], self.size // 2, (self.size - 1) // 2, images.device)

    def _padded(self, images: Tensor) -> Tensor:
        tall = images.index_select(2, self._sources(images, 2))
        return tall.gather(3, self._sources(images, 3).expand(*tall.shape[:3], -1))

    def _windows(self, padded: Tensor) -> list[Tensor]:
        """The image shifted to each place in the window."""
        height, width = (side - self.size + 1 for side in padded.shape[2:])
        places = itertools.product(range(self.size), repeat=2)
        return [padded[..., top : top + height, left : left + width] for top, left in places]


def _median(values: list[Tensor]) -> Tensor:
    values = list(values)
    for low, high, wanted in _network(len(values)):
        first, second = values[low], values[high]
        if low in wanted:
            values[low] = first.minimum(second)
        if high in wanted:
            values[high] = first.maximum(second)
    return values[len(values) // 2]


@cache
def _network(count: int) -> list[tuple[int, int, set[int]]]:
    """The exchanges of a sorting network that the middle value depends on, each with the outputs that matter."""
    needed, kept = {count // 2}, []
    for low, high in reversed(list(_merge_exchange(count))):
        if wanted := needed & {low, high}:
            kept.append((low, high, wanted))
            needed |= {low, high}
    return kept[::-1]


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's sort for any count (Knuth 1973, algorithm 5.2.2M)."""
    top = p = (1 << (count - 1).bit_length()) // 2
    while p:
        q, r, gap = top, 0, p
        while gap:
            yield from ((at, at + gap) for at in range(count - gap) if at & p == r)
            gap, q, r = q - p, q // 2, p
        p //= 2
