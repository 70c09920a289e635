"""Where a run with no folder keeps its examples: in memory or, if they are many, in a temporary file."""

import mmap
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.evaluation.runs.examples import write_rows
from feint.io.scratch import discard, scratch_file, spare_bytes

MOST_IN_MEMORY = 1 << 30
_DISK_SHARE = 0.75


def room_for(samples: int, like: Tensor, device: torch.device | None) -> Tensor | Spool:
    """A place for so many rows like those of `like`. `device` is where the user's own data is."""
    if samples * like[0].nbytes <= MOST_IN_MEMORY or (device is not None and device.type != "cpu"):
        return like.new_empty(samples, *like.shape[1:], device=device)
    return Spool(samples, like)


class Spool:
    """A temporary file, which goes when its last use does. A call maps it as one tensor.

    Shards go in by plain writes, since mapped pages would count as the process's memory. A disk with too little
    room costs the examples and not the run, with a warning as soon as that is known.
    """

    def __init__(self, samples: int, like: Tensor) -> None:
        self._shape, self._dtype, self._row = (samples, *like.shape[1:]), like.dtype, like[0].nbytes
        self._file: IO[bytes] | None = None
        self._mapped: Tensor | None = None
        with suppress(OSError):
            if samples * self._row <= spare_bytes(_DISK_SHARE):
                self._file = scratch_file(self)
        if self._file is None:
            warnings.warn(self._loss(), stacklevel=1)

    def __setitem__(self, rows: np.ndarray, x: Tensor) -> None:
        if self._file is None:
            return
        try:
            write_rows(self._file, 0, rows, x)
            self._file.flush()
        except OSError:
            discard(self._file)
            self._file = None
            warnings.warn(self._loss(), stacklevel=1)

    def __call__(self) -> Tensor:
        if self._file is None:
            raise InputError(self._loss())
        # Only once, since every map holds a file descriptor for as long as any row of it is in use.
        if self._mapped is None:
            self._mapped = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=self._dtype).view(self._shape)
        return self._mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ()) if self._file is None else (torch.as_tensor, (self(),))

    def _loss(self) -> str:
        return (
            f"The examples were not kept: they take {self._shape[0] * self._row / 2**30:.1f} GiB, and the temporary "
            "folder lacks the room. Give out= on a larger disk, or a limit."
        )
