"""With no budget: the largest radius that proofs certify for each sample, below the distance that attacks found."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from feint.core.ledger import Ledger
from feint.proofs.certifier import Batched, Certifier
from feint.proofs.claim import OutOfTime, Refuted, Task

_CLOSE = 0.005
"""A bisection ends when its ends are within this share of each other."""
_MOST_STEPS = 24
_MILP_GAP, _MILP_ROOM = 1e-4, 1.001
"""The program's region is a little wider than the attack's distance, so that it surely has a solution."""


class Radii:
    """Each method raises `ledger.radius` from where the last one left it."""

    def __init__(self, certifier: Certifier, ledger: Ledger) -> None:
        self._certifier, self._ledger, (self._threat,) = certifier, ledger, ledger.threats
        self._diameter = self._threat.diameter(ledger.x[0].numel(), ledger.exact.model.bounds)
        self.rows = ((ledger.clean == 1) & (ledger.distance > 0) & ~ledger.error).nonzero()[:, 0]
        ledger.radius[self.rows] = 0
        ledger.attacked[self.rows] = ledger.distance[self.rows]

    def by_bounds(self, method: Batched, rows: Tensor) -> None:
        x, labels = self._ledger.x, self._ledger.labels
        self._bisect(rows, lambda at, radii: self._certifier.holds(self._threat, x[at], labels[at], method, radii))

    def by_slopes(self, row: Tensor, seconds: float | None = None) -> None:
        """With `seconds` it branches too, and each radius that it tries gets half of those that are left."""
        end = None if seconds is None else time.monotonic() + seconds

        def holds(row: Tensor, radii: Tensor) -> Tensor:
            deadline, radius = None if end is None else (time.monotonic() + end) / 2, float(radii)
            with suppress(OutOfTime, Refuted):
                method = self._certifier.prove(self._tasks(row, radius, "branching", radius), deadline)
                return torch.full_like(row, method is not None, dtype=torch.bool)
            return torch.zeros_like(row, dtype=torch.bool)

        self._bisect(row, holds)

    def by_milp(self, row: Tensor, seconds: float) -> None:
        ledger, deadline = self._ledger, time.monotonic() + seconds
        widest = _MILP_ROOM * float(self._farthest(row))
        tasks = self._tasks(row, widest, "milp", 0)
        # On a grid, distances count from the nearest point of it.
        origin = self._threat.on_grid(ledger.wide[row], ledger.wide[row], ledger.exact.model.bounds)
        with suppress(OutOfTime, Refuted):
            least = self._certifier.nearest(tasks, origin, deadline, ledger.exact.tolerance, _MILP_GAP)
            ledger.radius[row] = ledger.radius[row].clamp_min(min(least, widest / _MILP_ROOM))

    def _bisect(self, rows: Tensor, holds: Callable[[Tensor, Tensor], Tensor]) -> None:
        low, high = self._ledger.radius[rows], self._farthest(rows)
        for _ in range(_MOST_STEPS):
            at = (high - low > _CLOSE * high).nonzero()[:, 0]
            if len(at) == 0:
                break
            trial = (low[at] + high[at]) / 2
            held = holds(rows[at], trial)
            low[at[held]], high[at[~held]] = trial[held], trial[~held]
            high = high.minimum(self._farthest(rows))
        self._ledger.radius[rows] = low

    def _farthest(self, rows: Tensor) -> Tensor:
        return self._ledger.distance[rows].clamp_max(self._diameter)

    def _tasks(self, row: Tensor, radius: float, method: str, enough: float) -> list[Task]:
        confirm = partial(breaks, self._ledger, row, 0, method, enough)
        return self._certifier.tasks(self._threat, self._ledger.x[row], self._ledger.labels[row], confirm, radius)


def breaks(ledger: Ledger, row: Tensor, level: int, method: str, within: float, x: Tensor) -> bool:
    """Submit a proof's counterexample. Whether the row now has an example `within` this distance, up to rounding."""
    ledger.submit(row, x.to(ledger.wide).contiguous(), method, level)
    return bool((ledger.held[row, level] == 0) & (ledger.distance[row] <= within * (1 + _CLOSE)))
