"""One rule for each ONNX operation.

A rule's parameters are the operation's inputs in order, then its attributes under their ONNX names. What
older opsets have as an attribute and newer ones as an input therefore arrives under one name. An attribute
that a rule does not know is an error, and the check against onnxruntime covers those that it leaves unused.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.io.onnx import shapes, windows
from feint.io.onnx.file import DTYPES
from feint.io.onnx.resize import resize

PLAIN = {"axes", "ends", "fill", "max", "min", "pads", "repeats", "roi", "scales", "shape", "sizes", "split"}
PLAIN |= {"starts", "steps"}
"""Parameters that take numbers and lists rather than tensors."""


def _constant(*, value: Tensor | None = None, **numbers: Any) -> Tensor:
    return torch.tensor(*numbers.values()) if value is None else value


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * (a.T if transA else a) @ (b.T if transB else b)
    return product if c is None else product + beta * c


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def _clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return F.relu6(x) if (min, max) == (0, 6) else x.clamp(min, max)


def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axis: int = -1, flattens: bool = False) -> Tensor:
        if flattens and axis % x.ndim != x.ndim - 1:
            return function(x.flatten(axis), -1).reshape(x.shape)
        return function(x, axis)

    return rule


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, axes: Sequence[int] = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes:  # the elementwise steps, such as a square, still apply
            return function(x[..., None], [-1], False)
        return function(x, list(axes or range(x.ndim)), bool(keepdims))

    return rule


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0,
) -> Tensor:
    if softcap:
        raise NotImplementedError("no rule for Attention with a softcap")
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(is_causal), scale=scale)


def _normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    if norm == "MAX":  # the largest value, whatever its sign
        largest = x.amax(-1, keepdim=True)
        return x / largest.where(largest != 0, 1)
    return F.normalize(x, {"L1": 1, "L2": 2}[norm], -1)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _chained(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, operands)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "HardSwish": F.hardswish,
    "IsNaN": torch.isnan,
    "Log": torch.log,
    "Mish": F.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
}
_CHAINED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Pow": torch.pow,
    "Sub": torch.sub,
    "Sum": torch.add,
}

RULES: dict[str, Callable[..., Any]] = {
    **{op: _unary(function) for op, function in _UNARY.items()},
    **{op: _chained(function) for op, function in _CHAINED.items()},
    "ArgMax": lambda x, *, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "Attention": _attention,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to, saturate=1: x.to(DTYPES[to]),
    "CastLike": lambda x, like, *, saturate=1: x.to(like.dtype),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "Concat": shapes.concat,
    "Constant": _constant,
    "ConstantOfShape": shapes.constant_of_shape,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Dropout": lambda x, ratio=None, training_mode=None, *, seed=0: x,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": shapes.flatten,
    "Gather": shapes.gather,
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "GroupNormalization": lambda x, weight, bias, *, num_groups, epsilon=1e-5, stash_type=1: F.group_norm(
        x, num_groups, weight, bias, epsilon
    ),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: F.hardsigmoid(6 * (alpha * x + beta) - 3),
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, weight, bias, *, epsilon=1e-5: F.group_norm(
        x, len(weight), weight, bias, epsilon
    ),
    "LRN": lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(x, size, alpha, beta, bias),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "LogSoftmax": _softmax(F.log_softmax),
    "MatMul": lambda a, b: a @ b,
    "MaxPool": windows.max_pool,
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Normalizer": _normalizer,
    "PRelu": lambda x, slope: F.relu(x) - slope * F.relu(-x),
    "Pad": windows.pad,
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item()).to(start),
    "ReduceL2": _reduction(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: x.square().sum(axes, keep)),
    "Reshape": shapes.reshape,
    "Resize": resize,
    "Scaler": lambda x, *, offset, scale: (x - x.new_tensor(offset)) * x.new_tensor(scale),
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device),
    "Slice": shapes.take_slice,
    "Softmax": _softmax(F.softmax),
    "Split": shapes.split_up,
    "Squeeze": lambda x, axes=(): x.squeeze(tuple(axes)) if axes else x.squeeze(),
    "Swish": lambda x, *, alpha=1.0: F.silu(alpha * x) / alpha,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": shapes.unsqueeze,
    "Where": lambda condition, a, b: torch.where(condition.to(a.device), a, b),
    "ZipMap": lambda x, *, classlabels_int64s=None, classlabels_strings=None: x,
}
