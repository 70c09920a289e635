"""One clause of a claim as a problem on the reduced network, and tighter bounds for it without branching.

Besides the slopes of the last bound, this optimises the intervals of the neurons that cost it most. They need to hold
only where the clause fails, so that constraint joins each of those bounds (Kotha et al. 2023).
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from feint.proofs.claim import positive
from feint.proofs.dual import Dual, lines_of
from feint.proofs.reduced import Reduced

_STEPS, _TIGHTENING_STEPS = 30, 12
_LANES = 128
_NEURONS, _MORE_NEURONS, _ROUNDS = 64, 256, 6


class Problem:
    """Whether all of `rows`, which are neurons of the last layer, can be at most 0 at once."""

    def __init__(self, net: Reduced, rows: slice, poll: Callable[[], None]) -> None:
        self.net, self.poll, self.rows = net, poll, rows
        self._lead = rows.start + int(net.low[rows].argmax())
        self.aim = torch.zeros_like(net.low)
        self.aim[self._lead] = 1
        self.parameters = (net.high > -net.low).to(net.low) * net.relu
        self.bound = -torch.inf
        self.proved = False
        self._optimise()

    @property
    def signs(self) -> Tensor:
        """The constraints that hold before any split: on the other rows, and on neurons that have become stable."""
        net = self.net
        signs = ((net.low >= 0).to(net.low) - ((net.high <= 0) & (net.low < 0)).to(net.low)) * net.relu
        signs[self.rows] = -1
        return signs * (1 - self.aim)

    def settle(self, thorough: bool) -> bool:
        """Tighten while that is on course to prove it, or if `thorough` while it gains much. Whether it is proved."""
        for _ in range(_ROUNDS):
            if self.proved:
                break
            before = self.bound
            self._tighten(_MORE_NEURONS if thorough else _NEURONS)
            if not self.bound > before * (0.9 if thorough else 0.7):
                break
        return self.proved

    def _tighten(self, count: int) -> None:
        """Narrow the intervals of up to `count` neurons, and bound again."""
        weights, signs = self.ascent.weights, self.signs
        cost = weights.abs() * (1 + (weights < 0)) * lines_of(self.net).ceiling * (self.net.relu & (signs == 0))
        chosen = cost[:, 0].topk(min(count, int(cost.count_nonzero()))).indices.sort().values
        for neurons in chosen.split(_LANES // 2) if len(chosen) else ():
            net, signs, size = self.net, self.signs - self.aim, len(neurons)
            aim = net.low.new_zeros(len(net), size).scatter_(0, neurons[None], 1)
            start = self.parameters * (signs == 0)
            dual = Dual(net, torch.cat([aim, -aim], 1), signs.expand(-1, 2 * size))
            ascent = dual.ascend(start.expand(-1, 2 * size).contiguous(), _TIGHTENING_STEPS, self.poll, -torch.inf)
            bounds = ascent.bound.nan_to_num(-torch.inf, -torch.inf, -torch.inf)[:, None]
            low = net.low.index_copy(0, neurons, net.low[neurons].maximum(bounds[:size]))
            high = net.high.index_copy(0, neurons, net.high[neurons].minimum(-bounds[size:]))
            if (low > high)[neurons].any():
                self.proved = True  # no input fails the clause
                return
            self.net = replace(net, low=low, high=high)
            self.parameters = self.parameters * (self.signs - self.aim == signs)
        self._optimise()

    def _optimise(self) -> None:
        self.ascent = Dual(self.net, self.aim, self.signs).ascend(self.parameters, _STEPS, self.poll)
        self.parameters = self.ascent.parameters
        self.bound = max(self.bound, float(self.ascent.bound))
        self.proved = bool(positive(self.ascent.bound))
