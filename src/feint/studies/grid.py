"""An attack's success over budgets and step sizes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real

import numpy as np

from feint.attacks import PGD
from feint.core.attack import Attack
from feint.core.budgets import check, warnings
from feint.core.errors import InputError
from feint.core.threat import format_budget
from feint.report.findings import Findings
from feint.report.plots import Shaded
from feint.report.tables import Cell, Share, Table
from feint.studies.base import Study
from feint.studies.bench import Bench

_BUDGETS, _STEP_SIZES = (0.25, 0.5, 0.75, 1), (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1)
"""As shares of the largest budget."""


@dataclass(frozen=True)
class Grid(Study):
    """Run `attack` at each of `budgets` with each of `step_sizes`, and with `compare` run `evaluate` beside it.

    Unless they are given, the budgets are quarters of the one in `threat`, and the step sizes go down from the largest
    budget by factors of 4.
    """

    title = "budget and step size"

    budgets: Sequence[float] = ()
    step_sizes: Sequence[float] = ()
    attack: Attack = PGD(steps=20)  # noqa: RUF009
    target: int | str | None = None
    compare: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if "step_size" not in [field.name for field in fields(self.attack)]:
            raise InputError(f"{self.attack.name} has no step size to vary. Choose an attack such as PGD or BIM.")
        for name in ("budgets", "step_sizes"):
            values = np.ravel(np.array(getattr(self, name), dtype=object)).tolist()
            if not all(isinstance(value, Real) and 0 < float(value) < math.inf for value in values):
                raise InputError(f"The grid's {name} must be numbers above 0, not {getattr(self, name)!r:.60}.")
            object.__setattr__(self, name, tuple(sorted(set(map(float, values)))))
        if self.budgets and self.threat.eps is not None:
            raise InputError("Give the grid a list of budgets or a threat with one, and not both.")

    def run(self, bench: Bench) -> Findings:
        target = None if self.target is None else bench.class_number(self.target)
        counted = np.full(len(bench.y), True) if target is None else bench.y.numpy() != target
        if not counted.any():
            raise InputError("Every sample is of the target class. Choose another --target.")
        widest = max(self.budgets) if self.budgets else bench.budget(self.threat, 2 if target is None else 4).radius
        threats = [replace(self.threat, eps=eps) for eps in self.budgets or [widest * part for part in _BUDGETS]]
        check(threats, bench.x.shape[1:], bench.main.model.bounds)
        bench.warnings += warnings(threats[-1], bench.main.model.bounds) if self.budgets else []
        sizes = self.step_sizes or [widest * part for part in _STEP_SIZES]
        rows: dict[float | None, list[Cell]] = {threat.eps: [str(threat)] for threat in threats}
        for size, threat in bench.stages(list(itertools.product([*sizes, *[None] * self.compare], threats))):
            if size is None:
                result = bench.evaluate(threat, target=target)
            else:
                result = bench.attack(threat, replace(self.attack, step_size=size), target)  # type: ignore[call-arg]
            fallen = np.isfinite(result.rows.distance) | (result.status == "error")
            rows[threat.eps].append(Share(fallen[counted].mean()))
        steps = [format_budget(size if self.step_sizes else float(f"{size:.3g}")) for size in sizes]
        headings = ["Budget", *(f"Step {step}" for step in steps), *["evaluate"] * self.compare]
        table, name = Table(headings, list(rows.values())), self.attack.name
        aim = "gets a wrong answer" if target is None else f"reaches class {bench.class_name(target)}"
        last = np.array(table.rows[-1][1 : len(sizes) + 1])
        return Findings(
            f"Within {threats[-1]}, {name} {aim} on {last.max():.1%} of the samples with a step of "
            f"{steps[last.argmax()]}, and on {last.min():.1%} with a step of {steps[last.argmin()]}.",
            f"The share of {counted.sum():,} samples on which the attack {aim}, with those that need no change. "
            "A low share may be the attack's failure, and is no proof of robustness.",
            table,
            [Shaded(f"Success of {name} by budget and step size", table)],
        )
