"""The searches on arrays, for a table. Each column is divided by its scale, so that the threat is a plain ball."""

import copy
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.attacks import HopSkipJump
from feint.core.cost import UnmeteredCost
from feint.core.masks import Ball
from feint.core.model import Model
from feint.core.norms import Linf
from feint.core.progress import Progress
from feint.core.result import Check
from feint.core.rows import choose
from feint.core.threat import Bounds, Region
from feint.evaluation.evaluator import Evaluator
from feint.evaluation.single import SingleAttack
from feint.evaluation.solver import Solver
from feint.evaluation.tasks.ledger import TaskLedger
from feint.io.tables.estimators import Network
from feint.twin import Views

if TYPE_CHECKING:
    from feint.evaluation.tasks.tables.task import TableTask

_SPANS = 4
"""With no budget, how far beyond the data a search goes, in its widest range."""
_SLACK = 1e-5
"""Whole steps may use the budget up, and must not exceed it by rounding alone."""


class Limits(NamedTuple):
    """For each column."""

    low: Tensor
    high: Tensor
    free: Tensor
    steps: Tensor | None
    """How many whole steps make 1, or 0 for a real number. None if all are."""


class _Limited(Ball):
    """Each search has a subclass with its limits, so that they outlast any way of making a ball of another size."""

    limits: Limits

    def confine(self, x: Tensor, origin: Tensor | float) -> Tensor:
        return x.where(self.limits.free, origin)

    def on_grid(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        x = x.clamp(self.limits.low.minimum(origin), self.limits.high.maximum(origin))
        if (steps := self.limits.steps) is None:
            return x
        moved = (x - origin) * steps
        nearest, within = (
            (origin + whole / steps.clamp_min(1e-30)).where(steps > 0, x)
            for whole in (moved.round(), (moved * (1 + _SLACK)).trunc())
        )
        if isinstance(self, Linf):
            return nearest.where((nearest - origin).abs() <= self.radius, within)
        return choose(self.size(nearest - origin) <= self.radius, nearest, within)

    def settle(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        return self.on_grid(super().settle(x, origin, bounds), origin, bounds)

    def _box(self, x: Tensor, bounds: Bounds) -> Region:
        box = super()._box(x, bounds)
        return Region(x, box.low.maximum(self.limits.low.minimum(x)), box.high.minimum(self.limits.high.maximum(x)))


def search_tensors(task: TableTask, ledger: TaskLedger, places: np.ndarray, tell: Progress) -> tuple[list[Check], bool]:
    """Run the task's attack or else the search of `evaluate`, with categories held as they are.

    Returns its checks, and whether it had gradients and all that it found stood up.
    """
    space, eps, device = task.space, ledger.threat.eps, task.device
    owner, rows = space.owner, task.table.values[task.index[ledger.rows[places]]]
    free = ((space.scale > 0) & ~space.categorical)[owner]
    if not free.any():
        return [], False
    unit, whole = np.where(free, space.unit[owner], 1), free & space.whole[owner]
    least, most = (end / unit for end in (task.table.values.min(0), task.table.values.max(0)))
    reach = _SPANS * max((most - least).max(), 1) if eps is None else 2 * eps
    low = np.where(free, np.maximum(space.low[owner] / unit, least - reach), least)
    high = np.where(free, np.minimum(space.high[owner] / unit, most + reach), most)
    bounds = float(min(low.min(), least.min())), float(max(high.max(), most.max()))

    model, dtype = _rescaled(task, unit, (bounds[0], max(bounds[1], math.nextafter(bounds[0], math.inf))))
    x = torch.from_numpy(rows / unit).to(dtype)
    low_end, high_end, steps = (torch.from_numpy(part).to(device, dtype) for part in (low, high, unit * whole))
    limits = Limits(low_end, high_end, torch.from_numpy(free).to(device), steps if whole.any() else None)
    ball = type(task.metric.__name__, (_Limited, task.metric), {"limits": limits})
    threat = ball(eps and eps * (1 + _SLACK * bool(whole.any())))
    model = model.bind(x[:32], len(task.model.classes), device)
    if not isinstance(task.model, Network):
        model.cost = UnmeteredCost()  # an estimator reserves its own queries
    solver: Solver
    if task.attack is not None:
        solver = SingleAttack(model, threat, task.attack, x[:32], task.seed)
    else:
        with model.borrowed(task.seed):
            graded = Views(model, x[:32], threat).access == "gradients"
        if eps is None and not graded and threat.norm not in HopSkipJump.norms:
            return [], False
        solver = Evaluator(model, [threat], task.effort, x[:32], task.seed)
    labels, aims = task.goals(ledger, places)
    shard = solver.solve(x, labels, None if task.target is None else aims, task.index[ledger.rows[places]], tell)
    if isinstance(task.model, Network):  # an estimator counts for itself
        task.cost.add_completed(model.cost)
    task.notes += [note for note in solver.notes if note not in task.notes]

    origins, change = task.origins(ledger, places), (shard.adversarial - x).double().numpy() * unit
    found, methods = np.isfinite(shard.rows.distance), shard.rows.method
    # The two scales round differently, so an example on the boundary may need a little more.
    for stretch in (1, 1 + 1e-4, 1 + 1e-2):
        points = origins + stretch * change[:, space.first]
        points = space.snap(points, origins) if eps is None else space.settle(points, origins, eps)
        for method in np.unique(methods[found]).tolist():
            chosen = found & (methods == method)
            task.submit(ledger, places[chosen], points[chosen], method)
        found &= np.isin(places, ledger.open())
    ledger.charge(places, shard.rows.forward, shard.rows.backward)
    ledger.fail(places[shard.rows.status == "error"])
    missing = found.any() or (eps is None and np.isinf(shard.rows.distance).any())
    return shard.checks, task.attack is None and graded and not missing


def _rescaled(task: TableTask, unit: np.ndarray, bounds: Bounds) -> tuple[Model, torch.dtype]:
    """The model on columns that are divided by `unit`, and the type to search in."""
    asked = task.model
    if not isinstance(asked, Network):
        ask = asked.scores if asked.agrees else asked.answers

        def net(x: Tensor) -> Tensor:
            return torch.from_numpy(ask((x.detach().numpy() * unit).astype(task.space.dtype)))

        return Model(net, bounds=bounds), torch.float64
    model = copy.copy(asked.loaded)
    model.net, model.bounds = asked.model.net, bounds
    if (unit != 1).any():
        mean, std = (default if own is None else own for own, default in ((model.mean, 0), (model.std, 1)))
        model.mean, model.std = (
            torch.as_tensor(m, dtype=torch.float64).cpu() / torch.tensor(unit) for m in (mean, std)
        )
    model.__post_init__()
    return model, torch.promote_types(asked.model.dtype or torch.float32, torch.float32)
