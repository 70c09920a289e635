"""The idx files in which MNIST and its relatives come."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from feint.core.errors import InputError
from feint.io.readers.arrays import array_sources
from feint.io.readers.stored import StoredArray, reading
from feint.io.source import Source, refuse_oversize

_NAME = re.compile(r"[-.]idx\d?(-\w+)?(\.gz)?$")
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_idx(path: Path) -> bool:
    return bool(_NAME.search(path.name)) and path.is_file()


def find_idx(folder: Path, train: bool = False) -> Path | None:
    """The images file in a folder: that of the test set, or with `train` the training set, where there are several."""
    found = {
        file.name.removesuffix(".gz"): file
        for file in sorted([*folder.glob("*images*"), *folder.glob("raw/*images*")], reverse=True)
        if is_idx(file) and not file.name.startswith(".")
    }
    split = "train" if train else "t10k|test"
    files = [file for name, file in found.items() if re.search(split, name)] or list(found.values())
    if len(files) > 1:
        raise InputError(f"{folder} holds several data sets. Name one images file, such as {files[0]}.")
    return files[0] if files else None


def idx_sources(path: Path, notes: tuple[str, ...] = ()) -> Iterator[Source]:
    x = _open(path)
    if len(x.shape) < 2:
        raise InputError(f"{path} holds labels. Give the images file; the labels are found beside it.")
    name = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    beside = (path.with_name(name + ending) for ending in ("", ".gz"))
    y = next((_open(file).whole() for file in beside if file != path and file.is_file()), None)
    if len(x.shape) == 3:
        x.shape = (x.shape[0], 1, *x.shape[1:])
    return (replace(source, decoded=True) for source in array_sources(x, y, str(path), notes))


def _open(path: Path) -> StoredArray:
    packed = path.suffix == ".gz"
    with reading(str(path)):
        stream = gzip.open(path) if packed else path.open("rb")  # noqa: SIM115
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
            stream.close()
            raise ValueError("it does not start like an idx file")
        shape = tuple(np.frombuffer(stream.read(4 * magic[3]), ">u4", magic[3]).tolist())
    array = StoredArray(stream, shape, np.dtype(_TYPES[magic[2]]), str(path), packed)
    if packed:
        refuse_oversize(array.nbytes, str(path))
    array.check_size(None if packed else path.stat().st_size)
    return array
