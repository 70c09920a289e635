"""PyTorch's layers as nodes. Each rule takes the call and its ATen arguments, and names the entries of the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from feint.proofs.layout import Maps
from feint.proofs.linear import Affine, Averaging, Convolution, Dense, Scale
from feint.proofs.tracing.builder import Builder, Flat, NoRule, Operand, Traced, inverse


@dataclass(frozen=True)
class Call:
    builder: Builder
    func: Callable[..., Any]
    shape: torch.Size
    """Of the first result."""

    def on_maps(self, x: Traced, rule: Affine, shape: Sequence[int]) -> Tensor:
        """Apply a rule that takes and gives maps with their channels last."""
        flat = self.builder.flat(x.moved(lambda tensor: tensor.movedim(1, -1))).apply(rule, size=math.prod(shape))
        return Maps(tuple(shape)).unfold(self.builder.names(flat)).reshape(self.shape)


def _convolution(call: Call, x: Traced, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    _constant(weight, bias)
    weight = call.builder.constant(weight)
    weight = weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight
    if bias is not None:
        bias = call.builder.constant(bias).repeat(call.shape.numel() // len(bias))
    rule = Convolution(weight, Maps(x.names.shape), Maps(call.shape), geometry[:6], bias=bias)
    return call.on_maps(x, rule, call.shape)


def _product(call: Call, a: Any, b: Any, bias: Operand | None = None) -> Tensor:
    """Of matrices, batches of matrices or vectors, of which one side is constant."""
    builder, swapped = call.builder, isinstance(b, Traced)
    _constant(a if swapped else b)
    x, weight = (b.moved(_transposed), _transposed(a)) if swapped else (a, b)
    weight = builder.constant(weight[:, None] if weight.ndim == 1 else weight)
    weight = weight.reshape(-1, *weight.shape[-2:])
    if x.names.numel() == weight.shape[1] and (places := builder.places(x)) is not None:
        # Reordering the weights once saves reordering every bound.
        order = inverse(places)
        x, weight = x.moved(lambda tensor: tensor.flatten()[order]), weight[:, order]
    rule = Dense(weight, x.names.numel() // weight.shape[1])
    if isinstance(bias, Tensor):
        rule.bias = (_transposed if swapped else torch.clone)(builder.constant(bias).expand(call.shape)).flatten()
    names = builder.names(builder.flat(x).apply(rule, size=call.shape.numel()))
    turned = swapped and len(call.shape) > 1
    names = names.view(*call.shape[:-2], call.shape[-1], -1).mT if turned else names.view(call.shape)
    return builder.entrywise(Flat.__add__, Traced(names, names), bias) if isinstance(bias, Traced) else names


def _product_and_sum(call: Call, bias: Operand, a: Operand, b: Operand, beta: float, alpha: float) -> Tensor:
    if (beta, alpha) != (1, 1) or not (isinstance(a, Traced) or isinstance(b, Traced)):
        raise NoRule("scales a product of matrices as it adds to it")
    return _product(call, a, b, bias)


def _batch_norm(call: Call, x: Traced, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    """The options end with the momentum and epsilon. Before them may come whether it is training."""
    if variance is None or not isinstance(variance, Tensor) or any(options[:-2]):
        raise NoRule("normalises with the statistics of its own input")
    _constant(weight, bias, mean)
    factor = (variance + options[-1]).rsqrt() * (1 if weight is None else weight)
    columns = (part.view(-1, *[1] * (x.names.ndim - 2)) for part in (mean, factor, 0 * mean if bias is None else bias))
    return call.builder.entrywise(lambda z, m, f, b: (z - m).apply(Scale(f, bias=b)), x, *columns)


def _averaging(axes: int, call: Call, x: Traced, *options: Any) -> Tensor:
    x = x.moved(lambda tensor: tensor.reshape(-1, *tensor.shape[-axes - 1 :]))
    shape = (*x.names.shape[:2], *call.shape[-axes:])
    func = call.func  # the rule must not hold on to the builder
    sides = [-(-size // results) + 1 for size, results in zip(x.names.shape[2:], shape[2:], strict=True)]
    if func.__name__.startswith("avg_pool"):
        sides = (list(options[0]) * axes)[:axes]
        if (options[-1] or 1) < 0:
            raise NoRule("averages with a negative divisor")
    rule = Averaging(lambda maps: func(maps, *options), Maps(x.names.shape), math.prod(sides))
    return call.on_maps(x, rule, shape)


def _reduced_last(x: Traced, axes: Sequence[int] | int | None) -> Traced:
    """Shaped (results, entries of each)."""
    axes = [axes] if isinstance(axes, int) else list(axes or range(x.names.ndim))
    count = math.prod(x.names.shape[axis] for axis in axes)
    return x.moved(lambda tensor: tensor.movedim(axes, list(range(-len(axes), 0))).reshape(-1, count))


def _total(mean: bool, call: Call, x: Traced, axes: Sequence[int] | None = None, *options: Any) -> Tensor:
    x = _reduced_last(x, axes).moved(lambda tensor: tensor[None])
    _, results, count = x.names.shape
    function = partial(torch.mean if mean else torch.sum, dim=2, keepdim=True)
    return call.on_maps(x, Averaging(function, Maps(x.names.shape), count), (1, results, 1))


def _larger(builder: Builder, a: Traced, b: Traced) -> Traced:
    """Padding with minus infinity never wins, and must not enter a sum."""
    void_a, void_b = ((part.names == 0) & part.values.isneginf() for part in (a, b))
    void = void_a & void_b

    def mended(own: Traced, other: Traced, missing: Tensor) -> Traced:
        return Traced(other.names.where(missing, own.names), other.values.where(missing, own.values).where(~void, 0))

    names = builder.entrywise(Flat.maximum, mended(a, b, void_a), mended(b, a, void_b))
    return Traced(names.masked_fill(void, 0), a.values.maximum(b.values))


def _largest(builder: Builder, x: Traced, axis: int) -> Traced:
    """A knockout along one axis, which it drops."""
    while (count := x.names.shape[axis]) > 1:
        half, spare = divmod(count, 2)
        first, second, rest = zip(*(part.split([half, half, spare], axis) for part in (x.names, x.values)), strict=True)
        won = _larger(builder, Traced(*first), Traced(*second))
        x = Traced(torch.cat([won.names, rest[0]], axis), torch.cat([won.values, rest[1]], axis))
    return x.moved(lambda tensor: tensor.squeeze(axis))


def _amax(call: Call, x: Traced, axes: Sequence[int] | int | None = None, keep: bool = False) -> Tensor:
    return _largest(call.builder, _reduced_last(x, axes), 1).names.reshape(call.shape)


def _pool(call: Call, x: Traced, windows: list[Tensor]) -> Tensor:
    """`windows` has, for each of the last axes, the positions that each result takes, shaped (results, taps)."""

    def along(x: Traced, axis: int) -> Traced:
        window = windows[axis].to(x.names.device)
        taps = x.moved(lambda tensor: tensor.index_select(axis, window.flatten()).unflatten(axis, window.shape))
        return _largest(call.builder, taps, axis)

    return reduce(along, range(-len(windows), 0), x).names


def _max_pool(axes: int, call: Call, x: Traced, *options: Any) -> Tensor:
    kernel, stride, padding, dilation = (list(option or options[0]) * axes for option in options[:4])
    windows = []
    for axis in range(axes):
        size, results = x.names.shape[axis - axes], call.shape[axis - axes]
        window = torch.arange(results)[:, None] * stride[axis] + torch.arange(kernel[axis]) * dilation[axis]
        window -= padding[axis]
        inside = (window >= 0) & (window < size)
        # A tap in the padding repeats one that is not.
        windows.append(window.where(inside, window.where(inside, 0).amax(1, keepdim=True)))
    return _pool(call, x, windows)


def _adaptive_max_pool(call: Call, x: Traced, shape: Sequence[int]) -> Tensor:
    windows = []
    for size, results in zip(x.names.shape[-len(shape) :], shape, strict=True):
        edges = torch.arange(results + 1)[:, None] * size
        first, last = edges[:-1] // results, (edges[1:] - 1) // results
        windows.append((first + torch.arange(int((last - first).max()) + 1)).minimum(last))
    return _pool(call, x, windows)


def _nearest(call: Call, x: Traced, *options: Any) -> Tensor:
    """Which entry is nearest turns on rounding, so the kernel is asked in the model's own type and layout."""
    count = math.prod(x.names.shape[2:])
    if count > 1 / torch.finfo(x.values.dtype).eps:
        raise NoRule("resizes too large a map")
    places = torch.empty_like(x.values).copy_(torch.arange(count).view(x.names.shape[2:]))
    chosen = call.func(places, *options).flatten(2).to(x.names.device, torch.long)
    return x.names.flatten(2).gather(2, chosen).view(call.shape)


def _constant(*operands: Any) -> None:
    if any(isinstance(operand, Traced) for operand in operands):
        raise NoRule("has weights that depend on the input")


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.mT if matrices.ndim > 1 else matrices


LAYERS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _product_and_sum),
    **dict.fromkeys(["bmm", "dot", "mm", "mv"], _product),
    **dict.fromkeys(["amax", "max"], _amax),
    **dict.fromkeys(["adaptive_max_pool2d", "adaptive_max_pool3d"], _adaptive_max_pool),
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_legit_no_training"], _batch_norm),
    **dict.fromkeys(["cudnn_batch_norm", "miopen_batch_norm"], _batch_norm),
    **{f"{name}{n}d": partial(_averaging, n) for name in ("avg_pool", "adaptive_avg_pool") for n in (2, 3)},
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    **{f"upsample_nearest{kind}{n}d": _nearest for kind in ("", "_exact") for n in (1, 2, 3)},
    "convolution": _convolution,
    "max_pool1d": partial(_max_pool, 1),
    "mean": partial(_total, True),
    "sum": partial(_total, False),
    "upsample_bilinear2d": partial(_averaging, 2),
    "upsample_linear1d": partial(_averaging, 1),
}

MOVES = {
    *("cat", "channel_shuffle", "clone", "constant_pad_nd", "copy", "flip", "gather", "index", "index_select"),
    *("pixel_shuffle", "pixel_unshuffle", "repeat", "roll", "stack", "to_copy", "im2col"),
    *(f"{name}{n}d" for name in ("reflection_pad", "replication_pad") for n in (1, 2, 3)),
}
"""Operations that only move the entries of their first argument about, or for `copy` of its second."""
