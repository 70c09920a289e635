"""Activations whose gradient looks past the nearest kink.

A ReLU that is off hides what a larger step would gain by turning it on, and robust training leaves many
like that. The forward pass here is the true one. The backward pass uses the slope averaged over a width that
the search shrinks to zero, so it first finds the right basin and then the top of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from feint.core.precision import to_widest_float

KINKED = frozenset({"relu", "relu_", "leaky_relu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "prelu"})
CURVED = frozenset({"elu", "gelu", "mish", "selu", "sigmoid", "silu", "softplus", "tanh"})
_CURVE_WIDTH = 0.5  # over less than this, a smooth activation's own slope is already the average
_LEAST_CURVE_WIDTH = 0.01  # below this, rounding would show in the secant


class Softness:
    """The width of every activation's average, as a multiple of how far an attack moves its input."""

    def __init__(self) -> None:
        self.value = 0.0
        self.measuring = False
        """While set, the activations compare two passes: one clean and one attacked."""
        self.revision = 0
        """It goes up whenever a measurement changes what a value means."""
        self.held: Tensor | None = None

    @contextmanager
    def held_in(self, tensor: Tensor) -> Iterator[None]:
        """Have the activations read the value from `tensor`: a CUDA graph keeps the numbers that it was made with."""
        self.held = tensor
        try:
            yield
        finally:
            self.held = None


class SoftActivation:
    """Stands in for one call of an elementwise function."""

    def __init__(self, func: Callable[..., Tensor], name: str, softness: Softness) -> None:
        self._func, self._name, self._softness = func, name, softness
        self._clean: Tensor | None = None
        self._travel = 0.0

    def __call__(self, z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._softness.measuring:
            self._measure(z.detach().to(torch.float32, copy=True))
        width: Any = self._softness.value * self._travel
        held, curved = self._softness.held, self._name in CURVED
        if not z.requires_grad or not width > (_CURVE_WIDTH if curved and held is None else 1e-30):
            return self._func(z, *args, **kwargs)
        if held is not None:
            width = (held * self._travel).clamp_min_(_LEAST_CURVE_WIDTH) if curved else held * self._travel
        # Other code may read an input that was overwritten in place.
        in_place = kwargs.pop("inplace", False) or self._name.endswith("_")
        if self._name in ("relu", "relu_"):
            return _SoftRelu.apply(z, width, in_place)
        output = _Secant.apply(z.clone() if in_place else z, 2 * width, lambda z: self._func(z, *args, **kwargs))
        return z.copy_(output) if in_place else output

    def _measure(self, z: Tensor) -> None:
        if self._clean is None or self._clean.shape != z.shape:
            self._clean = z
        else:
            # Weighted towards the entries that move, which are few under a sparse attack. For normal moves
            # this is their standard deviation.
            squares = (z - self._clean).nan_to_num_(0, 0, 0).square_()
            typical = torch.linalg.vector_norm(to_widest_float(squares)) / (3 * squares.sum()).sqrt()
            travel = float(typical.nan_to_num(0))
            self._softness.revision += travel != self._travel
            self._travel, self._clean = travel, None


class _SoftRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, width: float | Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(z.clone() if in_place else z)
        ctx.width = width
        if in_place:
            ctx.mark_dirty(z)
        return z.relu_() if in_place else z.relu()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        if isinstance(ctx.width, Tensor):
            return (ctx.saved_tensors[0] / ctx.width).sigmoid_().mul_(outer), None, None
        return torch.ops.aten.softplus_backward(outer, ctx.saved_tensors[0], 1 / ctx.width, 20), None, None


class _Secant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, width: float | Tensor, func: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(z)
        ctx.width, ctx.func = width, func
        return func(z)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        z = ctx.saved_tensors[0].float()
        slope = (ctx.func(z + ctx.width) - ctx.func(z - ctx.width)) / (2 * ctx.width)
        return outer * slope.to(outer.dtype), None, None
