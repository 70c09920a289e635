"""Minimal attacks end on the decision boundary. Their examples must lie safely past it."""

from dataclasses import replace

import torch
from torch import Tensor

from feint.core.ledger import Ledger
from feint.core.oracle import Oracle
from feint.core.rows import spread
from feint.core.threat import Threat

_NUDGES = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2)
"""The shares by which a change is lengthened, until one is enough."""


def past_boundary(ledger: Ledger, threat: Threat, rows: Tensor, x: Tensor) -> Tensor:
    """Move examples just far enough that another batch size, which rounds otherwise, cannot undo them."""
    exact, x = ledger.exact, x.clone()
    left = torch.arange(len(rows), device=rows.device)
    for nudge in _NUDGES:
        if len(left) == 0:
            break
        moved = lengthened(ledger, threat, rows[left], x[left], nudge)
        safe = ledger.goal[rows[left]].gain(exact.scores(moved)) > exact.tolerance
        x[left[safe]] = moved[safe].to(x.dtype)
        left = left[~safe]
    return x


def lengthened(ledger: Ledger, threat: Threat, rows: Tensor, x: Tensor, share: float) -> Tensor:
    """`x`, further from the clean inputs by `share`, as far as the threat allows."""
    if len(rows) == 0:
        return x
    (low, high), origin = ledger.exact.model.bounds, ledger.x[rows]
    change = x - origin
    # A share of a very short change would be lost to rounding.
    scale = share * (0.01 * (high - low) / threat.size(change).clamp_min(1e-12)).clamp_min(1)
    return threat.settle(x.addcmul(change, spread(scale, change)).nan_to_num_(), origin, (low, high))


def margin_of_chance(oracle: Oracle, ledger: Ledger) -> float:
    """Twice the typical standard deviation of a random model's margin from one draw to the next."""
    once = replace(oracle, draws=1)
    gains = torch.stack([ledger.goal.gain(once.scores(ledger.wide)) for _ in range(16)])
    return 2 * float(gains.std(0).nanmedian().nan_to_num())
