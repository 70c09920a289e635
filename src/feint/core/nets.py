"""Small networks for inputs of any shape, to fit as generators, denoisers and detectors.

They treat each row by itself and have no modes. They draw their first weights from the global generator, so build
them inside `seeded`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.threat import Bounds

_SMALLEST = 4  # no side is halved from this size or below
_WIDEST = 4  # times `width`
_LEAK = 0.1

Size = tuple[int, int]


class UNet(nn.Module):
    """From inputs to unbounded outputs of the same shape, halving the sides up to `depth` times on the way.

    With no `skips` it is a convolutional autoencoder. Its outputs start near zero.
    """

    def __init__(
        self, shape: Sequence[int], *, bounds: Bounds = (0, 1), width: int = 16, depth: int = 3, skips: bool = True
    ) -> None:
        super().__init__()
        self.down, self.skips = _Down(shape, bounds, width, depth), skips
        stages = self.down.stages
        self.middle = _layer(stages[-1][0], *stages[-1])
        self.up = nn.ModuleList(_layer(inner[0], outer[0], inner[1]) for outer, inner in pairwise(stages))
        self.mix = nn.ModuleList(_layer(stage[0], *stage) for stage in stages[:-1])
        self.last = _last(stages[0][0], _as_image(shape)[0], stages[0][1])

    def forward(self, x: Tensor) -> Tensor:
        *outer, hidden = self.down(x)
        hidden = self.middle(hidden)
        for up, mix, skip in reversed(list(zip(self.up, self.mix, outer, strict=True))):
            hidden = functional.interpolate(up(hidden), skip.shape[2:])
            hidden = mix(hidden + skip if self.skips else hidden)
        return self.last(hidden).contiguous().view(x.shape)


class Encoder(nn.Module):
    """From each input to `outputs` unbounded numbers."""

    def __init__(self, shape: Sequence[int], outputs: int, *, bounds: Bounds = (0, 1), width: int = 16) -> None:
        super().__init__()
        self.down = _Down(shape, bounds, width, None)
        channels, size = self.down.stages[-1]
        self.head = nn.Linear(channels * math.prod(size), outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.down(x)[-1].flatten(1))


class Discriminator(Encoder):
    """From each input to one logit, shaped (rows,)."""

    def __init__(self, shape: Sequence[int], *, bounds: Bounds = (0, 1), width: int = 8) -> None:
        super().__init__(shape, 1, bounds=bounds, width=width)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[:, 0]


class Decoder(nn.Module):
    """From codes of `latent` numbers to outputs of `shape`: within `bounds`, or unbounded if they are None."""

    def __init__(self, latent: int, shape: Sequence[int], *, bounds: Bounds | None = (0, 1), width: int = 16) -> None:
        super().__init__()
        self.shape, self.bounds, self.stages = tuple(shape), bounds, _stages(shape, width, None)[::-1]
        channels, size = self.stages[0]
        self.first = nn.Sequential(
            nn.Linear(latent, channels * math.prod(size)), nn.LeakyReLU(_LEAK), nn.Unflatten(1, (channels, *size))
        )
        self.up = nn.ModuleList(_layer(inner[0], *outer) for inner, outer in pairwise(self.stages))
        self.last = _last(self.stages[-1][0], _as_image(shape)[0], self.stages[-1][1])

    def forward(self, code: Tensor) -> Tensor:
        output = self.logits(code)
        return output if self.bounds is None else output.sigmoid() * (self.bounds[1] - self.bounds[0]) + self.bounds[0]

    def logits(self, code: Tensor) -> Tensor:
        """The outputs before the sigmoid that bounds them."""
        hidden = self.first(code).contiguous(memory_format=torch.channels_last)
        for up, (_, size) in zip(self.up, self.stages[1:], strict=True):
            hidden = up(functional.interpolate(hidden, size))
        return self.last(hidden).contiguous().view(-1, *self.shape)


class VAE(nn.Module):
    """A variational autoencoder (Kingma and Welling 2014) with a standard normal prior on `latent` numbers."""

    def __init__(self, shape: Sequence[int], *, bounds: Bounds = (0, 1), latent: int = 16, width: int = 16) -> None:
        super().__init__()
        self.bounds, self.latent = bounds, latent
        self.encoder = Encoder(shape, 2 * latent, bounds=bounds, width=width)
        self.decoder = Decoder(latent, shape, bounds=bounds, width=width)

    def encode(self, x: Tensor) -> Tensor:
        """The likeliest code of each input."""
        return self.encoder(x)[:, : self.latent]

    def forward(self, x: Tensor) -> Tensor:
        """Each input, rebuilt from its likeliest code."""
        return self.decoder(self.encode(x))

    def loss(self, x: Tensor, noise: float = 0.3) -> Tensor:
        """Each row's negative evidence bound, for errors of about `noise` times the range of the inputs.

        It draws from the global generator, which `Fit` seeds.
        """
        mean, log_variance = self.encoder(x).chunk(2, 1)
        log_variance = log_variance.clamp(-20, 10)
        logits = self.decoder.logits(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        # A squared error has no gradient where the sigmoid is flat, and on sparse images it gets stuck at black.
        shares = (x - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        error = functional.binary_cross_entropy_with_logits(logits, shares, reduction="none").flatten(1).sum(1)
        return error / (2 * noise) ** 2 + (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2


class _Down(nn.Module):
    """The activations of every stage, largest first."""

    def __init__(self, shape: Sequence[int], bounds: Bounds, width: int, depth: int | None) -> None:
        super().__init__()
        self.image, self.bounds, self.stages = _as_image(shape), bounds, _stages(shape, width, depth)
        self.layers = nn.ModuleList([_layer(self.image[0], *self.stages[0])])
        for (before, size), (after, halved) in pairwise(self.stages):
            self.layers.append(_layer(before, after, size, (1 + (halved[0] < size[0]), 1 + (halved[1] < size[1]))))

    def forward(self, x: Tensor) -> list[Tensor]:
        low, high = self.bounds
        centred = (x.reshape(-1, *self.image) - (low + high) / 2) * (2 / (high - low))
        hidden = [centred.contiguous(memory_format=torch.channels_last)]
        for layer in self.layers:
            hidden.append(layer(hidden[-1]))
        return hidden[1:]


def _as_image(shape: Sequence[int]) -> tuple[int, int, int]:
    """Channels, height and width: a vector is one pixel, a series one row, and a volume's slices are channels."""
    if len(shape) < 3:
        return shape[0], 1, math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _stages(shape: Sequence[int], width: int, depth: int | None) -> list[tuple[int, Size]]:
    """The channels and size of each stage, largest first. Inputs too small to halve get a wide stage instead."""
    size = _as_image(shape)[1:]
    stages = [(width if max(size) > _SMALLEST else 2 * _WIDEST * width, size)]
    while max(size) > _SMALLEST and (depth is None or len(stages) <= depth):
        high, wide = ((side + 1) // 2 if side > _SMALLEST else side for side in size)
        size = (high, wide)
        stages.append((min(2 * stages[-1][0], _WIDEST * width), size))
    return stages


def _convolution(before: int, after: int, size: Size, stride: Size = (1, 1)) -> nn.Conv2d:
    high, wide = (int(side > 1) for side in size)
    return nn.Conv2d(before, after, (1 + 2 * high, 1 + 2 * wide), stride, (high, wide))


def _layer(before: int, after: int, size: Size, stride: Size = (1, 1)) -> nn.Module:
    convolution = _convolution(before, after, size, stride)
    nn.init.kaiming_normal_(convolution.weight, _LEAK)
    return nn.Sequential(convolution, nn.LeakyReLU(_LEAK, inplace=True))


def _last(before: int, after: int, size: Size) -> nn.Module:
    convolution = _convolution(before, after, size)
    with torch.no_grad():
        for parameter in convolution.parameters():
            parameter.mul_(0.1)
    return convolution
