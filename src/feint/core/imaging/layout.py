"""Images for a model that takes its channels last."""

from collections.abc import Sequence

from torch import Tensor

_MOST_CHANNELS = 4


def channels_last(shape: Sequence[int]) -> bool:
    """Whether one image of this shape has its channels last."""
    return shape[0] > _MOST_CHANNELS >= shape[2]


def upright_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if channels_last(shape) else tuple(shape)


def upright(x: Tensor) -> Tensor:
    """A batch of images with its channels first."""
    return x.movedim(-1, 1).contiguous() if channels_last(x.shape[1:]) else x


def laid_out(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Upright images, as samples of this shape."""
    return images.movedim(1, -1).contiguous() if channels_last(shape) else images
