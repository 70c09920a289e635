"""Data sets that are read by position, and the DataLoaders around them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from feint.core.errors import InputError, brief
from feint.core.seeding import reseed, seeded
from feint.io.card import Framing
from feint.io.readers.arrays import labelled, split_pair
from feint.io.readers.images import image_sources
from feint.io.source import DRAW, Source, as_array, as_tensor, unread


def dataset_sources(dataset: Any, framing: Framing | None) -> Iterator[Source]:
    source = Source(len(dataset), unread, classes=_class_names(dataset))
    return item_sources(source, lambda position: split_pair(dataset[position]), framing)


def loader_sources(loader: DataLoader[Any], framing: Framing | None) -> Iterator[Source]:
    """The samples that `loader` visits, each once, as its `collate_fn` makes them."""
    keys = _keys(loader)

    def item(position: int) -> tuple[Any, Any]:
        # A batch of one, so that a sample never depends on its neighbours.
        x, y = split_pair(loader.collate_fn([loader.dataset[keys[position]]]))
        return x[0], None if y is None else as_array(y).reshape(-1)

    return item_sources(Source(len(keys), unread, classes=_class_names(loader.dataset)), item, framing)


def item_sources(source: Source, item: Callable[[int], tuple[Any, Any]], framing: Framing | None) -> Iterator[Source]:
    """`source` with its inputs and labels from `item`."""

    def items(positions: np.ndarray) -> Iterator[tuple[Any, Any]]:
        for position in positions.tolist():
            # A random transform must give the same sample every time.
            reseed(position + DRAW.get() * source.count)
            try:
                yield item(position)
            except InputError:
                raise
            except Exception as error:
                where = source.describe(position)
                raise InputError(f"Cannot read {where} ({brief(error)}). Repair or remove it.") from error

    def one(position: int) -> tuple[Any, Any]:
        with seeded():
            return next(items(np.array([position])))

    def read(positions: np.ndarray) -> Tensor:
        with seeded():
            samples = [_sample(x) for x, _ in items(positions)]
        for position, sample in zip(positions, samples, strict=True):
            refuse_unlike(sample, _sample(first), source.describe(position))
        return torch.stack(samples)

    def labels(positions: np.ndarray) -> np.ndarray:
        with seeded():
            return as_array([as_array(y).squeeze() for _, y in items(positions)])

    if not source.count:
        return iter([source])
    first, label = one(0)
    if label is not None and as_array(label).dtype.kind == "U":
        source = labelled(source, labels(np.arange(source.count)))
    elif label is not None:
        source = replace(source, labels=labels)
    if isinstance(first, Image.Image):
        return image_sources(source, lambda position: one(position)[0], framing)
    return iter([replace(source, read=read)])


def refuse_unlike(sample: Tensor, first: Tensor, where: str) -> None:
    if (sample.shape, sample.dtype) != (first.shape, first.dtype):
        ours, theirs = (f"{x.dtype} {tuple(x.shape)}" for x in (sample, first))
        raise InputError(f"The first sample is {theirs}, and {where} is {ours}. Make them all alike.")


def _sample(x: Any) -> Tensor:
    return torch.atleast_1d(as_tensor(x))


def _keys(loader: DataLoader[Any]) -> list[Any]:
    """What the loader asks its data set for. A last batch that it would drop counts too."""
    batches = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else None
    with seeded(sampler, batches):
        keys = list(sampler) if sampler is not None else [key for batch in batches or () for key in batch]
    if isinstance(sampler, RandomSampler) and len(keys) >= len(sampler.data_source):
        keys = list(range(len(sampler.data_source)))
    keys = [key.item() if isinstance(key, Tensor | np.generic) else key for key in keys]
    return keys if isinstance(sampler, SequentialSampler | list | tuple | range) else sorted(set(keys))


def _class_names(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) else None
