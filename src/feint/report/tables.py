"""A small table of figures, for the terminal, a page, a spreadsheet or JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from feint.core.export import csv_text
from feint.core.text import printable

Cell = str | float


class Share(float):
    """A fraction that people read in percent."""


@dataclass(frozen=True)
class Table:
    """The first column names the rows. Infinity means that nothing was found, and NaN that it was not measured."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __getitem__(self, name: Cell) -> dict[str, Cell]:
        """The row that starts with `name`, by heading."""
        return dict(zip(self.headings, {row[0]: row for row in self.rows}[name], strict=True))

    def column(self, heading: str) -> list[Cell]:
        return [row[self.headings.index(heading)] for row in self.rows]

    def texts(self) -> list[list[str]]:
        """The headings and then each row, as people read them."""
        return [[shown(cell) for cell in row] for row in (self.headings, *self.rows)]

    def to_csv(self) -> str:
        return csv_text([self.headings, *self.rows])

    def to_list(self) -> list[dict[str, Cell | None]]:
        """Strict JSON values, with None for what is not finite."""
        rows = ([cell if isinstance(cell, str) or math.isfinite(cell) else None for cell in row] for row in self.rows)
        return [dict(zip(self.headings, row, strict=True)) for row in rows]

    def __str__(self) -> str:
        texts = self.texts()
        first, *widths = (max(map(len, column)) for column in zip(*texts, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in texts
        )


def shown(cell: Cell) -> str:
    if isinstance(cell, str):
        return printable(cell)
    if not math.isfinite(cell):
        return "-" if math.isnan(cell) else "none"
    if isinstance(cell, Share):
        return f"{cell:.1%}"
    return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}"
