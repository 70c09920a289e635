"""Random draws that belong to a sample, whatever batch it sits in."""

import math
import zlib
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15
_WINDOWS = 1 << 16
_SHIFTS = tuple(np.array(shift, np.uint64) for shift in (30, 27, 31))
_FACTORS = tuple(np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele et al. 2014)."""
    state = state ^ (state >> _SHIFTS[0])
    for factor, shift in zip(_FACTORS, _SHIFTS[1:], strict=True):
        state *= factor
        state ^= state >> shift
    return state


def derive(keys: np.ndarray, *parts: int | str | np.ndarray) -> np.ndarray:
    """New keys, one for each of `keys`, that depend on each part: a seed, a stage's name, a counter."""
    keys = keys.astype(np.uint64)
    for part in parts:
        if isinstance(part, str):
            part = zlib.crc32(part.encode())
        word = part.astype(np.uint64) if isinstance(part, np.ndarray) else np.uint64(int(part) % 2**64)
        keys = _mix(_mix(keys + np.uint64(_GOLDEN)) ^ word)
    return keys


@lru_cache(maxsize=12)
def _windows(kind: str, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Overlapping windows, each `size` long, on one fixed table of noise."""
    generator = np.random.default_rng(zlib.crc32(kind.encode()))
    count = size + _WINDOWS - 1
    table = generator.standard_normal(count) if kind == "normal" else generator.uniform(-1, 1, count)
    if kind == "signs":
        table = np.copysign(1, table)
    return torch.from_numpy(table).to(device, dtype).unfold(0, size, 1)


class Random:
    """One stream for each row. A draw depends on the row's key, the step, and its order within the step.

    `fractions` and `integers` hash each number. The others make input-sized noise at the speed of a
    copy, as a window on a fixed table times a window of signs. That suits a search; it is not independent
    enough for a statistical certificate.
    """

    def __init__(self, keys: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.keys, self.device, self.dtype = keys.astype(np.uint64), device, dtype
        self._step = self._draw = 0

    def advance(self) -> None:
        """Begin the next step, so that a loop that ran longer for other rows leaves no trace."""
        self._step, self._draw = self._step + 1, 0

    def fractions(self, *shape: int) -> Tensor:
        """Uniform on [0, 1), shaped (rows, *shape)."""
        top = (self._bits(math.prod(shape)) >> np.uint64(40)).astype(np.float32) / 2**24
        return self._sent(top).to(self.dtype).reshape(len(self.keys), *shape)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Uniform on 0 to `high` - 1, shaped (rows, *shape)."""
        values = (self._bits(math.prod(shape)) % np.uint64(high)).astype(np.int64)
        return self._sent(values).reshape(len(self.keys), *shape)

    def signs(self, *shape: int) -> Tensor:
        """-1 or 1, shaped (rows, *shape)."""
        return self._noise("signs", shape)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform on (-1, 1), shaped (rows, *shape)."""
        return self._noise("uniform", shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal, shaped (rows, *shape)."""
        return self._noise("normal", shape)

    def probes(self, kind: Literal["normal", "signs"], count: int, *shape: int) -> Tensor:
        """`count` draws of noise, shaped (rows, count, *shape), the same however they are split between calls.

        Each is a bare window: a third of the cost, but one of only 65,536.
        """
        first, self._draw = self._draw + 1, self._draw + count
        numbers = np.arange(first, first + count, dtype=np.uint64) + np.uint64(self._step << 24)
        at = _mix(self.keys[:, None] + numbers * np.uint64(_GOLDEN)).astype(np.int64).ravel() % _WINDOWS
        windows = _windows(kind, math.prod(shape), self.device, self.dtype)
        return windows.index_select(0, self._sent(at)).view(len(self.keys), count, *shape)

    def _sent(self, values: np.ndarray) -> Tensor:
        # A blocking copy would make the host wait for all that a GPU has queued.
        return torch.from_numpy(values).to(self.device, non_blocking=self.device.type == "cuda")

    def _bits(self, count: int) -> np.ndarray:
        self._draw += 1
        start = self.keys ^ np.uint64(((self._step << 24) + self._draw) * 0xD1342543DE82EF95 % 2**64)
        return _mix(_mix(start)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN))

    def _noise(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        first, second = self.integers(_WINDOWS, 2).unbind(1)
        size = math.prod(shape)
        values = _windows(kind, size, self.device, self.dtype).index_select(0, first)
        values *= _windows("signs", size, self.device, self.dtype).index_select(0, second)
        return values.reshape(len(self.keys), *shape)
