"""Whether stored examples lie within their threat."""

import numpy as np
import torch
from torch import Tensor

from feint.core.threat import Bounds, Threat
from feint.core.threats import Transformation

_ROUNDING = 1e-4
"""The share of the range by which two devices may differ on a rendering."""


def membership(
    threat: Threat, examples: Tensor, x: Tensor, parameters: dict[int, np.ndarray], bounds: Bounds
) -> tuple[Tensor, Tensor]:
    """Whether each example is allowed, and its distance. A transformation's is rendered again from `parameters`."""
    inside = (examples == x).flatten(1).all(1)
    distance = torch.full((len(x),), torch.inf, dtype=torch.float64).masked_fill_(inside, 0)
    for number, member in enumerate(threat.members):
        if not isinstance(member, Transformation):
            allowed, size = member.contains(examples, x, bounds), member.distance(examples, x, bounds)
        elif number in parameters:
            allowed, size = _rendered(member, examples, x, torch.from_numpy(parameters[number]), bounds)
        else:
            continue
        inside |= allowed
        distance = distance.fmin(size if member is threat else size / member.radius)
    # The distance on a grid is taken from whole steps, so it would not see an example that left the grid.
    astray = (threat.on_grid(examples, x, bounds) - examples).abs().flatten(1).amax(1)
    return inside & (astray <= 1e-6 * max(map(abs, bounds))), distance


def _rendered(
    member: Transformation, examples: Tensor, x: Tensor, parameters: Tensor, bounds: Bounds
) -> tuple[Tensor, Tensor]:
    given, parameters = parameters.isfinite().all(1), parameters.nan_to_num()
    error = (member.render(x, parameters, bounds).double() - examples.double()).abs().flatten(1).amax(1)
    allowed = given & (error <= (_ROUNDING + torch.finfo(x.dtype).eps) * (bounds[1] - bounds[0]))
    return allowed, member.extent(x, parameters, bounds).where(allowed, torch.inf)
