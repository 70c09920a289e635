"""Published data sets by name: `torchvision:NAME` and `hf:NAME`, each with an optional `:SPLIT`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from feint.core.errors import InputError
from feint.io.card import Framing
from feint.io.extras import fetching, require
from feint.io.readers.arrays import pick_keys, split_pair
from feint.io.readers.datasets import item_sources
from feint.io.source import Source, unread

# Where a data set has both, the labels of its test split are often withheld.
_SPLITS = ("validation", "valid", "val", "test")


def torchvision_sources(spec: str, framing: Framing | None, root: Path | None = None) -> Iterator[Source]:
    datasets = require("torchvision.datasets", "torchvision")
    name, _, split = spec.partition(":")
    kinds = {key.lower(): kind for key, kind in vars(datasets).items() if isinstance(kind, type)}
    kind = kinds.get(name.lower().replace("-", "").replace("_", ""))
    if kind is None:
        raise InputError(f"torchvision has no data set {name!r}. Give a class name, such as CIFAR10.")
    accepted = inspect.signature(kind).parameters
    options: dict[str, Any] = {"download": True} if "download" in accepted else {}
    if "train" in accepted and split in ("", "train", "test"):
        split = split or "test"
        options["train"] = split == "train"
    else:
        options["split"] = split = split or ("val" if kind.__name__.startswith("Image") else "test")
    with fetching(f"torchvision:{spec}"):
        dataset = kind(str(root or Path(torch.hub.get_dir()) / "datasets"), **options)
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    source = _source(len(dataset), names, f"torchvision:{name}", split)
    return item_sources(source, lambda position: split_pair(dataset[position]), framing)


def hf_sources(spec: str, framing: Framing | None) -> Iterator[Source]:
    datasets = require("datasets", "hf")
    name, _, split = spec.partition(":")
    with fetching(f"hf:{spec}"):
        if not split:
            splits = datasets.get_dataset_split_names(name)
            split = next((usual for usual in _SPLITS if usual in splits), splits[0])
        dataset = datasets.load_dataset(name, split=split)
    x, y = pick_keys(dataset.column_names, f"hf:{name}")

    def item(position: int) -> tuple[Any, Any]:
        row = dataset[position]
        return row[x], row.get(y)

    names = getattr(dataset.features.get(y), "names", None)
    return item_sources(_source(len(dataset), names, f"hf:{name}", split), item, framing)


def _source(count: int, names: list[str] | None, origin: str, split: str) -> Source:
    notes = (f"The samples are the {split} split of {origin}.",)
    return Source(count, unread, classes=names, numbering="publisher", origin=origin, notes=notes)
