"""Samples that are read a few at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Data:
    """The samples of one job, in a fixed order, as the model takes them."""

    index: np.ndarray
    """Each sample's position in the source."""
    read: Callable[[np.ndarray], Tensor]
    """The inputs at some source positions: floating point, on the CPU, finite and within the bounds."""
    labels: np.ndarray | None
    """Each sample's class as int64, or None where the model's own predictions stand in."""
    names: Sequence[str] | None = None
    """Each sample's file name, where it has one."""
    class_names: Sequence[str] | None = None
    channels_last: bool = False
    """Whether the user's array had its channels last, so that examples go back in that layout."""
    notes: Sequence[str] = ()
    """What the reader decided that the user should know."""
    channel_added: bool = False
    """Whether the user's array had no channel axis, and the model needs one."""
    device: torch.device | None = None
    """Where the user's own tensors are, so that examples go back there."""
    origin: str = ""
    """What the reader calls the source: for a folder of images, the path that `names` start from."""
    preprocessing: Sequence[str] = ()
    """The steps between the user's data and the network, in order."""

    def __len__(self) -> int:
        return len(self.index)

    def take(self, mask: np.ndarray) -> Data:
        """The samples where `mask` holds."""
        names = None if self.names is None else [self.names[row] for row in np.flatnonzero(mask).tolist()]
        labels = None if self.labels is None else self.labels[mask]
        return replace(self, index=self.index[mask], labels=labels, names=names)

    def as_given(self, x: Tensor) -> Tensor:
        """A view of inputs or examples in the layout of the user's array."""
        if self.channel_added:
            return x[:, 0]
        return x.movedim(1, -1) if self.channels_last else x

    def as_taken(self, x: Tensor) -> Tensor:
        """The inverse of `as_given`, as the model takes them."""
        return x[:, None] if self.channel_added else x.movedim(-1, 1).contiguous() if self.channels_last else x
