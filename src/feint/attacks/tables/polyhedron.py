"""The nearest allowed point of a polyhedron, with a lower bound on its distance."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize

from feint.attacks.tables.simplex import Simplex, Undecided
from feint.attacks.tables.space import Space

_NEW_ROWS = 24
_VIOLATION = 1e-11
_PENALTY = 1e6


class Nearest(NamedTuple):
    bound: float
    """No point of the polyhedron is nearer."""
    change: np.ndarray | None = None
    """In the units of the budget. None if it is beyond the distance of interest."""
    options: dict[int, int] | None = None
    """The categories that it takes."""


@dataclass(frozen=True)
class Polyhedron:
    """The changes to one row with `weights @ change`, plus the gains of their categories, at least `need`."""

    weights: np.ndarray
    """Shaped (faces, variables), for a change in the units of the budget."""
    need: np.ndarray
    gains: dict[int, np.ndarray]
    """For each categorical variable that may change, shaped (faces, options)."""
    down: np.ndarray
    up: np.ndarray
    power: float

    @classmethod
    def of(cls, weights: np.ndarray, need: np.ndarray, space: Space, origin: np.ndarray) -> Self:
        """From weights on the change of each column."""
        down, up = space.room(origin)
        gains = {
            variable: weights[:, space.columns[variable]] @ (options - options[int(origin[variable])]).T
            for variable, options in space.options.items()
            if space.scale[variable]
        }
        return cls(weights[:, space.first] * (space.unit * (down + up > 0)), need, gains, down, up, space.power)

    def relaxed(self, space: Space) -> Self:
        """With each change of category as a number, which gives every face the most that any option does."""
        if not self.gains:
            return self
        weights, up = self.weights.copy(), self.up.copy()
        for variable, gains in self.gains.items():
            weights[:, variable], up[variable] = gains.max(1) * space.unit[variable], 1 / space.unit[variable]
        return replace(self, weights=weights, up=up, gains={})

    def floors(self, space: Space) -> np.ndarray:
        """For each face, a distance that it takes at least, whatever the bounds."""
        pull = np.linalg.norm(self.relaxed(space).weights, {1.0: math.inf, 2.0: 2}.get(self.power, 1), axis=1)
        return np.divide(self.need, pull, out=np.where(self.need > 0, math.inf, 0), where=pull > 0).clip(0)

    def nearest(self, beyond: float, seconds: float) -> Nearest:
        """Among real numbers, and with no change of category. Faces come into play as they are violated."""
        sizes = np.linalg.norm(self.weights, axis=1)
        if (self.need[sizes == 0] > 0).any():
            return Nearest(math.inf)
        weights, need = (part[sizes > 0] for part in (self.weights, self.need))
        weights, need = weights / sizes[sizes > 0, None], need / sizes[sizes > 0]
        if not (need > 0).any():
            return Nearest(0, np.zeros(len(self.up)))
        unit, active = need.max(), need.argmax(keepdims=True)
        bound, change = self._past(weights[active[0]], unit)
        while change is not None and bound <= beyond:
            short = need - weights @ change
            short[active] = 0
            if short.max() <= _VIOLATION * unit:
                return Nearest(bound, change)
            worst = np.argsort(-short, kind="stable")[:_NEW_ROWS]
            active = np.union1d(active, worst[short[worst] > 0])
            part = replace(self, weights=weights[active], need=need[active] / unit)
            part = replace(part, down=self.down / unit, up=self.up / unit)
            change, multipliers = part._least_squares() if self.power == 2 else part._linear(seconds)
            # Any mixture of faces is a half-space around the polyhedron, so this bound owes nothing to the solver.
            bound = max(bound, self._past(multipliers @ weights[active], multipliers @ need[active])[0])
            change = None if change is None else change * unit
        return Nearest(bound)

    def _past(self, weights: np.ndarray, need: float) -> tuple[float, np.ndarray | None]:
        """The distance to a half-space within the bounds, and the change that gets there."""
        pull, room = np.abs(weights), np.where(weights > 0, self.up, self.down) * (weights != 0)
        if need <= 0 or pull @ room < need:
            return (0, np.zeros(len(pull))) if need <= 0 else (math.inf, None)
        if self.power == 1:
            order = np.argsort(-pull, kind="stable")
            before = np.r_[0, (pull * room)[order].cumsum()[:-1]][order.argsort()]
            size = ((need - before).clip(0) / np.where(pull > 0, pull, math.inf)).clip(max=room)
        else:
            speed, size, free = pull if self.power == 2 else np.sign(pull), room, room > 0
            while free.any():
                size = np.where(free, speed * (need - pull[~free] @ room[~free]) / (pull[free] @ speed[free]), room)
                if (size <= room).all():
                    break
                free, size = free & (size < room), room
        return float(np.linalg.norm(size, self.power)), np.copysign(size, weights)

    def _least_squares(self) -> tuple[np.ndarray | None, np.ndarray]:
        """Least-distance programming (Lawson and Hanson 1974)."""
        each, room = np.eye(len(self.up)), np.r_[self.down, self.up]
        near = (room < _PENALTY) & np.tile(self.weights.any(0), 2)
        matrix = np.c_[np.r_[self.weights, np.r_[each, -each][near]], np.r_[self.need, -room[near]]].T
        wanted = np.r_[np.zeros(len(each)), 1]
        try:
            multipliers, _ = optimize.nnls(matrix, wanted, maxiter=50 * matrix.shape[1])
        except RuntimeError:
            raise Undecided from None
        left = matrix @ multipliers - wanted
        return left[:-1] / -left[-1] if left[-1] < -1e-14 else None, multipliers[: len(self.need)]

    def _linear(self, seconds: float) -> tuple[np.ndarray | None, np.ndarray]:
        """The variables are the rises, the falls, the largest of them, and a costly shortfall."""
        faces, count = self.weights.shape
        matrix, ends = np.c_[-self.weights, self.weights, np.zeros(faces), -np.ones(faces)], -self.need
        if self.power != 1:
            each = np.eye(count)
            matrix, ends = np.r_[matrix, np.c_[each, each, -np.ones(count), 0 * self.up]], np.r_[ends, 0 * self.up]
        cost = np.r_[np.full(2 * count, self.power == 1), 1, _PENALTY]
        high = np.r_[self.up, self.down, math.inf, math.inf]
        solved = Simplex(cost, matrix, ends, np.zeros(len(cost)), high).solve(seconds)
        if solved is None or solved[0] is None:
            raise Undecided
        x, multipliers = solved[0], solved[1][:faces]
        return x[:count] - x[count : 2 * count] if x[-1] < 1e-9 else None, multipliers
