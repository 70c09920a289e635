"""From cheap bounds to tight ones on one task, for as long as it is undecided."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from feint.proofs.bounds import Bounds
from feint.proofs.branching.inputs import split_inputs
from feint.proofs.branching.relus import split_relus
from feint.proofs.claim import Task, positive
from feint.proofs.reduced import Reduced
from feint.proofs.slopes import Problem

FEW_INPUTS = 12
"""Up to this many free inputs, they are split rather than the ReLUs."""


@torch.no_grad()
def prove(task: Task, branch: bool) -> str | None:
    """The name of the method that proves the claim, or None. It raises `Refuted` or `OutOfTime` on those."""
    if branch and (task.region.high > task.region.low).sum() <= FEW_INPUTS:
        return "branching" if split_inputs(task) else None
    if (problems := problems_of(task)) is None:
        return None
    method = "crown"
    for part, problem in problems:
        if problem.settle(thorough=branch):
            method = method if method == "branching" else "alpha-crown"
        elif branch and split_relus(part, problem):
            method = "branching"
        else:
            return None
    return method


def problems_of(task: Task) -> Iterable[tuple[Task, Problem]] | None:
    """Each clause that CROWN leaves open, as a task and a problem. None if they are too large, or overflow.

    The hardest comes first: if it fails, the others need no work.
    """
    bounds, claim = Bounds(task.graph, task.region, poll=task.poll), task.claim
    least = bounds.lower(claim.matrix.flatten(0, 1)[None]).view_as(claim.offset) + claim.offset
    order = least.amax(1).argsort()
    claim = claim[order[~positive(least).any(1)[order]]]
    if len(claim) == 0:
        return []
    if not least.isfinite().all() or (net := Reduced.of(bounds, claim)) is None:
        return None
    first, width = net.layers[-1][0].start, claim.offset.shape[1]
    return (
        (replace(task, claim=claim[at : at + 1]), Problem(net, slice(start, start + width), task.poll))
        for at, start in enumerate(range(first, len(net), width))
    )
