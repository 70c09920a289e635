"""The upper end of a reverse Weibull distribution, by maximum likelihood."""

import math

import torch
from torch import Tensor

from feint.core.precision import to_float64

_NEAREST, _FARTHEST, _ENDS = 1e-3, 1.0, 48
"""Where the end is looked for: so many places above the largest value, in units of the values' range.

Slopes often show no upper end, and then the likelihood rises for ever: a free fit would give a distance of 0.
"""
_SHAPES, _BISECTIONS = (0.1, 1000.0), 14


def upper_end(maxima: Tensor) -> Tensor:
    """The fitted end for the values along the last axis. It is never below the largest of them.

    At each candidate end the scale has a closed form and the shape solves one monotonic equation, so no starting
    point can lead the fit astray.
    """
    maxima = to_float64(maxima)
    top = maxima.amax(-1, keepdim=True)
    span = top - maxima.amin(-1, keepdim=True)
    offsets = torch.logspace(math.log10(_NEAREST), math.log10(_FARTHEST), _ENDS, dtype=torch.float64)
    logs = (offsets[:, None] + ((top - maxima) / span).nan_to_num(0)[..., None, :]).log()
    mean = logs.mean(-1, keepdim=True)
    logs -= mean
    low, high = (torch.full_like(mean, shape) for shape in _SHAPES)
    for _ in range(_BISECTIONS):
        shape = (low * high).sqrt()
        beyond = shape * ((shape * logs).softmax(-1) * logs).sum(-1, keepdim=True) > 1
        low, high = low.where(beyond, shape), shape.where(beyond, high)
    likelihood = shape.log() - (shape * logs).logsumexp(-1, keepdim=True) - mean
    return top[..., 0] + span[..., 0] * offsets[likelihood[..., 0].argmax(-1)]
