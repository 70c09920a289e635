"""NumPy's .npy and .npz files."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from feint.core.errors import InputError
from feint.io.readers.arrays import array_sources, pick_keys
from feint.io.readers.stored import StoredArray, reading
from feint.io.source import Source, refuse_oversize


def npz_sources(path: Path, train: bool = False) -> Iterator[Source]:
    # Members that are open outlive the archive.
    with reading(str(path)), zipfile.ZipFile(path) as archive:
        members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        x_key, y_key = pick_keys(members, str(path), train)
        used = [key for key in (x_key, y_key) if key is not None]
        refuse_oversize(sum(members[key].file_size for key in used if members[key].compress_type), str(path))
        x = _open_member(archive, members[x_key], path)
        y = None if y_key is None else _whole(_open_member(archive, members[y_key], path))
    notes = [f"Of the arrays in {path.name}, {' and '.join(used)} were used."] if len(members) > 2 else []
    return array_sources(x, y, str(path), notes)


def npy_sources(path: Path) -> Iterator[Source]:
    """Inputs, with the labels from a file beside them: y_test.npy for x_test.npy, or labels.npy."""
    paired = re.sub(r"(?<![a-zA-Z])[xX](?![a-zA-Z])", "y", path.stem).replace("images", "labels")
    beside = [path.with_stem(paired), path.with_stem("labels")]
    labels = next((file for file in beside if file != path and file.is_file()), None)
    x = _open_file(path)
    if labels is None:
        return array_sources(x, None, str(path))
    return array_sources(x, _whole(_open_file(labels)), str(path), [f"The labels are from {labels.name}."])


def _open_file(path: Path) -> StoredArray | np.ndarray:
    with reading(str(path)):
        return _open(path.open("rb"), str(path), path.stat().st_size)


def _open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> StoredArray | np.ndarray:
    if entry.compress_type:
        return _open(archive.open(entry), str(path), entry.file_size, packed=True)
    return _open(archive.open(entry), str(path), min(entry.file_size, path.stat().st_size))


def _open(stream: IO[bytes], origin: str, stream_size: int, packed: bool = False) -> StoredArray | np.ndarray:
    header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = header(stream)
    if dtype.hasobject:
        raise InputError(f"{origin} holds pickled objects, which could run code. Save plain numeric arrays.")
    array = StoredArray(stream, shape[::-1] if by_columns else shape, dtype, origin, packed)
    array.check_size(stream_size)
    if packed:  # the archive's directory may be as wrong as the header
        array.check_size(None)
    return array.whole().T if by_columns else array


def _whole(array: StoredArray | np.ndarray) -> np.ndarray:
    return array.whole() if isinstance(array, StoredArray) else array
