"""Linear programs on SciPy's HiGHS. Callers work out their bounds from the multipliers, and so need no tolerance."""

import math
from typing import Any

import numpy as np
from scipy import optimize, sparse


class Undecided(Exception):
    """Time ran out, or the solver gave up."""


class Simplex:
    """The least `cost @ x` with `matrix @ x <= ends` and `low <= x <= high`.

    SciPy's public calls start from nothing each time, which makes branching several times slower. So it keeps the
    solver itself, in the versions of SciPy that have it in the place below.
    """

    def __init__(self, cost: np.ndarray, matrix: Any, ends: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.cost, self.matrix, self.ends, self.low, self.high = cost, sparse.csc_array(matrix), ends, low, high
        self._transposed, self._api = self.matrix.T, _bindings()
        if self._api is None:
            return
        program, self._solver = self._api.HighsLp(), self._api._Highs()
        stored = program.a_matrix_
        program.num_row_, program.num_col_ = stored.num_row_, stored.num_col_ = self.matrix.shape
        stored.start_, stored.index_, stored.value_ = self.matrix.indptr, self.matrix.indices, self.matrix.data
        program.col_cost_, program.col_lower_, program.col_upper_ = cost, low, high
        program.row_lower_, program.row_upper_ = np.full(len(ends), -math.inf), ends
        self._set(output_flag=False, presolve="off", simplex_dual_edge_weight_strategy=2, simplex_scale_strategy=0)
        self._solver.passModel(program)

    def confine(self, columns: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.low[columns], self.high[columns] = low, high
        if self._api is not None:
            self._solver.changeColsBounds(len(columns), columns, self.low[columns], self.high[columns])

    def limit_sum(self, columns: np.ndarray, most: float) -> None:
        """Add a row."""
        ones = np.ones(len(columns))
        row = sparse.csc_array((ones, (0 * columns, columns)), shape=(1, len(self.cost)))
        self.matrix, self.ends = sparse.vstack([self.matrix, row], "csc"), np.r_[self.ends, most]
        self._transposed = self.matrix.T
        if self._api is not None:
            self._solver.addRow(-math.inf, float(most), len(columns), columns.astype(np.int32), ones)

    def solve(self, seconds: float, enough: float = math.inf) -> tuple[np.ndarray | None, np.ndarray] | None:
        """A solution and the rows' multipliers, or None if there is none.

        It may stop at multipliers alone, once the cost is known to be above `enough`.
        """
        if seconds <= 0:
            raise Undecided
        if self._api is None:
            bounds, options = np.c_[self.low, self.high], {"time_limit": seconds}
            found = optimize.linprog(self.cost, self.matrix, self.ends, bounds=bounds, options=options)
            if found.status == 0:
                return found.x, (-found.ineqlin.marginals).clip(0)
            if is_infeasible(found):
                return None
            raise Undecided
        solver, statuses = self._solver, self._api.HighsModelStatus
        self._set(objective_bound=enough, time_limit=solver.getRunTime() + seconds)
        solver.run()
        if (status := solver.getModelStatus()) == statuses.kInfeasible:
            return None
        if status not in (statuses.kOptimal, statuses.kObjectiveBound):
            raise Undecided
        solution = solver.getSolution()
        x = np.array(solution.col_value) if status == statuses.kOptimal else None
        return x, (-np.array(solution.row_dual)).clip(0)

    def bound(self, multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        """A cost that no solution is below, and what a step in each variable adds to it. Any multipliers will do."""
        reduced = self.cost + self._transposed @ multipliers
        return float(reduced @ np.where(reduced > 0, self.low, self.high) - multipliers @ self.ends), reduced

    def _set(self, **options: object) -> None:
        for name, value in options.items():
            self._solver.setOptionValue(name, value)


def is_infeasible(found: Any) -> bool:
    """SciPy gives a faulty program the same status."""
    return found.status == 2 and "infeasible" in found.message


def _bindings() -> Any:
    try:
        from scipy.optimize._highspy import _core
    except ImportError:
        return None
    return _core if hasattr(getattr(_core, "_Highs", None), "changeColsBounds") else None
