"""The kinds of plot that studies end in: curves, a shaded table, and rows of small pictures."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from feint.report.drawing import COLOURS, INK, LETTER, MARGIN, RULE, WIDTH, Drawing, round_marks
from feint.report.page import data_uri
from feint.report.tables import Share, Table, shown

_LEFT, _HEIGHT, _ROW, _TILE, _GAP = 76, 260, 32, 120, 8


class Series(NamedTuple):
    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    style: Literal["line", "dots", "joined"] = "joined"


@dataclass(frozen=True)
class Curves:
    """Points that are not finite are left out."""

    title: str
    across: str
    up: str
    series: Sequence[Series]
    logarithmic: bool = False
    """Whether the axis across is."""
    shares: tuple[bool, bool] = (False, True)
    """Whether each axis runs from 0 to 100%."""

    def draw(self, drawing: Drawing) -> None:
        drawing.key([(series.name, colour) for series, colour in zip(self.series, itertools.cycle(COLOURS))])
        points = [np.array([series.x, series.y], dtype=float).T for series in self.series]
        points = [part[np.isfinite(part).all(1)] for part in points]
        across = _Axis(np.concatenate(points)[:, 0], _LEFT, WIDTH - 2 * MARGIN, self.shares[0], self.logarithmic)
        top, bottom = drawing.top, drawing.top + _HEIGHT
        up = _Axis(np.concatenate(points)[:, 1], bottom, top, self.shares[1], False)
        for x, text in across.ticks:
            drawing.add("line", {"x1": x, "x2": x, "y1": top, "y2": bottom, "stroke": RULE})
            drawing.text(x, bottom + 16, text)
        for y, text in up.ticks:
            drawing.add("line", {"x1": _LEFT, "x2": WIDTH - 2 * MARGIN, "y1": y, "y2": y, "stroke": RULE})
            drawing.text(_LEFT - 8, y, text, "end")
        drawing.text((_LEFT + WIDTH) / 2 - MARGIN, bottom + 36, self.across)
        middle = (top + bottom) / 2
        drawing.text(MARGIN, middle, self.up).set("transform", f"rotate(-90 {MARGIN} {middle:g})")
        for series, part, colour in zip(self.series, points, itertools.cycle(COLOURS)):
            places = [(across.place(x), up.place(y)) for x, y in part.tolist()]
            if series.style != "dots":
                line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
                drawing.add("polyline", {"points": line, "fill": "none", "stroke": colour, "stroke-width": 2})
            for x, y in places if series.style != "line" else ():
                drawing.add("circle", {"cx": x, "cy": y, "r": 4, "fill": colour, "fill-opacity": 0.8})
        drawing.top = bottom + 44


class _Axis:
    def __init__(self, values: np.ndarray, start: float, end: float, shares: bool, logarithmic: bool) -> None:
        self._scale, self._ends = math.log if logarithmic else float, (start, end)
        if shares:
            marks: list[float] = [Share(quarters / 4) for quarters in range(5)]
        elif logarithmic:
            high = float(values.max(initial=0)) or 1.0
            low = float(values.min(initial=high / 2))
            doublings = math.ceil(math.log2(high / low) - 1e-9)
            stride = math.ceil(doublings / 10)
            marks = [low * 2**k for k in range(0, doublings + stride, stride)]
        else:
            marks = round_marks(values.tolist())
        self._span = self._scale(marks[0]), self._scale(marks[-1])
        self.ticks = [(self.place(mark), f"{mark:.0%}" if shares else shown(mark)) for mark in marks]

    def place(self, value: float) -> float:
        return float(np.interp(self._scale(value), self._span, self._ends))


@dataclass(frozen=True)
class Shaded:
    """A table of shares, darker where they are higher."""

    title: str
    table: Table

    def draw(self, drawing: Drawing) -> None:
        (corner, *headings), *rows = self.table.texts()
        left = MARGIN + min(LETTER * (2 + max(len(corner), *(len(row[0]) for row in rows))), WIDTH // 3)
        width = (WIDTH - MARGIN - left) / len(headings)
        drawing.text(MARGIN, drawing.top, corner, "start", left - MARGIN)
        for column, heading in enumerate(headings):
            drawing.text(left + (column + 0.5) * width, drawing.top, heading, room=width)
        drawing.top += _ROW / 2
        for (name, *texts), (_, *cells) in zip(rows, self.table.rows, strict=True):
            y = drawing.top
            drawing.text(MARGIN, y + _ROW / 2, name, "start", left - MARGIN, INK)
            for column, (text, share) in enumerate(zip(texts, np.nan_to_num(np.array(cells)).tolist(), strict=True)):
                box = {"x": left + column * width, "y": y, "width": width - 2, "height": _ROW - 2}
                drawing.add("rect", {**box, "fill": COLOURS[0], "fill-opacity": 0.05 + 0.95 * share})
                drawing.text(left + (column + 0.5) * width, y + _ROW / 2, text, colour="white" if share > 0.6 else INK)
            drawing.top += _ROW


@dataclass(frozen=True)
class Tiles:
    title: str
    rows: Sequence[Sequence[tuple[Image.Image, str]]]
    """Each picture, with its caption."""
    key: list[tuple[str, str]] = field(default_factory=list)

    def draw(self, drawing: Drawing) -> None:
        drawing.key(self.key)
        side = min(_TILE, (WIDTH - 2 * MARGIN + _GAP) / max(map(len, self.rows)) - _GAP)
        for row in self.rows:
            for column, (image, caption) in enumerate(row):
                x = MARGIN + column * (side + _GAP)
                # Viewers blur a small picture as they enlarge it.
                zoom = max(1, _TILE // max(image.size))
                image = image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
                drawing.add("image", {"x": x, "y": drawing.top, "width": side, "height": side, "href": data_uri(image)})
                drawing.text(x + side / 2, drawing.top + side + 11, caption, room=side + _GAP)
            drawing.top += side + 26


Plot = Curves | Shaded | Tiles


def as_svg(plots: Sequence[Plot]) -> str:
    """The plots below each other, with no scripts and no links."""
    drawing = Drawing()
    for plot in plots:
        drawing.title(plot.title)
        plot.draw(drawing)
        drawing.top += MARGIN
    return str(drawing)
