"""Data that can only be iterated. It is copied once to a temporary file, which is then read by position."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from feint.core.errors import InputError, brief
from feint.core.seeding import seeded
from feint.io.readers.arrays import labelled, split_pair
from feint.io.readers.datasets import refuse_unlike
from feint.io.readers.stored import StoredArray
from feint.io.scratch import copying, scratch_file
from feint.io.source import Source, as_array, as_tensor, refuse_oversize, unread


def stream_sources(stream: Iterable[Any]) -> list[Source]:
    def read(positions: np.ndarray) -> Tensor:
        return torch.from_numpy(rows[positions]).view(like.dtype).view(-1, *like.shape)

    first, count, labels = None, 0, []
    with seeded(stream, getattr(stream, "sampler", None)), copying("the data"):
        spool = scratch_file(read)
        for x, y in _batches(stream):
            first = x[0].clone() if first is None else first
            refuse_unlike(x[0], first, f"row {count} of the data")
            spool.write(x.cpu().contiguous().view(torch.uint8).numpy().data)
            refuse_oversize(spool.tell(), "The stream of samples")
            count += len(x)
            if y is not None:
                labels.append(y)
        spool.seek(0)
    if first is None:
        return [Source(0, unread)]
    # Bytes, because NumPy has no bfloat16.
    rows, like = StoredArray(spool, (count, first.nbytes), np.dtype(np.uint8), "the data"), first
    source = Source(count, read)
    if labels and sum(map(len, labels)) != count:
        raise InputError(f"There are {count} inputs and {sum(map(len, labels))} labels. Give one label each.")
    return [labelled(source, np.concatenate(labels) if labels else None)]


def _batches(stream: Iterable[Any]) -> Iterator[tuple[Tensor, np.ndarray | None]]:
    """Batches of inputs and labels. An item with a label for each row is a batch, and any other a sample."""
    batched = True if isinstance(stream, DataLoader) and stream.batch_size is not None else None
    try:
        for item in stream:
            x, y = split_pair(item)
            x, y = torch.atleast_1d(as_tensor(x)), None if y is None else as_array(y).copy()
            if batched is None:
                batched = y is not None and x.ndim > 1 and y.shape[:1] == x.shape[:1]
            if not batched:
                x, y = x[None], None if y is None else y[None]
            if len(x):
                yield x[:, None] if x.ndim == 1 else x, y
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Iterating the data fails ({brief(error)}). Repair its reader.") from error
