"""Proofs that a classifier keeps its labels, by any of the methods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from feint.core.threat import Bounds as Range
from feint.core.threat import Threat
from feint.proofs import classifier
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.proofs.bounds import Method
from feint.proofs.claim import Task, positive
from feint.proofs.graph import Graph
from feint.proofs.ladder import prove
from feint.proofs.lipschitz import Lipschitz
from feint.proofs.region import Ball, Box

Batched = Method | Literal["lipschitz"]
"""The methods that take many samples at once."""

_TIGHTEST_FIRST = ("branching", "alpha-crown", "crown")


class Certifier:
    """For a classifier's graph and the limits of its inputs. `radii` stand in for a threat's budget, row by row."""

    def __init__(self, graph: Graph, limits: Range) -> None:
        self.graph, self._limits, self._lipschitz = graph, limits, Lipschitz(graph)

    def holds(self, threat: Threat, x: Tensor, labels: Tensor, method: Batched, radii: Tensor | None = None) -> Tensor:
        """A mask of the rows that the method certifies within one norm ball."""
        return self._test_margins(threat, x, labels, method, radii, rounding=True)

    def screen_rows(self, threat: Threat, x: Tensor, labels: Tensor, method: Batched) -> Tensor:
        """An estimate of `holds` that saves the cost of the rounding allowance, and so proves nothing."""
        return self._test_margins(threat, x, labels, method, None, rounding=False)

    @torch.no_grad()
    @use_ieee_arithmetic()
    def _test_margins(
        self, threat: Threat, x: Tensor, labels: Tensor, method: Batched, radii: Tensor | None, *, rounding: bool
    ) -> Tensor:
        size = classifier.batch_of(self.graph, x, "ibp" if method == "lipschitz" else method)
        held = torch.zeros_like(labels, dtype=torch.bool)
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            region = self._region(threat, x[part], None if radii is None else radii[part])
            if method == "lipschitz":
                leads = self._lipschitz.margins(_enclosed(region), labels[part])
            else:
                leads = classifier.margins(self.graph, region, labels[part], method, rounding=rounding)
            held[part] = positive(leads).sum(1) == leads.shape[1] - 1
        return held

    def tasks(
        self, threat: Threat, x: Tensor, label: Tensor, confirm: Callable[[Tensor], bool], radius: float | None = None
    ) -> list[Task]:
        """Together, they say that a batch of one sample keeps its label. `confirm` takes such a batch too."""
        graph, radii = self.graph, None if radius is None else torch.tensor([radius], dtype=torch.float64)
        return [
            Task(selected, self._region(member, x, radii), claim, lambda flat: confirm(graph.input.unfold(flat)))
            for member in threat.members
            for selected, claim in classifier.claims(graph, label[0])
        ]

    @use_ieee_arithmetic()
    def prove(self, tasks: Sequence[Task], deadline: float | None = None) -> str | None:
        """The tightest method that any task needed, or None. With a deadline it branches, and may raise."""
        methods = set()
        for task in tasks:
            if (method := prove(replace(task, deadline=deadline or math.inf), deadline is not None)) is None:
                return None
            methods.add(method)
        return min(methods, key=_TIGHTEST_FIRST.index)

    @use_ieee_arithmetic()
    def nearest(self, tasks: Sequence[Task], x: Tensor, deadline: float, tolerance: float, gap: float) -> float:
        """As `milp.nearest`, with examples that still fool a model whose scores move by `tolerance`."""
        from feint.proofs import milp  # with SciPy, which other proofs should not wait for

        origin, margin = self.graph.flatten(x), 4 * tolerance + 2 * self.graph.gap
        return min(milp.nearest(replace(task, deadline=deadline), origin, margin, gap) for task in tasks)

    def _region(self, threat: Threat, x: Tensor, radii: Tensor | None) -> Box:
        return classifier.region_of(self.graph, threat, x, self._limits, radii)


def _enclosed(region: Box) -> Ball:
    if isinstance(region, Ball):
        return region
    rounding = torch.finfo(region.low.dtype).eps * (region.centre.abs() + region.reach.shape[1] * region.reach)
    return Ball(region.low, region.high, region.centre, (region.reach + rounding).norm(dim=1, keepdim=True))
