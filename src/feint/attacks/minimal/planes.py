"""The shortest step to a hyperplane that stays within the bounds, found with no sort."""

import torch
from torch import Tensor

from feint.core.norms import L1, Linf
from feint.core.threat import Bounds, Threat

_SECANTS = 5
_FIRST_ENTRIES = 12
_TINY = 1e-30


def to_plane(threat: Threat, point: Tensor, normal: Tensor, gap: Tensor, bounds: Bounds) -> Tensor:
    """For flat rows, the shortest step whose product with `normal` is `gap`, or the most that the bounds allow."""
    way = normal.sign().mul_(gap.sign()[:, None])
    middle, half = (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 2
    room = (middle - point).mul_(way).add_(half).clamp_min_(0)
    slope = normal.abs().mul_(room.sign())
    if isinstance(threat, L1):
        return _steepest_first(slope, room, gap.abs()).mul_(way)

    # Entries move at their own speeds until the bounds stop them. What they gain is concave in time, so
    # secants approach the time that closes the gap from below.
    speed = slope.new_ones(()) if isinstance(threat, Linf) else slope
    gap, spare = gap.abs(), torch.empty_like(slope)

    def moved(time: Tensor) -> Tensor:
        if isinstance(threat, Linf):
            return torch.minimum(room, time[:, None], out=spare)
        return torch.mul(speed, time[:, None], out=spare).clamp_max_(room)

    rate, time, gained = torch.mul(slope, speed, out=spare).sum(1), torch.zeros_like(gap), torch.zeros_like(gap)
    for _ in range(_SECANTS):
        stride = ((gap - gained) / rate).nan_to_num_(0, 0, 0).clamp_(0, 1 / _TINY)
        time = time + stride
        before, gained = gained, moved(time).mul_(slope).sum(1)
        # Once the gap is closed, the next secant would be all rounding.
        rate = ((gained - before) / stride).where(gap - gained > 1e-5 * gap, torch.inf)
    return moved(time + ((gap - gained) / rate).nan_to_num_(0, 0, 0).clamp_(0, 1 / _TINY)).mul_(way)


def _steepest_first(slope: Tensor, room: Tensor, gap: Tensor) -> Tensor:
    """Use up the room of one entry after another. Few are needed, so only those are ranked."""
    count = min(_FIRST_ENTRIES, slope.shape[1])
    step, rows = torch.zeros_like(slope), torch.arange(len(slope), device=slope.device)
    while True:
        steepest, at = slope.topk(count)
        most = room.gather(1, at)
        gains = steepest * most
        total = gains.cumsum(1)
        left = gap[:, None] - (total - gains)
        step[rows[:, None], at] = (left / steepest).where(steepest > 0, 0).clamp_min_(0).minimum(most)
        short = (total[:, -1] < gap) & (steepest[:, -1] > 0)
        if count == slope.shape[1] or not short.any():
            return step
        rows, slope, room, gap = rows[short], slope[short], room[short], gap[short]
        count = min(4 * count, slope.shape[1])
