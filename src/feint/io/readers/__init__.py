"""Data by name, by path or as objects. Readers that need Pillow load only when they are used."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from feint.core.data import Data
from feint.core.errors import InputError
from feint.io.card import Framing
from feint.io.paths import at_home
from feint.io.readers.arrays import array_sources, split_pair
from feint.io.readers.idx import find_idx, idx_sources, is_idx
from feint.io.readers.npy import npy_sources, npz_sources
from feint.io.source import Source

_FORMS = "a folder of images, a label CSV, .npz, .npy, an idx file, torchvision:NAME, hf:NAME or robustbench:NAME"
_NO_TABLES = "This job is for networks, and takes arrays: save the rows as x and y in an .npz file."


def open_data(data: Any, framing: Framing | None, train: bool = False) -> Iterable[Source]:
    """The ways to read `data`, the likeliest first. `framing` is how the model wants images cut.

    Of several splits it takes the test data, or with `train` the training data.
    """
    if isinstance(data, str | os.PathLike):
        return _open_named(os.fspath(data), framing, train)
    if isinstance(data, Data):
        return [_prepared(data)]
    if type(data) is TensorDataset:
        data = data.tensors
    if _is_arrays(data):
        return array_sources(*split_pair(data, train))
    from feint.io.readers.datasets import dataset_sources, loader_sources
    from feint.io.readers.streams import stream_sources

    if isinstance(data, DataLoader):
        if data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset):
            return loader_sources(data, framing)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return dataset_sources(data, framing)
    if isinstance(data, Iterable):
        return stream_sources(data)
    raise InputError(f"Data must be (x, y), x alone, a Dataset, a DataLoader or a path, not {data!r:.60}.")


def _prepared(data: Data) -> Source:
    labels = None if data.labels is None else data.labels.__getitem__
    return Source(len(data), lambda positions: data.read(data.index[positions]), labels, decoded=True)


def _is_arrays(data: Any) -> bool:
    """Whether `data` is (x, y) or x, rather than a sequence of samples."""
    if not isinstance(data, tuple | list):
        return isinstance(data, Mapping) or hasattr(data, "__array__")
    if len(data) not in (1, 2):
        return False
    first = data[0]
    is_pair = isinstance(first, tuple) and len(first) == 2 and not np.isscalar(first[0])
    return not is_pair and not isinstance(first, Mapping)


def _open_named(spec: str, framing: Framing | None, train: bool) -> Iterable[Source]:
    hub, _, name = spec.partition(":")
    if name and hub == "robustbench":
        if train:
            raise InputError(f"{spec} holds test samples only. For training data, give torchvision:NAME or a path.")
        from feint.io.readers.robustbench import open_leaderboard_sources

        return open_leaderboard_sources(name, framing)
    if name and hub in ("torchvision", "hf"):
        from feint.io.readers.hubs import hf_sources, torchvision_sources

        name += ":train" if train and ":" not in name else ""
        return hf_sources(name, framing) if hub == "hf" else torchvision_sources(name, framing)
    path = at_home(spec)
    if not spec or not path.exists():
        raise InputError(f"There is no file or folder {spec}. Give {_FORMS}.")
    suffix = path.suffix.lower()
    if path.is_dir() and (images := find_idx(path, train)):
        return idx_sources(images, (f"The samples are from {images.name}.",))
    if suffix == ".npz":
        return npz_sources(path, train)
    if suffix == ".npy":
        return npy_sources(path)
    if is_idx(path):
        return idx_sources(path)
    from feint.io.readers.folders import folder_sources
    from feint.io.readers.images import SUFFIXES

    if path.is_dir() or suffix in (".csv", ".tsv", *SUFFIXES):
        try:
            return folder_sources(path, framing)
        except InputError:
            from feint.io.tables.sheet import holds_features, is_sheet

            if is_sheet(path) and holds_features(path):
                raise InputError(f"{spec} holds rows of features. {_NO_TABLES}") from None
            raise
    raise InputError(f"Cannot tell what data {spec} is. Give {_FORMS}.")
