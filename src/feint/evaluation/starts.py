"""Starting points for attacks that begin at a sample of another class, where the shard is too small to hold one."""

from functools import cached_property

import torch
from torch import Tensor

from feint.core.goal import predictions
from feint.core.ledger import Ledger
from feint.core.rows import choose

POOL_SIZE = 32


class PooledLedger(Ledger):
    """A ledger whose `nearest_rivals` falls back on `pool`, a random sample of the job's data."""

    pool: Tensor

    def nearest_rivals(self) -> Tensor:
        x, starts = self.wide, super().nearest_rivals()
        missing = (starts == x).flatten(1).all(1) & ~self.goal.won(self.prediction[:, None])[:, 0]
        if not missing.any():
            return starts
        pool, usable = self.pool.to(x), self.goal.won(self._pool_predictions) & (self._pool_predictions >= 0)
        distance, nearest = torch.cdist(x.flatten(1), pool.flatten(1)).masked_fill_(~usable, torch.inf).min(1)
        return choose(missing & distance.isfinite(), pool[nearest], starts)

    @cached_property
    def _pool_predictions(self) -> Tensor:
        return predictions(self.exact.scores(self.pool.to(self.x)))
