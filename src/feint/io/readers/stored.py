"""An array that stays in its file."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from feint.core.errors import InputError, brief
from feint.io.scratch import copying, discard, scratch_file

_LARGEST_WHOLE = 2**30
_MAX_UNVERIFIED_ROWS = 2**22
_MOST_REWINDS = 32
_PIECE = 2**22


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Turn the ways in which a damaged file fails into a refusal."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # parsers and decompressors each fail in their own ways
        raise InputError(f"Cannot read {origin} ({brief(error)}). Save or fetch it again.") from None


class StoredArray:
    """The array that starts at the current position of `stream`, read by rows.

    It reads rather than maps, because mapped pages count as memory in use. A `packed` stream seeks by
    unpacking, which is cheap as long as reads move forward. Read in random order, it is unpacked to a temporary file.
    """

    def __init__(
        self, stream: IO[bytes] | Any, shape: tuple[int, ...], dtype: np.dtype, origin: str, packed: bool = False
    ) -> None:
        self.shape, self.dtype, self._origin = shape, dtype, origin
        self._stream, self._start, self._lock = stream, stream.tell(), threading.Lock()
        self._packed, self._rewinds = packed, 0
        self.nbytes = math.prod(shape) * dtype.itemsize
        weakref.finalize(self, discard, stream)
        if math.prod(shape[1:]) * dtype.itemsize > _LARGEST_WHOLE:
            raise InputError(f"One sample of {origin} is past the limit of 1 GiB. Check its shape, {shape}.")

    def check_size(self, stream_size: int | None) -> None:
        """Refuse a header that declares more than the stream holds, before anything is allocated for its rows.

        `stream_size` is None where only unpacking can tell. That is done for a row count too large to index cheaply.
        """
        with self._lock, reading(self._origin):
            if min(self.shape, default=0) < 0 or (len(self) and not self.nbytes):
                raise ValueError(f"its header declares samples that hold no values, in the shape {self.shape}")
            if stream_size is None and len(self) > _MAX_UNVERIFIED_ROWS:
                stream_size = self._stream.seek(self._start + self.nbytes)
            if stream_size is not None and self._start + self.nbytes > stream_size:
                row_index = (stream_size - self._start) * len(self) // self.nbytes
                raise EOFError(f"its header declares the shape {self.shape}, but it ends before row {row_index}")

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        wanted, order = np.unique(positions, return_inverse=True)
        size = self.nbytes // self.shape[0]
        starts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)
        runs = zip(wanted[starts].tolist(), np.diff(starts, append=len(wanted)).tolist(), strict=True)
        with self._lock, reading(self._origin):
            content = b"".join([self._bytes(first * size, count * size) for first, count in runs])
        return np.frombuffer(content, self.dtype).reshape(len(wanted), *self.shape[1:])[order]

    def whole(self) -> np.ndarray:
        if self.nbytes > _LARGEST_WHOLE:
            raise InputError(
                f"{self._origin} would have to be read at once, and is past the limit of 1 GiB for that. "
                "Save inputs with numpy.ascontiguousarray, and labels as class numbers."
            )
        with self._lock, reading(self._origin):
            return np.frombuffer(self._bytes(0, self.nbytes), self.dtype).reshape(self.shape)

    def _bytes(self, offset: int, size: int) -> bytes:
        if self._packed and self._start + offset < self._stream.tell():
            self._rewinds += 1
            if self._rewinds > _MOST_REWINDS:
                self._unpack()
        self._stream.seek(self._start + offset)
        content: bytes = self._stream.read(size)
        if len(content) < size:
            raise EOFError(f"it ends before row {(offset + len(content)) * len(self) // self.nbytes}")
        if offset + size == self.nbytes:
            self._stream.read(1)  # gzip checks its checksum only at the very end
        return content

    def _unpack(self) -> None:
        with copying(self._origin):
            spool = scratch_file(self)
        self._stream.seek(self._start)
        for start in range(0, self.nbytes, _PIECE):
            piece = self._stream.read(min(_PIECE, self.nbytes - start))
            with copying(self._origin):
                spool.write(piece)
                spool.flush()
        self._stream, self._start, self._packed = spool, 0, False

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1
