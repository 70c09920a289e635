"""The nearest input that fails a claim, by mixed-integer programming (Tjeng et al. 2019) on HiGHS.

As in the paper, only unstable ReLUs get a binary variable, and classes that bounds rule out get no program. Here each
class has a program of its own, whose intervals are tightened by optimised slopes and not by linear programs. Each
neuron may be off by its allowance for rounding, so the distance is a lower bound for the model as it runs.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor

from feint.core.limits import get_limits
from feint.proofs.claim import Task
from feint.proofs.ladder import problems_of
from feint.proofs.region import Diamond
from feint.proofs.slopes import Problem

_TOLERANCE = 1e-5
"""What is given up for the solver's own tolerances, which are 1e-6 and less on variables scaled to about 1."""
_OPTIMAL, _OUT_OF_TIME, _INFEASIBLE = 0, 1, 2
_EXAMPLE_SECONDS = 1


@torch.no_grad()
def nearest(task: Task, origin: Tensor, margin: float, gap: float) -> float:
    """A lower bound on the distance from `origin` to where the claim fails: infinity if that is not in the region.

    The distance is in L1 for a `Diamond`, and else in Linf. The search ends within the share `gap` of the minimum.
    Inputs that fail the claim by `margin` go to the task's `confirm`. It raises `Refuted` or `OutOfTime` on those.
    """
    if (problems := problems_of(task)) is None:
        return 0
    left = [problem for _, problem in problems if not problem.settle(thorough=True)]
    least = math.inf
    # The hardest comes last, since that one alone still gives a bound if time runs out.
    for problem in reversed(left):
        task.poll()
        program = _Program.of(problem, origin)
        (limits := get_limits()).check_timeout()
        seconds = min(task.deadline - time.monotonic(), limits.remaining_seconds or task.deadline)
        found = program.solve(seconds, gap, min(least / program.unit, program.farthest))
        limits.check_timeout()  # a program that the timeout ended must not pass for an undecided one
        if found.status == _INFEASIBLE and "infeasible" in found.message:  # a faulty program has that status too
            continue
        known = found.status in (_OPTIMAL, _OUT_OF_TIME) and found.mip_dual_bound is not None
        least = min(least, max(0, found.mip_dual_bound - _TOLERANCE) * program.unit if known else 0)
        if found.x is not None:
            x = task.region.project(origin + program.example(found.x, margin).to(origin))
            task.test(x, task.claim.slack(task.graph(x)).amin(1))
    return least


@dataclass(frozen=True)
class _Program:
    """Its variables are the change, the change's sizes, the neurons, the ReLUs' outputs and their switches.

    The change is counted in `unit`, and each neuron in its `scale`, so that tolerances mean the same on any model.
    """

    matrix: Any
    """Its first rows give the neurons, up to their `offset` and `noise`. The others are at most `ends`."""
    offset: np.ndarray
    noise: np.ndarray
    ends: np.ndarray
    limits: np.ndarray
    """The least and the greatest value of each variable."""
    sizes: slice
    rows: slice
    """The variables that are the rows of the clause."""
    switches: slice
    scale: np.ndarray
    unit: float
    farthest: float

    @classmethod
    def of(cls, problem: Problem, origin: Tensor) -> _Program:
        net, region, relus = problem.net, problem.net.region, problem.net.layers[-1][0].start
        kept = np.r_[:relus, problem.rows]
        down, up, start = (_array(x)[0] - _array(origin)[0] for x in (region.low, region.high, region.centre))
        unit = max(-down.min(), up.max(), 1e-30)
        low, high = _array(net.low)[kept, 0], _array(net.high)[kept, 0]
        scale = np.maximum(-low, high).clip(1e-30)
        low, high = low / scale, high / scale
        high[relus:] = high[relus:].clip(max=0)
        below, above = low[:relus].clip(max=0), high[:relus].clip(0)

        inputs, weights = _array(net.inputs.dense)[kept], np.zeros((len(net), relus))
        for layer, matrix in net.layers:
            weights[layer, : layer.start] = _array(matrix.dense)
        eye, column = sparse.eye_array, sparse.diags_array
        each, neurons = eye(len(down)), eye(relus, len(kept))
        size = each if isinstance(region, Diamond) else sparse.csr_array(np.ones((len(down), 1)))
        given = (sparse.csr_array(part / -scale[:, None]) for part in (inputs * unit, weights[kept] * scale[:relus]))
        blocks = [
            [next(given), None, eye(len(kept)), next(given), None],
            [each, -size, None, None, None],
            [-each, -size, None, None, None],
            [None, None, neurons, -eye(relus), None],
            [None, None, -neurons, eye(relus), column(-below)],
            [None, None, None, eye(relus), column(-above)],
        ]
        zeros, ones = np.zeros(relus), np.ones(relus)
        sizes = slice(len(down), len(down) + size.shape[1])
        limits = [
            np.r_[down / unit, np.zeros(size.shape[1]), low, zeros, zeros],
            np.r_[up / unit, np.ones(size.shape[1]), high, above, ones],
        ]
        return cls(
            matrix=sparse.block_array(blocks, format="csr"),
            offset=(_array(net.offset)[kept, 0] - inputs @ start) / scale,
            noise=_array(net.noise)[kept, 0] / scale + _TOLERANCE,
            ends=np.r_[np.zeros(2 * len(down)), zeros, -below, zeros],
            limits=np.array(limits),
            sizes=sizes,
            rows=slice(sizes.stop + relus, sizes.stop + len(kept)),
            switches=slice(sizes.stop + len(kept) + relus, None),
            scale=scale[relus:],
            unit=unit,
            farthest=float(region.radius) / unit + _TOLERANCE if isinstance(region, Diamond) else 1,
        )

    def solve(self, seconds: float, gap: float, farthest: float) -> Any:
        found = self._run(self.limits, self.noise, farthest, {"time_limit": max(seconds, 0), "mip_rel_gap": gap})
        if found.status == _OPTIMAL and found.mip_dual_bound is None:  # with no switch it is a linear program
            found.mip_dual_bound = found.fun
        return found

    def example(self, solution: np.ndarray, margin: float) -> Tensor:
        """The least change with the same switches that fails by `margin` with no help from rounding, if any does."""
        limits = self.limits.copy()
        limits[:, self.switches] = solution[self.switches].round()
        limits[1, self.rows] = np.minimum(limits[1, self.rows], -margin / self.scale - _TOLERANCE)
        found = self._run(limits, 0 * self.noise, self.farthest, {"time_limit": _EXAMPLE_SECONDS})
        return torch.tensor((solution if found.x is None else found.x)[None, : self.sizes.start] * self.unit)

    def _run(self, limits: np.ndarray, noise: np.ndarray, farthest: float, options: dict[str, float]) -> Any:
        cost, whole = np.zeros((2, limits.shape[1]))
        cost[self.sizes], whole[self.switches] = 1, 1
        ends = np.r_[self.offset - noise, np.full_like(self.ends, -np.inf)], np.r_[self.offset + noise, self.ends]
        constraints = [LinearConstraint(self.matrix, *ends), LinearConstraint(cost, ub=farthest)]
        return milp(cost, integrality=whole, bounds=Bounds(*limits), constraints=constraints, options=options)


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()
