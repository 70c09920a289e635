"""Detectors and segmenters, and images with their boxes or masks."""

import mmap
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from feint.core.errors import InputError
from feint.core.seeding import seeded
from feint.io.paths import at_home

_MOST_FILES = 32


def find_scenes(data: Any) -> Any:
    """The COCO file that `data` names, or `data` itself if it holds boxes or masks. None for any other data."""
    if isinstance(data, str | os.PathLike):
        return _coco_file(at_home(data)) if os.fspath(data) else None
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, DataLoader):
        if find_scenes(data.dataset) is not None:
            raise InputError("Images with boxes or masks are read one at a time. Give the DataLoader's dataset.")
        return None
    try:
        with seeded(data):
            image, target = _first(data)
        return data if is_boxes(target) or _is_mask(target, image) else None
    except Exception:  # data that cannot be looked into is for another reader to refuse
        return None


def is_pair(data: Any) -> bool:
    """Whether `data` is (images, targets), and not a sequence of (image, target)."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    first = data[0]
    return not isinstance(first, tuple) or len(first) != 2 or np.ndim(first[0]) == np.ndim(first[1]) == 3


def is_boxes(target: Any) -> bool:
    """Whether this is a target as torchvision has them, or a list of COCO's annotations."""
    if isinstance(target, list):
        return all(isinstance(entry, Mapping) and "bbox" in entry for entry in target)
    return isinstance(target, Mapping) and "boxes" in target


def _first(data: Any) -> Any:
    """The first image and its target, or None."""
    if is_pair(data):
        return None if _are_two_images(data) else (data[0][0], data[1][0])
    indexed = isinstance(data, tuple | list | Dataset) and not isinstance(data, IterableDataset)
    if isinstance(data, tuple | list) and not all(isinstance(sample, tuple | list) for sample in data[:2]):
        return None  # such as ((first_inputs, second_inputs), labels)
    # A bare sample with two channels would unpack as well.
    return first if indexed and isinstance(first := data[0], tuple | list) else None


def _are_two_images(data: Any) -> bool:
    forms = [(getattr(part, "shape", ()), getattr(part, "dtype", None)) for part in data]
    return isinstance(data, list) and forms[0] == forms[1] and len(forms[0][0]) == 3 and len(data[0]) in (1, 3)


def _is_mask(target: Any, image: Any) -> bool:
    return sum(side > 1 for side in np.shape(target)) >= 2 and np.ndim(image) >= 2


def _coco_file(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.suffix.lower() == ".json" and path.is_file() else None
    listed = (islice(folder.glob("*.[jJ][sS][oO][nN]"), _MOST_FILES) for folder in (path, path / "annotations"))
    files = sorted(file for group in listed for file in group if _is_coco(file))
    # The full data set also has keypoints, and files for training.
    for wanted in ("instances", "val", "test"):
        files = [file for file in files if wanted in file.name.lower()] or files
    if len(files) > 1:
        raise InputError(f"{path} has several COCO files: {', '.join(f.name for f in files)}. Give the path of one.")
    return files[0] if files else None


def _is_coco(path: Path) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(content.find(key) >= 0 for key in (b'"images"', b'"annotations"', b'"category_id"'))
    except OSError, ValueError:
        return False
