"""Lanes: a lane is one attempt on one sample, and a sample may have many at once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feint.core.oracle import Oracle
from feint.core.random import derive

_PART_ENTRIES = 1 << 22


class Lanes:
    """Gives every lane of a search its own randomness."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys, self._launches = keys, 0

    def split(self, rows: Tensor, x: Tensor, oracle: Oracle) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Positions in `rows`, few enough at a time that their copies of `x` stay small, and their keys."""
        self._launches += 1
        keys = derive(self._keys[rows.cpu().numpy()], self._launches, np.arange(len(rows)))
        size = max(1, _PART_ENTRIES // x[0].numel() // oracle.batch) * oracle.batch
        for start in range(0, len(rows), size):
            yield torch.arange(start, min(start + size, len(rows)), device=rows.device), keys[start : start + size]


def best_lanes(rows: Tensor, merit: Tensor) -> Tensor:
    """For each distinct row, the position of its lane with the most merit."""
    order = merit.argsort(descending=True, stable=True)
    return order[torch.from_numpy(np.unique(rows[order].cpu().numpy(), return_index=True)[1])]
