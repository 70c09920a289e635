"""Images that are decoded once. A job reads each to check it, to digest it and to attack it, and a fit every epoch."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from feint.core.process_lock import lock_process_state
from feint.io.scratch import discard, scratch_file, spare_bytes
from feint.io.source import MAX_UNPACKED

_DISK_SHARE = 0.25
_MOST_THREADS = 8  # each holds a whole photograph
_LEAST_SHARED = 1 << 14  # entries; on smaller images, threads only wait for each other


class Decoded:
    """`read`, whose 8-bit images never change, with a temporary file of as many as the disk can spare."""

    def __init__(self, read: Callable[[np.ndarray], Tensor]) -> None:
        self._read = read
        self._offsets: dict[int, int] = {}
        self._shape: tuple[int, ...] = ()
        self._file: IO[bytes] | None = None
        self._room = min(MAX_UNPACKED, spare_bytes(_DISK_SHARE))

    def __call__(self, positions: np.ndarray) -> Tensor:
        with lock_process_state():
            missing = np.array([at for at in dict.fromkeys(positions.tolist()) if at not in self._offsets])
            fresh = dict(zip(missing.tolist(), self._decode(missing), strict=True))
            images = np.empty((len(positions), *self._shape), np.uint8)
            for image, position in zip(images, positions.tolist(), strict=True):
                if position in fresh:
                    image[:] = fresh[position]
                else:
                    assert self._file is not None
                    self._file.seek(self._offsets[position])
                    self._file.readinto(image.data)  # type: ignore[attr-defined]
            self._keep(fresh)
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoded, (self._read,)

    def _decode(self, positions: np.ndarray) -> list[np.ndarray]:
        """With their channels last, as Pillow gives them."""
        if len(positions) == 0:
            return []
        threads = min(torch.get_num_threads(), len(positions), _MOST_THREADS)
        threads = threads if np.prod(self._shape) >= _LEAST_SHARED else 1
        # Readers set the warning filters, and threads would put back each other's.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
            parts = list((pool.map if threads > 1 else map)(self._read, np.array_split(positions, threads)))
        images = [image for part in parts for image in part.permute(0, 2, 3, 1).numpy()]
        self._shape = images[0].shape
        return images

    def _keep(self, images: dict[int, np.ndarray]) -> None:
        try:
            for position, image in images.items():
                if self._room < image.nbytes:
                    break
                self._file = self._file or scratch_file(self)
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(image.tobytes())
                self._file.flush()
                self._offsets[position], self._room = offset, self._room - image.nbytes
        except OSError:
            if self._file is not None:
                discard(self._file)  # a full disk needs the space more
            self._offsets, self._room = {}, 0
