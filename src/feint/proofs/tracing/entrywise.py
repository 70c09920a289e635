"""PyTorch's operations on single entries, in terms of sums, scales and activations.

Each takes the arguments of its ATen operation, in order, with the defaults filled in.
"""

from collections.abc import Callable
from typing import Any

from feint.proofs.bends import STRAIGHT, Elu, Sigmoid, Softplus, Tanh
from feint.proofs.tracing.builder import Flat, NoRule, Term


def _divide(x: Flat, divisor: Term, rounding: None = None) -> Flat:
    if isinstance(divisor, Flat):
        raise NoRule("divides by a value that depends on the input")
    return x * (1 / divisor)


def _clamp(x: Flat, low: Term | None = None, high: Term | None = None) -> Flat:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _maximum(a: Any, b: Any) -> Flat:
    return a.maximum(b) if isinstance(a, Flat) else b.maximum(a)


def _minimum(a: Any, b: Any) -> Flat:
    return a.minimum(b) if isinstance(a, Flat) else b.minimum(a)


def _leaky(x: Flat, slope: Term) -> Flat:
    return x * slope + x.relu() * (1 - slope)


def _elu(x: Flat, alpha: float, scale: float = 1, input_scale: float = 1) -> Flat:
    if min(alpha, input_scale) <= 0:
        raise NoRule("has an ELU that does not rise")
    return (x * input_scale).apply(Elu(alpha * input_scale)) * (scale / input_scale)


def _softplus(x: Flat, beta: float, threshold: float) -> Flat:
    if threshold < STRAIGHT:
        raise NoRule("has a softplus that jumps at its threshold")
    return (x * beta).apply(Softplus()) * (1 / beta)


def _threshold(x: Flat, threshold: float, value: float) -> Flat:
    if threshold != value:
        raise NoRule("has a threshold that jumps")
    return x.maximum(value)


ENTRYWISE: dict[str, Callable[..., Term]] = {
    "abs": lambda x: x.relu() + (-x).relu(),
    "add": lambda a, b, alpha: a + b * alpha,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "clamp": _clamp,
    "clamp_max": _minimum,
    "clamp_min": _maximum,
    "div": _divide,
    "elu": _elu,
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "hardtanh": _clamp,
    "leaky_relu": _leaky,
    "maximum": _maximum,
    "minimum": _minimum,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "prelu_kernel": _leaky,
    "relu": lambda x: x.relu(),
    "rsub": lambda a, b, alpha: b + a * -alpha,
    "sigmoid": lambda x: x.apply(Sigmoid()),
    "softplus": _softplus,
    "sub": lambda a, b, alpha: a + b * -alpha,
    "tanh": lambda x: x.apply(Tanh()),
    "threshold": _threshold,
}
