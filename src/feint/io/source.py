"""What every reader hands over, before the model has been consulted."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError

MAX_UNPACKED = 8 * 2**30
"""The most bytes that a compressed array or a stream of samples may come to."""
DRAW = ContextVar("draw", default=0)
"""Which draw of a data set's random transforms is read. Training takes a new one in every epoch."""

TEXT_THREATS = "give --threat words:0.2 or --threat edits:5; in Python, feint.Words(0.2) or feint.Edits(5)"
SEVERAL_INPUTS = (
    "Fix the other inputs in a function of one batch. If they vary by sample, concatenate all into one array, split it "
    "in the model, and give the threat a mask."
)


@dataclass(frozen=True)
class Source:
    """One way to read the user's data. A reader offers several where only the model can decide."""

    count: int
    read: Callable[[np.ndarray], Tensor]
    """The samples at some positions, in the type and layout that they are stored in. It may be a view."""
    labels: Callable[[np.ndarray], np.ndarray] | None = None
    """The labels at some positions, as the user wrote them."""
    classes: Sequence[str] | None = None
    """What the labels 0, 1, 2... are called here."""
    numbering: str = "model"
    """Who numbered the classes: the user, for this `model`; a `list` of all its classes; a data set's `publisher`;
    the `alphabet`; or `nips`, which is ImageNet counted from 1."""
    names: Sequence[str] | None = None
    origin: str = "the data"
    decoded: bool = False
    """Whether the samples come from images, so that their layout is ours and not the user's."""
    notes: Sequence[str] = ()
    preprocessing: Sequence[str] = ()
    """The steps that `read` applies to the user's data."""
    is_shuffled: bool = False
    """Whether the publisher's order is random already, so that `limit` takes the first samples."""

    def describe(self, position: int) -> str:
        return f"row {position} of {self.origin}" if self.names is None else self.names[position]


def as_tensor(values: Any) -> Tensor:
    """Numbers as a tensor, sharing their memory where PyTorch can."""
    if isinstance(values, Tensor):
        return values.detach()
    array = as_array(values)
    if array.dtype.kind not in "biuf":
        texts = f"\nFor texts, {TEXT_THREATS}." * (array.ndim == 1 and array.dtype.kind in "OUT")
        raise InputError(f"Inputs must be arrays of numbers, not of {array.dtype}. Convert them first.{texts}")
    is_long_double = array.dtype.kind == "f" and array.dtype.itemsize > 8
    array = np.require(array, np.float64 if is_long_double else array.dtype.newbyteorder("="), ["C", "W"])
    # An axis of length 1 counts as contiguous even with a negative stride, which PyTorch refuses.
    return torch.from_numpy(array.reshape(-1)).view(array.shape)


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, list | tuple):
        values = [as_array(value) if isinstance(value, Tensor) else value for value in values]
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(
            "The samples or their labels differ in shape. Give them all one shape.\n"
            f"Does the model take several inputs? {SEVERAL_INPUTS}"
        ) from None


def refuse_oversize(size: int, origin: str) -> None:
    if size > MAX_UNPACKED:
        raise InputError(
            f"{origin} unpacks to more than the limit of {MAX_UNPACKED // 2**30} GiB. "
            "Give a part of it, or save it uncompressed with numpy.save."
        )


def unread(positions: np.ndarray) -> Tensor:
    """The `read` of a source that a reader has yet to complete."""
    raise NotImplementedError
