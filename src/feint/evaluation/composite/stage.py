"""Sending attacks at one shard under one transformation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.imaging.layout import laid_out, upright
from feint.core.ledger import Ledger
from feint.core.oracle import Oracle
from feint.core.random import derive
from feint.core.run import Found, search
from feint.core.threats import Transformation
from feint.twin import Views


class Stage:
    """Keeps each sample's best parameters, and puts those that may have crossed through the final check."""

    def __init__(
        self, views: Views, ledger: Ledger, threat: Transformation, keys: np.ndarray, tell: Callable[[str, float], None]
    ) -> None:
        self.views, self.threat, self.x = views, threat, upright(ledger.wide)
        self._ledger, self._keys, self._tell = ledger, keys, tell
        self.gain = self.x.new_full((len(self.x),), -torch.inf)
        self.best = self.x.new_zeros(len(self.x), threat.freedom(self.x.shape[1:]))
        self.misled = False
        """Whether these views have called a break what the model does not. From then on no row stops early."""

    def survivors(self) -> Tensor:
        return self._ledger.open().nonzero()[:, 0]

    def nearest(self, count: int) -> Tensor:
        """The survivors that are closest to breaking, and on a random model not broken on most draws."""
        rows = self.survivors()
        rows = rows[~self.fallen(rows)]
        return rows[self.gain[rows].argsort(descending=True, stable=True)[:count]]

    def fallen(self, rows: Tensor) -> Tensor:
        return self._ledger.held[rows, -1] <= 0.5

    def launch(self, attack: Attack, oracle: Oracle, rows: Tensor, *, warm: bool = False, softness: float = 0) -> None:
        """Run `attack` on `rows`, from their best parameters if `warm`."""
        ledger, total, done = self._ledger, len(rows), 0

        def report(count: int) -> None:
            nonlocal done
            done += count
            self._tell(attack.name, min(done / total, 1))

        self._keys = derive(self._keys, attack.name)
        self.views.softness.value = softness
        # A failure on a twin may be the twin's own, so those rows run again without it.
        for asked in (oracle, self.views.exact if oracle is self.views.exact else self.views.plain):
            if len(rows := rows[ledger.open()[rows]]):
                found = search(
                    attack,
                    self._upright(asked),
                    self.threat,
                    self.x[rows],
                    ledger.goal[rows],
                    self._keys[rows.cpu().numpy()],
                    state={"start": self.best[rows]} if warm else None,
                    stop_early=not (self.misled or ledger.random),
                    progress=report,
                )
                self._absorb(attack.name, rows, found, asked.tolerance)
                rows = rows[found.gain.isposinf()]
        self.views.softness.value = 0
        ledger.fail(rows)

    def conclude(self, method: str) -> None:
        """Give the user's own model the last word on the best parameters of each survivor too."""
        rows = self.survivors()
        rows = rows[self.gain[rows].isfinite()]
        self._ledger.submit_under(self.threat, rows, self.best[rows], method)

    def _upright(self, oracle: Oracle) -> Oracle:
        shape = self._ledger.x.shape[1:]
        if shape == self.x.shape[1:]:
            return oracle
        return replace(oracle, forward=lambda x: oracle.forward(laid_out(x, shape)))

    def _absorb(self, method: str, rows: Tensor, found: Found, tolerance: float) -> None:
        ledger, sound = self._ledger, found.gain.isfinite()
        ledger.charge(rows, found)
        better = sound & (found.gain >= self.gain[rows])
        self.gain[rows[better]], self.best[rows[better]] = found.gain[better], found.parameters[better]
        hopeful = sound & ((found.gain >= -tolerance) | ledger.random)
        ledger.submit_under(self.threat, rows[hopeful], found.parameters[hopeful], method)
        refused = sound & (found.gain > tolerance) & ~self.fallen(rows)
        self.misled |= self.views.mislead(ledger.goal[rows[refused]], laid_out(found.x[refused], ledger.x.shape[1:]))
