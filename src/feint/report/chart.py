"""Accuracy, or the main measure of a kind that does not classify, against budget: positions in percent of the plot."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feint.core.kinds import KindThreat
from feint.core.norms import THREATS
from feint.core.result import Result
from feint.core.text import percent
from feint.core.threat import Threat, format_budget
from feint.core.threats import BlindSpot
from feint.report.drawing import round_marks

_STEPS = 200
_LEAST_GAP = 14
"""How far apart two labels on an axis must be, to fit a phone."""
_ACCURACY, _UNBROKEN = "Accuracy", "Share unbroken"


class Mark(NamedTuple):
    x: float
    y: float
    top: float
    bottom: float
    text: str


class Series(NamedTuple):
    number: int
    """The place of its result in the report, which fixes its colour."""
    line: list[tuple[float, float]]
    marks: list[Mark]
    """The measured budgets. A curve over smallest distances has none."""


@dataclass(frozen=True)
class Chart:
    quantity: str
    axis: str
    series: list[Series]
    ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    """The ticks of the vertical axis."""

    @property
    def intervals(self) -> bool:
        return any(mark.top != mark.bottom for series in self.series for mark in series.marks)


class _Reading(NamedTuple):
    eps: float
    value: float
    low: float
    high: float
    text: str


def charts(results: list[Result]) -> list[Chart]:
    """One chart for each quantity and norm."""
    axes = [(_quantity(result), _axis(result)) for result in results]
    return [_chart(*pair, {n: r for n, r in enumerate(results) if axes[n] == pair}) for pair in dict.fromkeys(axes)]


def _quantity(result: Result) -> str:
    if result.kind.classifies:
        return _ACCURACY
    return _UNBROKEN if result.threats[-1].eps is None else next(iter(result.measures))


def _axis(result: Result) -> str:
    threat = result.threats[-1].digital
    if isinstance(threat, KindThreat):
        return threat.axis or f"Budget in {threat.norm}"
    norm = (threat.ball if isinstance(threat, BlindSpot) else threat).norm
    return f"Budget in {norm}" if norm.lower() in THREATS else "Share of each budget"


def _chart(quantity: str, axis: str, results: dict[int, Result]) -> Chart:
    budgets = {t.eps: t for result in results.values() for t in result.threats if t.eps is not None}
    distances = [result.curve[-1].eps for result in results.values() if result.threats[-1].eps is None]
    widest = max([*budgets, *distances]) or 1.0
    readings = {n: _readings(result) for n, result in results.items() if result.threats[-1].eps is not None}
    show: Callable[[float], str]
    if quantity in (_ACCURACY, _UNBROKEN):
        levels, show = [0, 0.25, 0.5, 0.75, 1], "{:.0%}".format
    else:
        ends = [end for points in readings.values() for point in points for end in (point.low, point.high)]
        levels, show = round_marks(ends), next(iter(results.values())).measures[quantity].show

    def height(value: float) -> float:
        return 100 - 100 * (value - levels[0]) / (levels[-1] - levels[0])

    series = []
    for number, result in results.items():
        if number in readings:
            marks = [
                Mark(100 * point.eps / widest, height(point.value), height(point.high), height(point.low), point.text)
                for point in readings[number]
            ]
            series.append(Series(number, [(mark.x, mark.y) for mark in marks], marks))
        else:
            steps = np.linspace(0, 1, _STEPS + 1).tolist()
            series.append(Series(number, [(100 * s, height(_share(result, s * widest))) for s in steps], []))
    if distances:
        ticks = [
            (x, np.format_float_positional(widest * x / 100, 3, fractional=False, trim="-"))
            for x in (0.0, 25, 50, 75, 100)
        ]
    else:
        ticks = _ticks(budgets, widest)
    return Chart(quantity, axis, series, ticks, [(height(level), show(level)) for level in levels])


def _share(result: Result, eps: float) -> float:
    if result.kind.classifies:
        return result.accuracy_at(eps)
    return float(((result.rows.distance > eps) & (result.status != "error")).mean())


def _readings(result: Result) -> list[_Reading]:
    """With no attack, and at each budget above zero."""
    if result.kind.classifies:
        points = [(0, result.clean_accuracy, *result.clean_interval), *(p for p in result.curve if p.eps)]
        return [_Reading(eps, share, low, high, percent(share, result.samples)) for eps, share, low, high in points]
    measure = next(iter(result.measures.values()))
    budgets, values = [0, *(threat.radius for threat in result.threats)], [measure.clean, *measure.attacked]
    intervals = measure.intervals or [(value, value) for value in values]
    return [
        _Reading(eps, value, *interval, measure.show(value))
        for at, (eps, value, interval) in enumerate(zip(budgets, values, intervals, strict=True))
        if math.isfinite(value) and (eps or at == 0)
    ]


def _ticks(budgets: dict[float, Threat], widest: float) -> list[tuple[float, str]]:
    ticks: list[tuple[float, str]] = []
    for eps in sorted(budgets, reverse=True):
        x = 100 * eps / widest
        if x >= _LEAST_GAP / 2 and (not ticks or ticks[-1][0] - x >= _LEAST_GAP):
            ticks.append((x, _label(budgets[eps])))
    return [*ticks, (0, "none" if any(isinstance(threat, KindThreat) for threat in budgets.values()) else "0")]


def _label(threat: Threat) -> str:
    """A kind's threat knows its own unit, such as dB."""
    text = str(threat).removeprefix(threat.norm).strip()
    return text if isinstance(threat, KindThreat) and 0 < len(text) <= 9 else format_budget(threat.radius)
