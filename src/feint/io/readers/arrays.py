"""Inputs and labels that are arrays, in memory or in a file."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.errors import InputError
from feint.io.readers.stored import StoredArray
from feint.io.source import Source, as_array, as_tensor

_INPUTS = ("x", "images", "image", "img", "pixel_values", "data", "inputs", "input", "features", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "fine_label", "class", "arr_1")
_SPLITS = ("{}", "{}_test", "test_{}", "{}_val", "val_{}")
_TRAINING_SPLITS = ("{}_train", "train_{}")
_LARGEST_SAMPLE = 2**24


def pick_keys(keys: Collection[str], origin: str, train: bool = False) -> tuple[str, str | None]:
    """Which of `keys` name the inputs and the labels. Test data goes before training data, unless `train`."""
    folded = {str(key).lower(): key for key in keys}
    for split in _TRAINING_SPLITS + _SPLITS if train else _SPLITS + _TRAINING_SPLITS:
        x, y = (
            next((folded[split.format(name)] for name in names if split.format(name) in folded), None)
            for names in (_INPUTS, _LABELS)
        )
        if x is not None and (y is not None or len(keys) == 1):
            return x, y
    if len(keys) == 1:
        return next(iter(keys)), None
    raise InputError(f"Cannot tell inputs from labels among {list(keys)} in {origin}. Name them x and y.")


def split_pair(item: Any, train: bool = False) -> tuple[Any, Any]:
    """The inputs and the labels, or None, of a pair, a dict or inputs alone."""
    if isinstance(item, Mapping):
        x, y = pick_keys(item.keys(), "the data", train)
        return item[x], None if y is None else item[y]
    if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def labelled(source: Source, y: np.ndarray | None) -> Source:
    """`source` with a label for every position: numbers, or class names."""
    if y is None:
        return source
    if y.dtype.kind in "US" or (y.dtype.kind == "O" and all(isinstance(label, str) for label in y.flat)):
        names, numbers = np.unique(y.astype(str), return_inverse=True)
        return replace(source, labels=numbers.__getitem__, classes=names.tolist(), numbering="alphabet")
    return replace(source, labels=y.__getitem__)


def array_sources(x: Any, y: Any, origin: str = "the data", notes: Sequence[str] = ()) -> Iterator[Source]:
    """A batch of samples; or one sample with no batch axis, if the labels allow that."""
    if not isinstance(x, Tensor | StoredArray):
        x = as_array(x)
    if not x.shape:
        raise InputError("Data must be (x, y), x alone, a Dataset, a DataLoader or a path.")
    y = None if y is None else np.atleast_1d(as_array(y))
    count = x.shape[0]

    def read(positions: np.ndarray) -> Tensor:
        # A slice is a view, so checking all the samples copies none.
        in_a_row = not isinstance(x, StoredArray) and (np.diff(positions) == 1).all()
        rows = as_tensor(x[positions[0] : positions[-1] + 1] if in_a_row else x[positions])
        return rows[:, None] if rows.ndim == 1 else rows

    def read_whole(positions: np.ndarray) -> Tensor:
        return read(np.arange(count)).reshape(1, *x.shape).expand(len(positions), *x.shape)

    is_batch = y is None or len(y) == count
    is_single = (y is None or len(y) == 1) and 0 < math.prod(x.shape) <= _LARGEST_SAMPLE
    if is_batch:
        yield labelled(Source(count, read, origin=origin, notes=notes), y)
    if is_single:
        yield labelled(Source(1, read_whole, origin=origin, notes=notes), y)
    if y is not None and not is_batch and not is_single:
        raise InputError(f"There are {count} inputs and {len(y)} labels in {origin}. Give one label each.")
