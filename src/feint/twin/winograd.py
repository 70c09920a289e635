"""Convolutions of 3 by 3 with a quarter of the multiplications (Lavin and Gray 2016).

A processor's direct kernel already runs at its peak, so only less arithmetic can be quicker. Each tile of 6 by 6
becomes the values of a polynomial at 36 points, where a convolution is one matrix product for each point. Rounding
errors are about three times those of the direct sum, so proofs must not use it.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.twin.convolution import Convolution

MKL_KEEPS_UP = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
"""The products go to MKL, which has to be as quick as oneDNN's convolution. With AVX-512 on AMD it is not."""
_SIDE, _TILE = 4, 6  # of a tile's output and of its input
_POINTS = (0, 1, -1, 0.5, -2)  # and infinity; these round less than the usual 2 and -2
_LEAST_CHANNELS, _MOST_CHANNELS = 64, 640  # fewer do not repay the transforms, and more take too much memory
_LEAST_TILES, _LEAST_FILL = 16, 0.6
_PIECE_ENTRIES = 1 << 19


def quickest(layer: Convolution) -> Convolution | Winograd:
    weight = layer.weight
    usual = layer.stride == layer.padding == layer.dilation == (1, 1) and layer.groups == 1
    sized = weight.shape[2:] == (3, 3) and all(_LEAST_CHANNELS <= size <= _MOST_CHANNELS for size in weight.shape[:2])
    return Winograd(layer) if MKL_KEEPS_UP and usual and sized and weight.is_cpu and weight.itemsize == 4 else layer


class Winograd:
    """`direct`, which has weights of 3 by 3, and a stride and a padding of 1."""

    def __init__(self, direct: Convolution) -> None:
        self._direct, self.bias = direct, 0.0 if direct.bias is None else direct.bias

    @cached_property
    def weight(self) -> Tensor:
        """Shaped (points, inputs, outputs)."""
        kernel, weight = _transforms()[0], self._direct.weight
        taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
        return (torch.kron(kernel, kernel) @ taps).view(_TILE**2, *weight.shape[:2]).mT

    def __call__(self, x: Tensor) -> Tensor:
        tiles = _tiles(x.shape[-2]) * _tiles(x.shape[-1])
        # The weights are four times as many, so it takes some tiles to repay reading them.
        if x.ndim != 4 or len(x) * tiles < _LEAST_TILES or x.shape[2:].numel() < _LEAST_FILL * _SIDE**2 * tiles:
            return self._direct(x)
        with torch.autocast("cpu", enabled=False):
            return _Convolve.apply(x.float(), self)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Winograd) -> Tensor:
        ctx.layer, (_, inward, outward) = layer, _transforms()
        # Autograd forbids changing a function's output in place if it is a view.
        return _convolve(x, layer.weight, layer.bias, inward, outward).detach()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        # The gradient convolves with the kernels turned half round. To turn each tile instead saves a second copy.
        _, inward, outward = _transforms()
        return _convolve(outer, ctx.layer.weight.mT, 0, inward.flip(1), outward.flip(0)), None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | float, inward: Tensor, outward: Tensor) -> Tensor:
    (count, channels, height, width), outputs = x.shape, weight.shape[2]
    rows, columns = _tiles(height), _tiles(width)
    # A few samples at a time stay in cache, but each piece reads all the weights.
    step = max(1, max(_PIECE_ENTRIES // (_TILE**2 * channels), channels) // (rows * columns))
    padded = x.new_zeros(min(step, count), _SIDE * rows + 2, _SIDE * columns + 2, channels)
    result = x.new_empty(count, rows, _SIDE, columns, _SIDE, outputs)
    for piece, out in zip(x.permute(0, 2, 3, 1).split(step), result.split(step), strict=True):
        padded[: len(piece), 1 : height + 1, 1 : width + 1] = piece
        tiles = padded[: len(piece)].unfold(1, _TILE, _SIDE).unfold(2, _TILE, _SIDE).permute(4, 5, 0, 1, 2, 3)
        values = _on_both_axes(inward, tiles).view(_TILE**2, -1, channels).bmm(weight)
        tiles = _on_both_axes(outward, values).view(_SIDE, _SIDE, len(piece), rows, columns, outputs)
        torch.add(tiles.permute(2, 3, 0, 4, 1, 5), bias, out=out)
    whole = result.view(count, _SIDE * rows, _SIDE * columns, outputs)
    return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _on_both_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    """`tiles` begin with their 6 by 6 places."""
    half = (matrix @ tiles.reshape(_TILE, -1)).view(len(matrix), _TILE, -1)
    return matrix.expand(len(matrix), -1, -1).bmm(half)


def _tiles(size: int) -> int:
    return -(-size // _SIDE)


@cache
@torch.inference_mode(False)
def _transforms() -> tuple[Tensor, ...]:
    """Toom and Cook's matrices for one axis of a kernel, of a tile's input and of its output."""

    def powers(count: int) -> Tensor:
        return torch.from_numpy(np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]]))

    # Zeros must be exact, or their products would be subnormal numbers, which are slow.
    inward = torch.linalg.inv(powers(_TILE)).round(decimals=12).T
    return tuple(matrix.float().contiguous() for matrix in (powers(3), inward, powers(_SIDE).T))
