"""The rows that an attacker may turn a row into, and what each costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Space:
    """A point has one entry for each variable: a column's number, or the place of a category among its options.

    A one-hot group is one variable. Arrays of points have the variables last, and are float64.
    """

    columns: list[list[int]]
    """Those of each variable."""
    options: dict[int, np.ndarray]
    """For each categorical variable, what its columns may hold: one row an option."""
    scale: np.ndarray
    """The change that counts as 1. With 0 the variable is frozen."""
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    """A mask of the integer and the categorical variables."""
    power: float
    """That of the norm."""
    dtype: np.dtype
    """Of the decoded rows."""
    variable_dtypes: np.ndarray
    """The character code of each variable's floating-point type, which may be narrower than `dtype`."""
    coarsest_dtype: np.dtype
    """The least precise type in which the model may compute on a row."""

    def __len__(self) -> int:
        return len(self.columns)

    @cached_property
    def categorical(self) -> np.ndarray:
        return np.isin(np.arange(len(self)), list(self.options))

    @cached_property
    def first(self) -> np.ndarray:
        """The first column of each variable."""
        return np.array([group[0] for group in self.columns])

    @cached_property
    def owner(self) -> np.ndarray:
        """The variable of each column."""
        return np.repeat(np.arange(len(self)), list(map(len, self.columns)))[np.concatenate(self.columns).argsort()]

    @cached_property
    def unit(self) -> np.ndarray:
        """`scale`, but safe to divide by."""
        return np.where(self.scale > 0, self.scale, 1)

    @cached_property
    def _narrow_variables(self) -> list[tuple[str, np.ndarray]]:
        """Each type narrower than float64, with the mask of its variables."""
        return [(code, self.variable_dtypes == code) for code in "ef" if code in self.variable_dtypes]

    def cast(self, points: np.ndarray) -> np.ndarray:
        """`points` with each variable rounded to its type."""
        for code, mask in self._narrow_variables:
            with np.errstate(over="ignore"):
                points = np.where(mask, points.astype(code), points)
        return points

    def _step_toward(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """The next value of each variable's type in the direction of `origin`."""
        stepped = np.nextafter(points, origin)
        for code, mask in self._narrow_variables:
            with np.errstate(over="ignore"):
                stepped = np.where(mask, np.nextafter(points.astype(code), origin.astype(code)), stepped)
        return stepped

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """The points of these rows, with NaN for a category that is none of the options."""
        points = rows[..., self.first].astype(np.float64)
        for variable, options in self.options.items():
            same = (rows[..., None, self.columns[variable]] == options).all(-1)
            points[..., variable] = np.where(same.any(-1), same.argmax(-1), np.nan)
        return points

    def decode(self, points: np.ndarray) -> np.ndarray:
        rows = self.cast(points)[..., self.owner].astype(self.dtype)
        for variable, options in self.options.items():
            rows[..., self.columns[variable]] = options[points[..., variable].astype(int)]
        return rows

    def change(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Each variable's change in the units of the budget."""
        change = points - origin
        return (np.where(self.categorical, change != 0, change) if self.options else change) / self.unit

    def size(self, change: np.ndarray) -> np.ndarray:
        return np.linalg.norm(change, self.power, axis=-1)

    def distance(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Infinity for a point that no budget allows."""
        valid = (points >= self.low) & (points <= self.high) & (self.scale > 0)
        valid &= ~self.whole | (points == points.round())
        return np.where((valid | (points == origin)).all(-1), self.size(self.change(points, origin)), math.inf)

    def room(self, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each number can fall and rise, in the units of the budget. Categories have no direction."""
        free = (self.scale > 0) & ~self.categorical
        return ((origin - self.low) / self.unit).clip(0) * free, ((self.high - origin) / self.unit).clip(0) * free

    def snap(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """The nearest valid points, at any distance."""
        points = np.where(self.scale > 0, points.clip(self.low, self.high), origin)
        points = np.where(self.whole, points.round(), points) if self.whole.any() else points
        return self.cast(points.astype(np.float64, copy=False))

    def settle(self, points: np.ndarray, origin: np.ndarray, radius: float | np.ndarray) -> np.ndarray:
        """Valid points near these, with the budget holding exactly. `radius` broadcasts against the points."""
        points = self.snap(points, origin)
        change = self.change(points, origin)
        if self.power == math.inf:
            with np.errstate(over="ignore"):
                kept = np.minimum(1, radius / np.abs(change).clip(1e-300))
        else:
            kept = self._shares(change, radius)
        moved = origin + (points - origin) * kept
        if self.whole.any():
            whole = origin + np.trunc((moved - origin) * (1 + 1e-14))
            moved = np.where(self.categorical & (kept < 1), origin, np.where(self.whole, whole, moved))
        points = np.where(kept < 1, self.cast(moved), points)
        for _ in range(3):
            size = np.abs(self.change(points, origin))
            over = (size if self.power == math.inf else self.size(size)[..., None]) > radius
            if not over.any():
                return points
            points = np.where(over & ~self.whole, self._step_toward(points, origin), points)
        return np.where(self.distance(points, origin)[..., None] <= radius, points, origin)

    def _shares(self, change: np.ndarray, radius: float | np.ndarray) -> np.ndarray:
        """What is kept of each change. Whole ones are paid for first, since a part of one buys nothing."""
        cost, left = np.abs(change) ** self.power, np.asarray(radius, float) ** self.power
        kept = np.ones_like(cost)
        if self.whole.any():
            share = np.minimum(1, left / (cost * self.whole).sum(-1, keepdims=True).clip(1e-300)) ** (1 / self.power)
            steps = (np.abs(change) * self.unit).round()
            kept = np.where(self.whole, np.floor(steps * share + 1e-9) / steps.clip(1), 1)
            left = (left - (cost * kept**self.power * self.whole).sum(-1, keepdims=True)).clip(0)
        wanted = (cost * ~self.whole).sum(-1, keepdims=True)
        share = (left * (1 - 1e-14) / wanted.clip(1e-200)) ** (1 / self.power)
        return np.where(self.whole, kept, np.where(wanted <= left, 1, share))


def rounded_down(values: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
    return np.where(near > values, np.nextafter(near, -np.inf), near)
