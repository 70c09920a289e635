"""Where the entries of a flat value lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Maps:
    """The shape (samples, channels, ...) of a value whose entries are kept with the channels last."""

    shape: tuple[int, ...]

    @property
    def line(self) -> int:
        """How many entries one line of the maps has. They lie side by side."""
        return self.shape[1] * math.prod(self.shape[3:])

    def of_height(self, lines: int) -> Maps:
        return Maps((*self.shape[:2], lines, *self.shape[3:]))

    def unfold(self, value: Tensor) -> Tensor:
        return value.reshape(-1, *self.shape[2:], self.shape[1]).movedim(-1, 1)

    @staticmethod
    def fold(maps: Tensor, rows: int) -> Tensor:
        return maps.movedim(1, -1).reshape(rows, -1)


class Strip(NamedTuple):
    """Coefficients that are zero outside a stretch of a value, which begins at its entry `start`."""

    rows: Tensor
    start: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.rows.shape[-1])

    def over(self, start: int, stop: int) -> Tensor:
        """The coefficients of a stretch that holds this one."""
        margins = self.start - start, stop - self.span.stop
        return F.pad(self.rows, margins) if any(margins) else self.rows

    def plus(self, other: Strip) -> Strip:
        wide, narrow = sorted((self, other), key=lambda strip: -strip.rows.shape[-1])
        if wide.span == narrow.span:
            return Strip(wide.rows + narrow.rows, wide.start)
        start, stop = min(self.start, other.start), max(self.span.stop, other.span.stop)
        total = F.pad(wide.rows, (wide.start - start, stop - wide.span.stop))
        total[:, narrow.start - start : narrow.span.stop - start] += narrow.rows
        return Strip(total, start)
