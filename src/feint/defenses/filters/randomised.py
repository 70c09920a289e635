"""Random changes to the input. Each row has its own draws, from PyTorch's global generator."""

import torch
from torch import Tensor

from feint.defenses.base import Defense
from feint.defenses.filters.images import Filter
from feint.defenses.settings import positive
from feint.twin.sealed import sealed


class RandomResizePad(Filter):
    """Resize to a random size, and pad with black at a random place (Xie et al. 2018).

    The paper enlarges 299 pixels to between 299 and 331, and pads to 331. Most models take one size only, so this
    shrinks to between `scale` (their 299/331) and the whole, and pads back to the input's size.
    """

    paper, random = "Xie et al. 2018", True

    def __init__(self, scale: float = 0.9) -> None:
        super().__init__()
        self.scale = positive(self, "scale", scale, 1)

    def filter(self, images: Tensor) -> Tensor:
        share, matrices = images.new_empty(len(images)).uniform_(), []
        for side in images.shape[2:]:
            least = _shortened(side, self.scale)
            size = least + (share * (side - least + 1)).floor_()
            matrices.append(_resampling(side, start=0 * size, length=0 * size + side, at=_place(side, size), size=size))
        return _resampled(images, *matrices)


class RandomCrop(Filter):
    """Crop a random window whose sides are `scale` of the image's, and resize it back (Guo et al. 2018).

    The paper averages the answers on 30 crops of 0.4, for a model trained on such. This takes one, and by default
    a larger one, which a model that was trained on whole images can still classify.
    """

    paper, random = "Guo et al. 2018", True

    def __init__(self, scale: float = 0.9) -> None:
        super().__init__()
        self.scale = positive(self, "scale", scale, 1)

    def filter(self, images: Tensor) -> Tensor:
        matrices = []
        for side in images.shape[2:]:
            length = images.new_full((len(images),), _shortened(side, self.scale))
            matrices.append(_resampling(side, _place(side, length), length, at=0 * length, size=0 * length + side))
        return _resampled(images, *matrices)


class InputDropout(Defense):
    """Set a share `rate` of the pixels to black, all channels together, in evaluation mode too.

    The rest are not scaled up as in dropout (Srivastava et al. 2014), so that the output stays within the bounds.
    """

    paper, random = "after Srivastava et al. 2014", True

    def __init__(self, rate: float = 0.1) -> None:
        super().__init__()
        self.rate = positive(self, "rate", rate, 1)

    def forward(self, x: Tensor) -> Tensor:
        shape = (len(x), 1, *x.shape[2:]) if x.ndim > 3 else x.shape
        return sealed(x, lambda x: x * torch.rand(shape, device=x.device).ge_(self.rate).to(x.dtype))


def _shortened(side: int, scale: float) -> int:
    return max(1, min(round(scale * side), side - 1))


def _place(side: int, length: Tensor) -> Tensor:
    """For each row, a random start for a stretch of this length."""
    return (torch.rand_like(length) * (side - length + 1)).floor_()


def _resampling(side: int, start: Tensor, length: Tensor, at: Tensor, size: Tensor) -> Tensor:
    """For each row, the matrix that resizes one stretch of an axis linearly to another, and leaves the rest zero."""
    start, length, at, size = (value[:, None] for value in (start, length, at, size))
    pixels = torch.arange(side, device=start.device, dtype=start.dtype)
    source = ((pixels - at + 0.5) * length / size - 0.5).clamp_min_(0).minimum(length - 1) + start
    source.masked_fill_((pixels < at) | (pixels >= at + size), -1)
    return (source[..., None] - pixels).abs_().neg_().add_(1).clamp_min_(0)


def _resampled(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return down[:, None] @ (images.flatten(1, 2) @ across.mT).view(images.shape)
