"""What an input transform is, and those that leave pixels in place."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks.transfer.limits import Limits, check_limits
from feint.core.run import Run

_LEAST_SIDE = 16


def is_image(x: Tensor) -> bool:
    """Whether `x` is a batch of images that are large enough for a move of one pixel to be a small one."""
    return x.ndim == 4 and min(x.shape[2:]) >= _LEAST_SIDE


@dataclass(frozen=True)
class Transform(ABC):
    """A differentiable change to the input, made before a surrogate sees it."""

    limits: ClassVar[Limits] = {}

    def __post_init__(self) -> None:
        check_limits(self, self.limits)

    @abstractmethod
    def __call__(self, x: Tensor, run: Run, copy: int) -> Tensor:
        """`x` changed, with draws from `run.random`. `copy` counts the gradients of one step from 0."""


@dataclass(frozen=True)
class Scale(Transform):
    """Scale invariance (Lin et al. 2020): each copy has half the brightness of the one before."""

    def __call__(self, x: Tensor, run: Run, copy: int) -> Tensor:
        black = run.bounds[0]
        return (x - black) / 2**copy + black if copy else x


@dataclass(frozen=True)
class Noise(Transform):
    """Adds a random change of up to `size` times the budget."""

    limits: ClassVar[Limits] = {"size": (0, 100)}

    size: float = 1.0

    def __call__(self, x: Tensor, run: Run, copy: int) -> Tensor:
        return x.add(run.threat.noise(run.random, x.shape[1:]), alpha=self.size * run.eps) if self.size else x


@dataclass(frozen=True)
class Translate(Transform):
    """Translation invariance (Dong et al. 2019): the image stays, and its gradient is blurred.

    The blur is a Gaussian of `sigma` pixels. It stands for a weighted mean of the gradients of shifted copies.
    """

    limits: ClassVar[Limits] = {"sigma": (0, 1000)}

    sigma: float = 2.0

    def __call__(self, x: Tensor, run: Run, copy: int) -> Tensor:
        if not (self.sigma and is_image(x)):
            return x
        down, across = (_gaussian(size, self.sigma, x.device, x.dtype) for size in x.shape[2:])
        x = x.view_as(x)
        x.register_hook(lambda gradient: down @ (gradient @ across))
        return x


@lru_cache(maxsize=4)
def _gaussian(size: int, sigma: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The blur of one axis as a matrix, which is faster than a convolution of each channel."""
    points = torch.arange(size, device=device, dtype=dtype)
    gaps = (points[:, None] - points) / sigma
    weights = (-gaps.square() / 2).exp() * (gaps.abs() <= 4)
    return weights / weights[size // 2].sum()
