"""Frozen convolutions whose input gradient is quick even with few input channels.

CPU kernels vectorise over the channels that they write, so the gradient of a first layer, with one or three
channels, can cost more than the rest of a small network. Here that gradient is an ordinary convolution that
writes a whole block of pixels as channels.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LANES = 16
_BLOCK_OUTPUTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class _Tiling:
    """How one axis of the gradient is cut into blocks, and the convolution that fills them."""

    block: int
    offset: int
    """How far before the first pixel the first block starts."""
    stride: int
    padding: int
    taps: int
    blocks: int

    @classmethod
    def best(cls, size: int, kernel: int, stride: int, padding: int, outputs: int) -> _Tiling:
        """The cheapest tiling in which a block spans `outputs` outputs of the forward convolution."""
        length, block = (size + 2 * padding - kernel) // stride + 1, outputs * stride
        options = []
        for offset in range(block):
            first = -((offset + kernel - 1 - padding) // stride)
            last = (block - 1 - offset + padding) // stride
            overhang = outputs * (math.ceil((size + offset) / block) - 1) + last - (length - 1)
            pad = max(-first, overhang, 0)
            taps = last + pad + 1
            options.append(cls(block, offset, outputs, pad, taps, (length + 2 * pad - taps) // outputs + 1))
        return min(options, key=lambda tiling: tiling.blocks * tiling.taps)

    def taps_of(self, kernel: int, stride: int, padding: int) -> Tensor:
        """For each pixel of a block and each tap, the forward kernel's index; `kernel` where there is none."""
        pixels, taps = torch.arange(self.block)[:, None], torch.arange(self.taps) - self.padding
        index = pixels - self.offset + padding - stride * taps
        return index.where((index >= 0) & (index < kernel), kernel)


class Convolution:
    """`conv2d` with fixed weights in one type, channels last, for inputs of one height and width."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: tuple[int, int],
        padding: tuple[int, int],
        dilation: tuple[int, int],
        groups: int,
        size: tuple[int, int],
    ) -> None:
        self.weight, self.bias = _channels_last(weight), bias
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.size, self.channels = size, weight.shape[1]
        thin = self.channels < _LANES or (self.channels == _LANES and max(stride) > 1)
        # With one channel in channels-last, oneDNN returns garbage where the result is one column wide.
        self.blocked = thin and len(weight) > 1 and weight.is_cpu and groups == 1 and dilation == (1, 1)
        if self.blocked:
            self._prepare_gradient()

    def __call__(self, x: Tensor) -> Tensor:
        if self.blocked and x.requires_grad and x.shape[2:] == self.size:
            return _BlockedGradient.apply(x, self)
        return self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cpu and x.shape[1] in (2, 3, 4) and x.stride(3) == 1:
            x = torch.stack(x.unbind(1), 3).permute(0, 3, 1, 2)  # several times faster than `contiguous`
        return functional.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def gradient(self, outer: Tensor, planar: bool) -> Tensor:
        """The input gradient: channels first if `planar`, else channels last."""
        rows, columns = self._tilings
        blocks = functional.conv2d(
            outer, self._kernels[planar], None, (rows.stride, columns.stride), (rows.padding, columns.padding)
        ).permute(0, 2, 3, 1)
        height, width = rows.blocks * rows.block, columns.blocks * columns.block
        if planar:
            blocks = blocks.unflatten(3, (self.channels, rows.block, columns.block))
            whole = blocks.permute(0, 3, 1, 4, 2, 5).reshape(-1, self.channels, height, width)
        else:
            blocks = blocks.unflatten(3, (rows.block, -1)).transpose(2, 3)
            whole = blocks.reshape(-1, height, width, self.channels).permute(0, 3, 1, 2)
        return whole.narrow(2, rows.offset, self.size[0]).narrow(3, columns.offset, self.size[1])

    def _prepare_gradient(self) -> None:
        axes = list(zip(self.size, self.weight.shape[2:], self.stride, self.padding, strict=True))
        choices = ([_Tiling.best(*axis, outputs) for outputs in _BLOCK_OUTPUTS] for axis in axes)
        self._tilings = rows, columns = min(itertools.product(*choices), key=self._cost)
        kernel = functional.pad(self.weight, (0, 1, 0, 1))
        kernel = kernel[:, :, rows.taps_of(*axes[0][1:])][..., columns.taps_of(*axes[1][1:])]
        # Now (outputs, channels, pixel row, tap row, pixel column, tap column).
        self._kernels = {
            True: _channels_last(kernel.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)),
            False: _channels_last(kernel.permute(2, 4, 1, 0, 3, 5).flatten(0, 2)),
        }

    def _cost(self, tilings: tuple[_Tiling, ...]) -> float:
        """Roughly the multiplications that a core could do in the time that these tilings take."""
        rows, columns = tilings
        written = math.ceil(rows.block * columns.block * self.channels / _LANES) * _LANES
        per_block = rows.taps * columns.taps * len(self.weight) * (written + _LANES)
        # Putting the pixels back in order costs by the run, not by the entry.
        runs = rows.block * (self.channels if self.channels <= 4 else 1)
        return rows.blocks * columns.blocks * (per_block + 200 * runs)


class _BlockedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolution: Convolution) -> Tensor:
        ctx.convolution, ctx.planar, ctx.dtype = convolution, x.stride(3) == 1, x.dtype
        return convolution.forward(x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        return ctx.convolution.gradient(outer, ctx.planar).to(ctx.dtype), None


def _channels_last(weight: Tensor) -> Tensor:
    # Unlike `contiguous`, this sets the strides even with one channel, and so selects the kernel.
    return torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
