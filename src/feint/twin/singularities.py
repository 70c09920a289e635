"""Finite gradients for a model that has none at some inputs, such as `sqrt`, a gamma curve or `log` at zero."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.threat import Bounds
from feint.twin.tape import Forward, Recording
from feint.twin.unmasked import is_layer, through

_SINGULAR_OPERATIONS = frozenset(
    {
        *("sqrt", "rsqrt", "pow", "ipow", "rpow", "float_power", "reciprocal", "rdiv", "rtruediv", "hypot"),
        *("log", "log2", "log10", "log1p", "logit", "xlogy", "entr", "erfinv", "ndtri"),
        *("acos", "asin", "acosh", "atanh", "arccos", "arcsin", "arccosh", "arctanh"),
    }
)
_MARGIN = 1e-3
"""The distance from the bounds at which gradients are taken, as a fraction of the input range."""
_JITTER = 1e-4
"""The largest offset of an entry, likewise. It breaks the ties of flat regions, as in `sqrt(dx**2 + dy**2)`."""
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class InteriorGradient:
    """The scores of `forward` at `x`, with its gradient at a nearby point in the interior of `bounds`.

    The whole model runs at that point. Limiting the slope of the singular operation alone would leave
    `x.sqrt() ** 2` with a zero gradient at zero.
    """

    forward: Forward
    bounds: Bounds

    def __call__(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.forward(x)
        with torch.no_grad():
            scores = self.forward(x.detach())
        low, high = self.bounds
        margin = _MARGIN * (high - low)
        offsets = _compute_pattern(x).mul_(_JITTER * (high - low))
        interior = x.detach().clamp(low + margin, high - margin).add_(offsets)
        return through(scores, self.forward(through(interior, x)).nan_to_num(0, 0, 0))


def may_be_singular(recording: Recording) -> bool:
    """Whether the pass has an operation with an unbounded derivative, or is opaque, as TorchScript is."""
    names = {call.name.removeprefix("special_").strip("_") for call in recording.calls}
    return bool(names & _SINGULAR_OPERATIONS) or not any(is_layer(call.key[1], call.args) for call in recording.calls)


def create_corners(x: Tensor, bounds: Bounds) -> Tensor:
    """Corners of the input space, shaped like `x`. Each entry alternates between its bounds from row to row."""
    corners, is_low = torch.full_like(x, bounds[1]), _compute_pattern(x) < 0.5
    corners[::2].masked_fill_(is_low, bounds[0])
    corners[1::2].masked_fill_(~is_low, bounds[0])
    return corners


def _compute_pattern(x: Tensor) -> Tensor:
    """Fixed pseudorandom values in [0, 1), shaped like one row of `x`. They consume no generator state."""
    indices = torch.arange(x[0].numel(), device=x.device) % 1021
    return ((indices.square() % 1021) * _GOLDEN_RATIO).frac_().view(x.shape[1:]).to(x.dtype)
