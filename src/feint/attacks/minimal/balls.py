"""Projections for attacks whose ball has its own radius in each row."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feint.attacks.box import clipped, within
from feint.core.norms import L0, L1, Linf
from feint.core.rows import choose, length, spread
from feint.core.run import Run
from feint.core.threat import Threat

_HALVINGS = 8


def into_ball(run: Run, change: Tensor, radius: Tensor) -> Tensor:
    """An input within the bounds, and about `radius` of the clean one, near `run.x + change`. It spends `change`."""
    threat = run.threat
    if isinstance(threat, Linf):
        return within(run, change, radius)
    if isinstance(threat, L1):
        wanted = change.abs().flatten(1)
        room = clipped(run, change).abs_().flatten(1)
        zero, spare = room.new_zeros(()), torch.empty_like(room)

        def kept(cut: Tensor) -> Tensor:
            return torch.sub(wanted, cut[:, None], out=spare).clamp_(zero, room)

        cut = crossing(lambda cut: kept(cut).sum(1), radius, wanted.amax(1))
        change = kept(cut).view_as(change).copysign_(change)
    elif isinstance(threat, L0):
        inside = clipped(run, change)
        # What keeping an entry takes off the squared distance to the wanted point.
        worth = unit_sums(threat.units(change.mul_(2).sub_(inside).mul_(inside)))[:, 0]
        mask = highest(worth, radius.long().clamp(1, worth.shape[1]))
        change = threat.merge_units(threat.units(inside).mul_(mask[:, None]), change.shape)
    else:
        inside = clipped(run, change)
        change = inside.mul_(spread((radius / length(inside).clamp_min(1e-20)).clamp_(max=1), inside))
    return change.add_(run.x).clamp_(*run.bounds)


def highest(worth: Tensor, counts: Tensor) -> Tensor:
    """Overwrite `worth` with 1 at each row's `counts` highest values, and 0 elsewhere."""
    top = worth.topk(int(counts.max())).indices
    ranks = torch.arange(top.shape[1], device=top.device)
    return worth.zero_().scatter_(1, top, (ranks < counts[:, None]).to(worth.dtype))


def unit_sums(units: Tensor) -> Tensor:
    """The sum over the entries of each unit of an `L0` threat, with that axis kept."""
    return units if units.shape[1] == 1 else units.sum(1, keepdim=True)


def dual_size(threat: Threat, gradient: Tensor) -> Tensor:
    """The dual norm along the last axis: the most that a unit of distance gains. It is never zero."""
    if isinstance(threat, Linf):
        size = gradient.abs().sum(-1)
    else:
        size = gradient.abs().amax(-1) if isinstance(threat, L1 | L0) else torch.linalg.vector_norm(gradient, dim=-1)
    return size.clamp_min_(1e-20)


def crossing(falling: Callable[[Tensor], Tensor], level: Tensor, top: Tensor) -> Tensor:
    """For each row, where a function that falls to zero at `top` passes `level`: zero if it starts below."""
    low, above, below = torch.zeros_like(top), falling(torch.zeros_like(top)), torch.zeros_like(top)
    for _ in range(_HALVINGS):
        top = top / 2
        value = falling(low + top)
        over = value > level
        low, above, below = low.addcmul(top, over), value.where(over, above), below.where(over, value)
    return low.addcmul(top, ((above - level) / (above - below)).nan_to_num_(0, 0, 0).clamp_(0, 1))


def set_out(run: Run) -> Iterator[None]:
    """Put the first iterate on `state.point`: the clean input, or the boundary on the way to `state.start`."""
    s = run.state
    if not hasattr(s, "start"):
        s.point = run.x.clone()
        return
    s.point = s.start.clone()
    run.score(s.point)
    s.far = run.threat.size(s.start - run.x)
    s.near = torch.zeros_like(s.far)
    yield
    for _ in range(_HALVINGS):
        middle = (s.near + s.far) / 2
        point = into_ball(run, s.start - run.x, middle)
        met = run.goal.gain(run.score(point)) > run.threshold
        s.point, s.near, s.far = choose(met, point, s.point), s.near.where(met, middle), middle.where(met, s.far)
        yield
    del s.start, s.near, s.far
