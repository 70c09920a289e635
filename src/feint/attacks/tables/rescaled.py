"""A pipeline that only rescales columns has the regions of its last step, up to rounding."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from feint.attacks.tables.question import Answer, Question, Regions
from feint.attacks.tables.space import Space

SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
_ROUNDINGS = 8


class Rescaled:
    """It gives examples, and no proofs. Integers are real numbers to `regions`, and are rounded outward."""

    exact = False
    regions: Regions

    def __init__(self, scalers: list[Any], space: Space) -> None:
        slope, shift = np.ones(len(space.owner)), np.zeros(len(space.owner))
        for scaler in scalers:
            if (kind := type(scaler).__name__) == "MinMaxScaler":
                slope, shift = slope * scaler.scale_, shift * scaler.scale_ + scaler.min_
                continue
            centre = scaler.mean_ if kind == "StandardScaler" and scaler.with_mean else getattr(scaler, "center_", None)
            unit = 1 if scaler.scale_ is None else scaler.scale_
            slope, shift = slope / unit, (shift - (0 if centre is None else centre)) / unit
        self.space = space
        self._slope = np.where(space.categorical, 1, slope[space.first])
        self._shift = np.where(space.categorical, 0, shift[space.first])
        self.inner = replace(
            space,
            options={v: held * slope[space.columns[v]] + shift[space.columns[v]] for v, held in space.options.items()},
            scale=space.scale * self._slope,
            low=self._forward(space.low),
            high=self._forward(space.high),
            whole=space.categorical,
            dtype=np.dtype(float),
            variable_dtypes=np.full(len(space), "d"),
            coarsest_dtype=np.dtype(float),
        )

    def scores(self, points: np.ndarray) -> np.ndarray:
        return self.regions.scores(self._forward(points))

    def decide(self, question: Question) -> Answer:
        return Answer()

    def approximate(self, question: Question, rivals: np.ndarray, count: int) -> Answer:
        space, origin, start = self.space, question.origin, self._forward(question.origin)

        def back(point: np.ndarray) -> np.ndarray:
            size = np.abs(point - start) / self._slope
            rounding = (
                _ROUNDINGS
                * np.finfo(space.coarsest_dtype).eps
                * (np.abs(origin) + size + abs(self._shift / self._slope))
            )
            size = np.where(space.whole, np.ceil(size - rounding), size + rounding)
            return space.snap(origin + np.sign(point - start) * size, origin)

        inner = replace(question, origin=start, meets=lambda point: question.meets(back(point)))
        regions = self.regions
        answer = regions.decide(inner) if regions.exact else regions.approximate(inner, self._forward(rivals), count)
        found = [back(point) for point in answer.points]
        if found and not question.minimal:
            found.append(space.settle(found[-1], origin, question.radius))
        return Answer(found, -math.inf)

    def _forward(self, points: np.ndarray) -> np.ndarray:
        return points * self._slope + self._shift
