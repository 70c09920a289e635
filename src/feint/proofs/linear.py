"""The rules for affine operations. Values are flat, shaped (rows, entries)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from feint.core.precision import to_float64
from feint.proofs.layout import Maps, Strip
from feint.twin.convolution import Convolution as Frozen
from feint.twin.dense import ONEDNN_IS_QUICKER, onednn_linear

Interval = tuple[Tensor, Tensor]
type Selection = tuple[Affine, Tensor | None]
"""A rule for some entries of a result, and the index of the input entries that it takes, or None for all."""

_LARGE = 1 << 22
_AGREEMENT = 1e-5
_UNDERFLOW = 1e-22
"""A product that underflows errs by less than the rounding of a number of this size."""


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, through the quicker library."""
    plain = a.is_cpu and a.dtype == torch.float32 and not (a.requires_grad or b.requires_grad)
    if plain and len(a) * b.numel() >= _LARGE and ONEDNN_IS_QUICKER:
        return onednn_linear(a, b.T, None)
    return a @ b


@dataclass(eq=False)
class Affine(ABC):
    """A linear map of one or more values, plus a `bias`."""

    bias: Tensor | None = field(default=None, kw_only=True)

    mixes: ClassVar[bool] = True
    """Whether an entry of the result depends on several entries, so that intervals lose something after it."""

    @abstractmethod
    def push(self, *values: Tensor) -> Tensor:
        """The linear map."""

    def spread(self, *radii: Tensor) -> Tensor:
        """The same map with the absolute values of its weights."""
        return self.push(*radii)

    @abstractmethod
    def pull(self, rows: Tensor) -> Sequence[Tensor | None]:
        """The transposed map: from coefficients of the result to those of each input."""

    def pull_strip(self, strip: Strip, size: int) -> Sequence[Strip | None]:
        """`pull`, for a result of this size. A rule that keeps strips narrow spares the walk their zeros."""
        return [None if part is None else Strip(part, 0) for part in self.pull(strip.over(0, size))]

    def select(self, index: Tensor) -> Selection | None:
        """The rule for the entries of the result at `index`, or None if it cannot be sliced."""
        return None

    def _select_bias(self, index: Tensor) -> Tensor | None:
        return None if self.bias is None else self.bias[index]

    @property
    def term_count(self) -> int:
        """The maximum number of nonzero products in the sum for one entry of the result."""
        return 1

    def count_terms(self, magnitudes: Tensor) -> Tensor | int:
        """`term_count` for each row, given bounds on the absolute values of the input. Adding a zero is exact."""
        return self.term_count

    @property
    def multiplies(self) -> Tensor | bool:
        """Which entries of the result take a product that can round."""
        return False

    @cached_property
    def least_size(self) -> Tensor | float:
        """What counts towards the rounding of each result, however small its inputs are."""
        return self.multiplies * _UNDERFLOW + (0 if self.bias is None else self.bias.abs())

    def __call__(self, *values: Tensor) -> Tensor:
        result = self.push(*values)
        return result if self.bias is None else result + self.bias

    def hull(self, *inputs: Interval) -> Interval | None:
        """An interval for the result, where the rule knows a better one than its weights give."""
        return None


@dataclass(eq=False)
class Scale(Affine):
    """A factor for each entry, or none for a mere shift."""

    factor: Tensor | None = None

    mixes = False

    def push(self, *values: Tensor) -> Tensor:
        return values[0] if self.factor is None else values[0] * self.factor

    def spread(self, *radii: Tensor) -> Tensor:
        return radii[0] if self.factor is None else radii[0] * self.factor.abs()

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        return [self.push(rows)]

    def pull_strip(self, strip: Strip, size: int) -> Sequence[Strip]:
        return [strip if self.factor is None else Strip(strip.rows * self.factor[strip.span], strip.start)]

    def select(self, index: Tensor) -> Selection:
        return Scale(None if self.factor is None else self.factor[index], bias=self._select_bias(index)), index

    @property
    def multiplies(self) -> Tensor | bool:
        return self.factor is not None and self.factor.abs() != 1


class Sum(Affine):
    """Of two values."""

    def push(self, *values: Tensor) -> Tensor:
        return values[0] + values[1]

    def pull(self, rows: Tensor) -> Sequence[Tensor | None]:
        return rows, rows

    def pull_strip(self, strip: Strip, size: int) -> Sequence[Strip | None]:
        return [None if part is None else Strip(part, strip.start) for part in self.pull(strip.rows)]


class Larger(Sum):
    """`max(a, b)`, from the inputs `a`, `relu(b - a)` and `b`."""

    def pull(self, rows: Tensor) -> Sequence[Tensor | None]:
        return rows, rows, None

    def hull(self, *inputs: Interval) -> Interval:
        first, _, second = inputs
        return first[0].maximum(second[0]), first[1].maximum(second[1])


@dataclass(eq=False)
class Gather(Affine):
    """Entries picked from the inputs laid end to end. An index one past the end picks a zero."""

    index: Tensor
    sizes: list[int]

    mixes = False

    def push(self, *values: Tensor) -> Tensor:
        return torch.cat([*values, torch.zeros_like(values[0][:, :1])], 1).index_select(1, self.index)

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        total = rows.new_zeros(len(rows), sum(self.sizes) + 1).scatter_add(1, self.index.expand_as(rows), rows)
        return [part.contiguous() for part in total[:, :-1].split(self.sizes, 1)]

    def select(self, index: Tensor) -> Selection | None:
        sources = self.index[index]
        return (Scale(bias=self._select_bias(index)), sources) if (sources < self.sizes[0]).all() else None


@dataclass(eq=False)
class Weighted(Affine):
    weight: Tensor

    multiplies = True

    @abstractmethod
    def _apply(self, value: Tensor, weight: Tensor) -> Tensor: ...

    @cached_property
    def _absolute(self) -> Tensor:
        return self.weight.abs()

    @property
    @abstractmethod
    def fan_out(self) -> int:
        """An upper bound on the number of result entries that depend on one input entry."""

    @cached_property
    def _weight_float64(self) -> Tensor:
        return to_float64(self.weight)

    def evaluate_in_float64(self, value: Tensor) -> Tensor:
        """The result with its products summed in float64, in the type of `value`."""
        result = self._apply(to_float64(value), self._weight_float64)
        return (result if self.bias is None else result + to_float64(self.bias)).to(value.dtype).to(value.device)

    def push(self, *values: Tensor) -> Tensor:
        return self._apply(values[0], self.weight)

    def spread(self, *radii: Tensor) -> Tensor:
        return self._apply(radii[0], self._absolute)

    def lengths(self, factors: Tensor) -> Tensor:
        """The L2 norm of the weights of each result, if the inputs are first scaled by `factors`."""
        return self._apply(factors.square() + 1e-30, self.weight.square() + 1e-30).clamp_min(1e-30).sqrt()


@dataclass(eq=False)
class Dense(Weighted):
    """The value, cut into matrices, times a `weight` shaped (matrices, inputs, outputs)."""

    row_count: int = 1
    """The number of rows in all those matrices."""

    def _apply(self, value: Tensor, weight: Tensor) -> Tensor:
        if len(weight) == 1:
            return product(value.reshape(-1, weight.shape[1]), weight[0]).view(len(value), -1)
        return (value.reshape(len(value), len(weight), -1, weight.shape[1]) @ weight).flatten(1)

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        return [self._apply(rows, self.weight.mT)]

    def select(self, index: Tensor) -> Selection | None:
        if len(self.weight) > 1 or self.row_count > 1:
            return None
        return Dense(self.weight[..., index], bias=self._select_bias(index)), None

    @cached_property
    def term_count(self) -> int:
        return int(self.weight.count_nonzero(1).max())

    def count_terms(self, magnitudes: Tensor) -> Tensor:
        return _count_nonzero_channels(magnitudes, self.weight.shape[1]).clamp_max_(self.term_count)

    @property
    def fan_out(self) -> int:
        return self.weight.shape[2]


@dataclass(eq=False)
class Convolution(Weighted):
    source: Maps
    result: Maps
    geometry: tuple
    """Stride, padding, dilation, whether it is transposed, output padding and groups."""

    def _apply(self, value: Tensor, weight: Tensor) -> Tensor:
        maps = self.source.unfold(value)
        if self.source.shape[1] == self.result.shape[-1] == 1:
            # With the channels last, oneDNN can return garbage for one channel and a result one column wide.
            maps, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (maps, weight))
        return Maps.fold(torch.convolution(maps, weight, None, *self.geometry), len(value))

    @cached_property
    def _blocked(self) -> Frozen | None:
        """PyTorch's own kernel is slow where the input has few channels, but only that has gradients in the weights.

        The faster one gives the library shapes that it seldom meets, so it must first agree with the other.
        """
        stride, padding, dilation, transposed, _, groups = self.geometry
        if self.weight.ndim != 4 or transposed or self.weight.requires_grad:
            return None
        stride, padding, dilation = ((pair[0], pair[-1]) for pair in (stride, padding, dilation))
        frozen = Frozen(self.weight, None, stride, padding, dilation, groups, self.source.shape[2:])  # type: ignore[arg-type]
        if not frozen.blocked:
            return None
        probe = torch.arange(2 * math.prod(self.result.shape), dtype=self.weight.dtype).sin().view(2, -1)
        plain = self._pulled(probe, None)
        return frozen if (self._pulled(probe, frozen) - plain).norm() <= _AGREEMENT * plain.norm() else None

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        return [self._pulled(rows, self._blocked)]

    def _pulled(self, rows: Tensor, blocked: Frozen | None) -> Tensor:
        if blocked is not None:
            return Maps.fold(blocked.gradient(self.result.unfold(rows), planar=False), len(rows))
        like = self.source.unfold(rows.new_empty(len(rows), math.prod(self.source.shape)))
        maps, _, _ = torch.ops.aten.convolution_backward(
            self.result.unfold(rows), like, self.weight, None, *self.geometry, [True, False, False]
        )
        return Maps.fold(maps, len(rows))

    def pull_strip(self, strip: Strip, size: int) -> Sequence[Strip | None]:
        """A few lines of the result depend on a few lines of the input."""
        (stride, *_), (padding, *_), (dilation, *_), transposed, *_ = self.geometry
        line = self.result.line
        first, last = strip.start // line, -(-strip.span.stop // line)
        top, height = first * stride - padding, (last - first - 1) * stride + dilation * (self.weight.shape[2] - 1) + 1
        start, stop = max(top, 0), min(top + height, self.source.shape[2])
        if transposed or self.source.shape[0] > 1 or (last - first) * line == size or start >= stop:
            return super().pull_strip(strip, size)
        if height not in self._parts:
            sideways = (list(self.geometry[1]) * 3)[1 : self.weight.ndim - 2]
            geometry = (self.geometry[0], [0, *sideways], *self.geometry[2:])
            source, result = self.source.of_height(height), self.result.of_height(last - first)
            self._parts[height] = replace(self, source=source, result=result, geometry=geometry)
        (rows,) = self._parts[height].pull(strip.over(first * line, last * line))
        line = self.source.line
        return [Strip(rows[:, (start - top) * line : (stop - top) * line], start * line)]

    @cached_property
    def _parts(self) -> dict[int, Convolution]:
        """The same convolution on inputs of other heights, with no padding above and below."""
        return {}

    def select(self, index: Tensor) -> Selection | None:
        *_, transposed, _, groups = self.geometry
        if transposed or groups > 1 or math.prod(self.result.shape) > len(self.weight):
            return None
        result = Maps((1, len(index), *self.result.shape[2:]))
        return replace(self, weight=self.weight[index], result=result, bias=self._select_bias(index)), None

    @property
    def term_count(self) -> int:
        return self.weight.numel() // self.result.shape[1]

    def count_terms(self, magnitudes: Tensor) -> Tensor:
        channel_counts = _count_nonzero_channels(magnitudes, self.source.shape[1])
        return channel_counts.mul_(math.prod(self.weight.shape[2:])).clamp_max_(self.term_count)

    @property
    def fan_out(self) -> int:
        strides, _, dilations, transposed, _, groups = self.geometry
        sides = self.weight.shape[2:]
        if transposed or math.prod(dilations) > 1:
            return self.weight.numel() // self.source.shape[1]
        tap_counts = (math.ceil(side / strides[axis % len(strides)]) for axis, side in enumerate(sides))
        return len(self.weight) // groups * math.prod(tap_counts)


@dataclass(eq=False)
class Averaging(Affine):
    """Any linear `function` of maps that has no negative weight, such as a pooling or a bilinear resize."""

    function: Callable[[Tensor], Tensor]
    source: Maps
    window: int
    """The most entries that a result sums."""

    multiplies = True

    def push(self, *values: Tensor) -> Tensor:
        return Maps.fold(self.function(self.source.unfold(values[0])), len(values[0]))

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            value = rows.new_zeros(len(rows), math.prod(self.source.shape), requires_grad=True)
            return torch.autograd.grad((self.push(value) * rows).sum(), value, create_graph=rows.requires_grad)

    @property
    def term_count(self) -> int:
        return self.window


def _count_nonzero_channels(magnitudes: Tensor, channel_count: int) -> Tensor:
    """For each row, the maximum number of nonzero entries among the channels of one position."""
    return magnitudes.detach().sign().reshape(len(magnitudes), -1, channel_count).sum(2).amax(1, keepdim=True)
