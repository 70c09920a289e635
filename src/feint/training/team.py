"""The processes that share a run under torchrun, by way of accelerate.

Methods make several passes a step, differentiate twice and leave parameters out, none of which
DistributedDataParallel allows. So each process has the bare module, and gradients are summed once a step.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.io.extras import require


class Team:
    """Just this process, unless a launcher started several."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.rank, self.size, self.device = 0, 1, device
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
            state = require("accelerate", "parallel").PartialState(cpu=on_cpu)
            self.rank, self.size = state.process_index, state.num_processes
            self.device = "cpu" if on_cpu else state.device
            self._operations = require("accelerate.utils", "parallel")

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: Any) -> Any:
        return rows[self.rank :: self.size]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Make each tensor the sum over the processes."""
        if self.size > 1:
            _through_one(tensors, lambda flat: self._operations.reduce(flat, "sum"))

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Make each tensor the leader's."""
        if self.size > 1:
            kinds: dict[torch.dtype, list[Tensor]] = {}
            for tensor in tensors:
                kinds.setdefault(tensor.dtype, []).append(tensor)
            for alike in kinds.values():
                _through_one(alike, self._operations.broadcast)

    def lead[T](self, work: Callable[[], T]) -> T:
        """What `work` gives in the leader, or the refusal that it raises there, in every process."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.leads else None]
        except InputError as error:
            outcome = [error]
        (answer,) = self._operations.broadcast_object_list(outcome)
        if isinstance(answer, InputError):
            raise answer
        return answer


@torch.no_grad()
def _through_one(tensors: Sequence[Tensor], exchange: Callable[[Tensor], Tensor]) -> None:
    flat = exchange(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
