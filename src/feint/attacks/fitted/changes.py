"""From unbounded numbers to examples within a ball, with gradients that do not die at its edge."""

import torch
from torch import Tensor, nn

from feint.attacks.fitted.scope import Scope
from feint.core.rows import unit

_LEAK = 0.1
_GAIN = 2.0


class Pattern(nn.Module):
    """Entries from -1 to 1 that are fitted directly, by projected steps."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(start)

    def forward(self) -> Tensor:
        self.values.data.clamp_(-1, 1)
        return self.values

    def within(self, scope: Scope) -> Tensor:
        """The entries, spread over the bounds of the inputs."""
        low, high = scope.bounds
        return (self() + 1) * ((high - low) / 2) + low


def in_ball(values: Tensor, scope: Scope) -> Tensor:
    """A change for each row: scaled to the full budget in L2, and through tanh in Linf.

    There too the rows are scaled first. Left to grow, they run up the flat ends of tanh and stop learning.
    """
    direction = unit(scope.threat.digital.confine(values, 0))
    if scope.threat.digital.norm == "Linf":
        direction = (direction * (_GAIN * values[0].numel() ** 0.5)).tanh()
    return scope.threat.radius * direction


def changed(x: Tensor, change: Tensor, scope: Scope) -> Tensor:
    """`x + change`, cut to the bounds. A little gradient passes the cut, or a black background would stay black."""
    moved = x + change
    cut = moved.detach().clamp(*scope.bounds)
    return torch.addcmul(cut, moved - moved.detach(), torch.where(cut == moved, 1.0, _LEAK).to(cut))
