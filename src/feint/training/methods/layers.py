"""Layers that narrow what passes through a network. Each takes channels on the axis after the samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError
from feint.twin.unmasked import through


class Standardise(nn.BatchNorm1d):
    """Batch norm for any number of axes."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class Binarise(nn.Module):
    """-1 or 1, by a learned threshold for each channel. The gradient goes straight through, as that of tanh."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = Standardise(channels)

    def forward(self, z: Tensor) -> Tensor:
        z = self.norm(z)
        return through((z > 0).to(z.dtype) * 2 - 1, z.tanh())


class Codebook(nn.Module):
    """The nearest of `codes` learned vectors to each row of its input."""

    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(codes, width) / 2)

    def forward(self, z: Tensor) -> Tensor:
        vectors = self.vectors.detach()
        # Rounding would pick other codes than the model does in full precision.
        with torch.autocast(z.device.type, enabled=False):
            distances = torch.addmm(vectors.square().sum(1), z.detach().to(vectors.dtype), vectors.T, alpha=-2)
        return self.vectors.index_select(0, distances.min(1).indices)


class Quantise(nn.Module):
    """Replaces each run of `width` channels by the nearest of `codes` vectors (van den Oord et al. 2017).

    The gradient goes straight through. Its input is standardised first, which keeps the codes in use.
    """

    def __init__(self, channels: int, codes: int = 32, width: int | None = None) -> None:
        super().__init__()
        self.width = width or max(size for size in range(1, 9) if channels % size == 0)
        if channels % self.width:
            raise InputError(f"A width of {width} does not divide the layer's {channels} channels. Give one that does.")
        self.norm = Standardise(channels, affine=False)
        self.codebook = Codebook(codes, self.width)

    def forward(self, z: Tensor) -> Tensor:
        z = self.norm(z)
        last = z.movedim(1, -1)
        codes = self.codebook(last.reshape(-1, self.width)).to(z.dtype)
        # In the memory layout of the input, since the next layer may take a view of it.
        return through(torch.empty_like(z).copy_(codes.detach().view(last.shape).movedim(-1, 1)), z)


class Bottleneck(nn.Module):
    """1 by 1 convolutions from n channels to log2 n and back, for inputs of this `shape` without the samples.

    At the start, filter i writes the bits of i. With `gated`, a learned map first says where each filter passes.
    """

    def __init__(self, shape: Sequence[int], gated: bool = False) -> None:
        super().__init__()
        channels, axes = shape[0], len(shape) - 1
        if channels < 2 or axes not in (1, 2, 3):
            raise InputError(
                f"The layer gives shape {tuple(shape)}, not a map for each of several filters. Name another."
            )
        bits = math.ceil(math.log2(channels))
        code = (torch.arange(channels) >> torch.arange(bits)[:, None] & 1) * 2 - 1
        self.encoder = nn.Parameter(code.view(bits, channels, *[1] * axes) / math.sqrt(channels))
        self.decoder = nn.Parameter(self.encoder.detach().transpose(0, 1).clone(memory_format=torch.contiguous_format))
        self.gate = nn.Parameter(torch.ones(*shape)) if gated else None

    def forward(self, z: Tensor) -> Tensor:
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[z.ndim - 3]
        if self.gate is not None:
            z = z * self.gate.sigmoid().to(z.dtype)
        return convolve(convolve(z, self.encoder), self.decoder)
