"""Mean and Gaussian filters, as one small matrix for each axis."""

from functools import lru_cache

import torch
from torch import Tensor

from feint.defenses.filters.images import Filter, mirrored
from feint.defenses.settings import positive, whole


class _Separable(Filter):
    taps: tuple[float, ...]

    def filter(self, images: Tensor) -> Tensor:
        down, across = (_matrix(self.taps, size, images.device, images.dtype) for size in images.shape[2:])
        return down @ (images @ across.T)


class Mean(_Separable):
    """The mean of each `size` by `size` window, as SciPy's `uniform_filter` (Xu et al. 2018, local smoothing)."""

    paper = "Xu et al. 2018"

    def __init__(self, size: int = 3) -> None:
        super().__init__()
        self.size = whole(self, "size", size, 1, 255)
        self.taps = (1 / self.size,) * self.size


class Gaussian(_Separable):
    """A blur of `sigma` pixels, cut off at 4 sigma as SciPy's `gaussian_filter` (Xu et al. 2018, local smoothing).

    The default spreads a pixel as far as a mean over 3 by 3 does.
    """

    paper = "Xu et al. 2018"

    def __init__(self, sigma: float = 0.8) -> None:
        super().__init__()
        self.sigma = positive(self, "sigma", sigma, 256)
        reach = int(4 * self.sigma + 0.5)
        offsets = torch.arange(-reach, reach + 1, dtype=torch.float64, device="cpu")
        self.taps = tuple((-0.5 * (offsets / self.sigma) ** 2).softmax(0).tolist())


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _matrix(taps: tuple[float, ...], size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    sources = mirrored(size, len(taps) // 2, (len(taps) - 1) // 2, device).unfold(0, len(taps), 1)
    weights = torch.tensor(taps, device=device, dtype=dtype).expand_as(sources)
    return weights.new_zeros(size, size).scatter_add_(1, sources, weights)
