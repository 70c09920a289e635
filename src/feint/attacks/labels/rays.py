"""The RayS attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.box import within
from feint.attacks.labels.walk import ask, set_out
from feint.attacks.movable import movable
from feint.core.attack import Attack
from feint.core.rows import assign
from feint.core.run import Run

_GAIN, _COARSEST, _FINEST = 0.25, 0.02, 1e-5
"""A flip must shorten the radius by `_GAIN` times its block's share of the input, within these limits."""
_FIRST_RAYS = (1, 2, 4, 8)


@dataclass(frozen=True)
class RayS(Attack):
    """Flip ever smaller blocks of a sign vector, keeping those that bring the boundary nearer (Chen and Gu 2020).

    It sets out from the first of a few coarse rays that meets the goal. Where none does, as with most targets,
    it takes noise or `run.state.start`, and cuts that change to the radius.

    Unlike the paper's, the bisection gallops down from the last radius, and is finer the smaller the blocks.
    """

    access = "labels"
    norms = ("Linf",)
    minimal = True
    needs_start = True
    paper = "Chen and Gu 2020"

    queries: int = 10_000

    def search(self, run: Run) -> Iterator[None]:
        s, reach, entries = run.state, run.bounds[1] - run.bounds[0], run.x.shape[1:].numel()
        # Blocks share out the entries that may change. These are where each starts, and where the last ends.
        starts = torch.cat([movable(run).flatten(), run.x.new_ones(1)]).nonzero()[:, 0]
        free = len(starts) - 1
        yield from set_out(run, self.queries, _coarse_rays(run, free))
        change = (vars(s).pop("point") - run.x).flatten(1)
        s.radius = run.threat.size(change)
        # An entry that has not moved leans to the nearer bound, so that its first flip has room.
        s.ray = change.where(change != 0, (run.x.flatten(1) - sum(run.bounds) / 2) * 1e-12)
        s.stride = torch.full_like(s.radius, 0.5)  # the share by which a row's radius shrinks next
        s.growing = run.live.clone()
        s.blocks, s.block = torch.ones_like(s.left), torch.zeros_like(s.left)
        zeros_then_ones = (torch.arange(2 * entries, device=run.x.device) >= entries).to(run.x.dtype)
        ones_last = zeros_then_ones.unfold(0, entries, 1)
        for _ in range(self.queries):
            precision = (_GAIN / s.blocks).clamp_(_FINEST, _COARSEST)
            flipping = s.stride < precision
            first, s.block = s.block, s.block + flipping
            ends = (starts.index_select(0, at * free // s.blocks) for at in (first, s.block))
            after, beyond = (ones_last.index_select(0, entries - end) for end in ends)
            ray = s.ray.addcmul(after.sub_(beyond), s.ray.sign(), value=-2 * reach).clamp_(-reach, reach)
            stride = s.stride.maximum(precision)
            radius = s.radius * (1 - stride)
            met = ask(run, within(run, ray.view_as(run.x), radius), run.live, probe=False)
            assign(s.ray, met & flipping, ray)
            s.radius = radius.where(met, s.radius)
            s.growing = met & (flipping | s.growing)
            s.stride = (4 * stride).clamp_max_(0.5).where(s.growing, s.stride / 2)
            spent = s.block == s.blocks
            finer = (2 * s.blocks).clamp_max_(free).where(s.blocks < free, 1)
            s.blocks, s.block = finer.where(spent, s.blocks), s.block.masked_fill(spent, 0)
            run.finish(s.left == 0)
            yield


def _coarse_rays(run: Run, free: int) -> Iterator[Tensor]:
    """Corners of the input space that go up and down in a few long blocks."""
    ranks, (low, high) = movable(run).flatten().long().cumsum(0) - 1, run.bounds
    for blocks in _FIRST_RAYS:
        even = (ranks * blocks // free % 2 == 0).view(run.x.shape[1:])
        for up in (even, ~even):
            yield torch.full_like(run.x, low).masked_fill_(up, high)
