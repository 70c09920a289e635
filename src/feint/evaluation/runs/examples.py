"""A run's examples: one `.npy` file that is filled a shard at a time or, for samples of any shape, a file a shard."""

import json
import math
import mmap
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from feint.core import atomic
from feint.core.errors import InputError, brief
from feint.evaluation.sharding import ShardLayout

_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
    SyntaxError,
    TokenError,
    BadZipFile,
    zlib.error,
)
_MAP_NORESERVE = 0x4000
_EXPORT_BYTES = 1 << 26
"""About so many bytes of examples are in memory at a time while they are exported."""


@dataclass(frozen=True)
class ExampleFile:
    """Shards go in and out by plain reads and writes: mapped pages would count as the process's memory."""

    path: Path
    layout: ShardLayout
    dtype: str
    """PyTorch's name for the type. NumPy has no bfloat16, so the file holds its bits as int16."""

    def create(self, shape: tuple[int, ...]) -> None:
        dtype = self._numpy_dtype
        with atomic.writing(self.path) as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.truncate(file.tell() + math.prod(shape) * dtype.itemsize)

    def has(self, number: int) -> bool:
        """Whether there is a place for this shard's examples, which hold them if the shard is committed."""
        return self.path.exists()

    def write(self, number: int, x: Tensor) -> None:
        with self.path.open("r+b") as file:
            write_rows(file, self._array().offset, self.layout.get_rows(number), x)
            atomic.sync(file)

    def read(self, number: int) -> Tensor:
        return self._read_rows(self.layout.get_rows(number))

    def iterate_batches(self) -> Iterator[Tensor]:
        """Yield all the examples in the data's order."""
        stored = self._array()
        for rows in _split_for_export(len(stored), stored.nbytes):
            yield self._read_rows(rows)

    def map(self) -> Tensor:
        """All the examples, read from disk as they are used. Changes to the tensor do not reach the file."""
        stored = self._array()
        with self.path.open("rb") as file:
            if sys.platform == "linux":  # it refuses a private map that is larger than its memory, unless told this
                pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        dtype = getattr(torch, self.dtype)
        return torch.frombuffer(pages, dtype=dtype, count=stored.size, offset=stored.offset).view(stored.shape)

    def _read_rows(self, rows: np.ndarray) -> Tensor:
        stored = self._array()
        values = np.empty((len(rows), *stored.shape[1:]), stored.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, buffer in zip(rows.tolist(), values.reshape(len(rows), -1), strict=True):
                file.seek(stored.offset + row * buffer.nbytes)
                file.readinto(buffer)
        return torch.from_numpy(values).view(getattr(torch, self.dtype))

    def _array(self) -> np.memmap:
        try:
            stored = np.lib.format.open_memmap(self.path, "r")
            if stored.shape[:1] != self.layout.index.shape or stored.dtype != self._numpy_dtype:
                raise ValueError(f"expected {len(self.layout.index)} rows of {self.dtype}")
        except _READ_ERRORS as error:
            raise InputError(f"The examples in {self.path} cannot be read ({brief(error)}).") from None
        return stored

    @property
    def _numpy_dtype(self) -> np.dtype:
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype)


@dataclass(frozen=True)
class ExampleShards:
    """The same for samples of any shape. A file holds their values end to end, and their shapes."""

    path: Path
    layout: ShardLayout

    def has(self, number: int) -> bool:
        return self._file(number).exists()

    def write(self, number: int, x: list[Tensor]) -> None:
        self.path.mkdir(exist_ok=True)
        with atomic.writing(self._file(number)) as file:
            np.savez(file, **packed(x))

    def read(self, number: int) -> list[Tensor]:
        with reading(self._file(number)), np.load(self._file(number), allow_pickle=False) as arrays:
            return unpacked(arrays)

    def iterate_batches(self) -> Iterator[list[Tensor]]:
        """Yield all the examples in the data's order."""
        byte_count = sum(self._file(number).stat().st_size for number in self.layout.spans)
        return map(self.read_rows, _split_for_export(len(self.layout.index), byte_count))

    def map(self) -> list[Tensor]:
        return self.read_rows(np.arange(len(self.layout.index)))

    def read_rows(self, rows: np.ndarray) -> list[Tensor]:
        examples: dict[int, Tensor] = {}
        selected = set(rows.tolist())
        for number in self.layout.spans:
            if not selected.isdisjoint(shard_rows := self.layout.get_rows(number).tolist()):
                pairs = zip(shard_rows, self.read(number), strict=True)
                examples |= {row: x.clone() for row, x in pairs if row in selected}  # a view would retain its shard
        return [examples[row] for row in rows.tolist()]

    def _file(self, number: int) -> Path:
        return self.path / f"{number:05}.npz"


def write_rows(file: IO[bytes], offset: int, rows: np.ndarray, x: Tensor) -> None:
    """Write `x` to `rows` of the array that starts at byte `offset` of `file`."""
    for row, data in zip(rows.tolist(), x.contiguous().view(len(x), -1).view(torch.uint8).numpy(), strict=True):
        file.seek(offset + row * data.nbytes)
        file.write(data.data)


def _split_for_export(row_count: int, byte_count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(row_count), min(row_count, byte_count // _EXPORT_BYTES + 1))


def packed(samples: Sequence[Tensor]) -> dict[str, Any]:
    values = np.concatenate([x.numpy().ravel() for x in samples]) if samples else np.empty(0)
    return {"values": values, "shapes": json.dumps([list(x.shape) for x in samples])}


def unpacked(arrays: Mapping[str, np.ndarray]) -> list[Tensor]:
    shapes = json.loads(arrays["shapes"].item())
    parts = torch.from_numpy(arrays["values"]).split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def require_regular_file(path: Path) -> Path:
    """Return `path`, unless it is a device or a pipe, which a read might never finish."""
    if not path.is_file():
        raise ValueError("not a regular file")
    return path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong in reading a file of a run into a refusal."""
    try:
        yield
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(f"{path} is damaged, or is not feint's ({brief(error)}).") from None
