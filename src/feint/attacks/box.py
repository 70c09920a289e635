"""What the bounds of the input space allow."""

from torch import Tensor

from feint.core.rows import spread
from feint.core.run import Run
from feint.core.threat import Bounds


def unblocked(gradient: Tensor, point: Tensor, bounds: Bounds) -> Tensor:
    """`gradient`, with zero for the entries that it would push through a bound where they already are."""
    # Signs and a clamp, since comparisons that make masks are several times slower.
    return gradient.clamp((bounds[0] - point).sign_().mul_(1e30), (bounds[1] - point).sign_().mul_(1e30))


def clipped(run: Run, change: Tensor) -> Tensor:
    """As much of `change` as the bounds allow."""
    return (run.x + change).clamp_(*run.bounds).sub_(run.x)


def within(run: Run, change: Tensor, radius: Tensor) -> Tensor:
    """The clean inputs, with `change` cut to each row's `radius` in Linf."""
    radius = spread(radius, change)
    return change.minimum(radius).clamp_min_(-radius).add_(run.x).clamp_(*run.bounds)


def diameter(run: Run) -> float:
    """The distance between opposite corners, in the threat's norm."""
    return run.threat.diameter(run.x.shape[1:].numel(), run.bounds)
