"""Rules for convolution, pooling and padding."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

Lengths = Sequence[int]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Lengths = (),
    group: int = 1,
    kernel_shape: Lengths = (),
    pads: Lengths = (),
    strides: Lengths = (),
) -> Tensor:
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    x, padding = _padded(x, _margins(x, auto_pad, pads, weight.shape[2:], strides, dilations), 0)
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, strides, padding, dilations, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Lengths = (),
    group: int = 1,
    kernel_shape: Lengths = (),
    output_padding: Lengths = (),
    pads: Lengths = (),
    strides: Lengths = (),
) -> Tensor:
    if auto_pad.startswith("SAME"):
        raise NotImplementedError("no rule for a transposed convolution with automatic padding")
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    convolve = getattr(F, f"conv_transpose{x.ndim - 2}d")
    whole = convolve(x, weight, bias, strides, 0, tuple(output_padding) or 0, group, dilations)
    margins = _margins(x, auto_pad, pads, weight.shape[2:], strides, dilations)
    return F.pad(whole, [-side for side in _last_first(margins)])


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Lengths,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Lengths = (),
    pads: Lengths = (),
    storage_order: int = 0,
    strides: Lengths = (),
) -> Tensor:
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    x, padding = _padded(x, _margins(x, auto_pad, pads, kernel_shape, strides, dilations), -math.inf)
    pool = getattr(F, f"max_pool{x.ndim - 2}d")
    return pool(x, tuple(kernel_shape), strides, padding, dilations, ceil_mode=bool(ceil_mode))


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Lengths,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Lengths = (),
    pads: Lengths = (),
    strides: Lengths = (),
) -> Tensor:
    if math.prod(dilations) != 1:
        raise NotImplementedError("no rule for dilated average pooling")
    strides = _or_ones(strides, x)
    margins = _margins(x, auto_pad, pads, kernel_shape, strides, _or_ones((), x))

    def average(values: Tensor) -> Tensor:
        values, padding = _padded(values, margins, 0)
        pool = getattr(F, f"avg_pool{x.ndim - 2}d")
        return pool(values, tuple(kernel_shape), strides, padding, bool(ceil_mode), bool(count_include_pad))

    if count_include_pad or all(before == after for before, after in margins):
        return average(x)
    return average(x) / average(x.new_ones(1, 1, *x.shape[2:]))


def pad(
    x: Tensor, pads: Lengths, fill: Any = 0, axes: Lengths = (), *, mode: str = "constant", value: float = 0
) -> Tensor:
    margins = [(0, 0)] * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        margins[axis] = (pads[place], pads[place + len(pads) // 2])
    if mode == "constant":
        return F.pad(x, _last_first(margins), value=(fill[0] if isinstance(fill, list) else fill) or value)
    if any(_last_first(margins[:2])):
        raise NotImplementedError(f"no rule for {mode} padding of channels")
    return F.pad(x, _last_first(margins[2:]), {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _or_ones(lengths: Lengths, x: Tensor) -> tuple[int, ...]:
    return tuple(lengths) or (1,) * (x.ndim - 2)


def _margins(
    x: Tensor, auto_pad: str, pads: Lengths, kernel: Lengths, strides: Lengths, dilations: Lengths
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        pads = pads or [0] * (2 * len(kernel))
        return list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True))
    margins = []
    for size, length, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + (length - 1) * dilation + 1 - size)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        margins.append((before, total - before))
    return margins


def _padded(x: Tensor, margins: list[tuple[int, int]], fill: float) -> tuple[Tensor, tuple[int, ...]]:
    """The input, and the padding that is left to an operation that pads both sides alike."""
    if all(before == after for before, after in margins):
        return x, tuple(before for before, _ in margins)
    return F.pad(x, _last_first(margins), value=fill), (0,) * len(margins)


def _last_first(margins: list[tuple[int, int]]) -> list[int]:
    return [side for pair in reversed(margins) for side in pair]
