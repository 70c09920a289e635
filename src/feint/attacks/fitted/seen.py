"""Telling whether a sample was fitted on, from digests of eight bytes."""

import hashlib
from pathlib import Path

import numpy as np
from torch import Tensor

from feint.core.data import Data
from feint.core.threat import Bounds
from feint.io.values import chunks


def digests(x: Tensor, bounds: Bounds) -> np.ndarray:
    """One int64 for each row. An image is known by its 8-bit values, so its type and its file do not matter."""
    x = x.detach().float()
    values = ((x - bounds[0]) * (255 / (bounds[1] - bounds[0]))).round_().byte() if x.ndim > 3 else x + 0.0
    rows = values.cpu().contiguous().numpy()
    return np.frombuffer(b"".join(hashlib.sha256(row.data).digest()[:8] for row in rows), "<i8").copy()


def marks(data: Data, bounds: Bounds) -> np.ndarray:
    """Two digests for each sample: of its values, and of any file, since each model crops that its own way."""
    entries = data.read(data.index[:1]).numel()
    values = np.concatenate([digests(data.read(positions), bounds) for positions in chunks(data.index, entries)])
    both = np.stack([values, values], 1)
    for row, name in enumerate(data.names or ()):
        if (file := Path(data.origin, name)).is_file():
            both[row, 1] = int.from_bytes(hashlib.sha256(file.read_bytes()).digest()[:8], "little", signed=True)
    return both
