"""The parts of a region that are still undecided."""

import torch
from torch import Tensor

_BYTES = 1 << 28


class Pool:
    """Rows of tensors, each with a priority. The least comes out first, since a counterexample is likeliest there.

    Once the pool is large, the newest come out first instead. That is depth-first search, so memory stops growing.
    """

    def __init__(self) -> None:
        self._columns: list[Tensor] = []
        self._age = torch.empty(0)
        self._used = torch.empty(0, dtype=torch.bool)
        self._count = self._pushes = 0

    def __len__(self) -> int:
        return self._count

    def push(self, priority: Tensor, *columns: Tensor) -> None:
        columns = (priority.nan_to_num(), *columns)
        if self._count + len(priority) > len(self._used):
            self._grow(max(len(self._used), len(priority)), columns)
        slots = (~self._used).nonzero()[: len(priority), 0]
        for store, column in zip(self._columns, columns, strict=True):
            store[slots] = column
        self._pushes += 1
        self._used[slots], self._age[slots] = True, self._pushes
        self._count += len(slots)

    def pop(self, count: int) -> list[Tensor]:
        """The priorities and the other columns of up to `count` rows."""
        crowded = self._count * sum(store[0].nbytes for store in self._columns) > _BYTES
        order = -self._age if crowded else self._columns[0]
        slots = order.masked_fill(~self._used, torch.inf).topk(min(count, self._count), largest=False).indices
        self._used[slots] = False
        self._count -= len(slots)
        return [store[slots] for store in self._columns]

    def _grow(self, extra: int, like: tuple[Tensor, ...]) -> None:
        def longer(store: Tensor, like: Tensor) -> Tensor:
            return torch.cat([store.to(like), like.new_zeros(extra, *like.shape[1:])])

        stores = self._columns or [column[:0] for column in like]
        self._columns = [longer(store, column) for store, column in zip(stores, like, strict=True)]
        self._used, self._age = longer(self._used, like[0] > 0), longer(self._age, like[0].float())
