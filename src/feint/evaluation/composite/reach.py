"""On grey images a flow is a box: each pixel can take any value between the extremes within its reach."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.imaging.layout import upright
from feint.core.norms import Linf
from feint.core.precision import widened
from feint.core.random import Random
from feint.core.threat import Bounds, Region
from feint.core.threats import Flow

_BISECTIONS, _MOST_STOPS = 24, 8


def extremes(flow: Flow, x: Tensor, bounds: Bounds, stops: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Moves down and to the right, each with what it makes of `x`, shaped (rows, channels, pixels).

    Bilinear values peak on whole pixels and at the limit. Of the whole pixels it takes up to `stops` each way.
    """
    inside = math.ceil(flow.shift) - 1
    count = min(inside, stops)
    shares = {0, 1, *(round(stop * (inside + 1) / (count + 1)) / flow.shift for stop in range(1, count + 1))}
    line = x.new_tensor(sorted({sign * share for share in shares for sign in (-1, 1)}))
    for move in torch.cartesian_prod(line, line):
        field = move.repeat_interleave(x.shape[2:].numel()).expand(len(x), -1)
        yield move, flow.transform(x, field, bounds).flatten(2)


@dataclass(frozen=True)
class Reach(Linf):
    """That box, for the search of norm balls. `eps` is the whole range, and steps are shares of each side."""

    flow: Flow = Flow()  # noqa: RUF009

    def region(self, x: Tensor, bounds: Bounds) -> Region:
        wide = widened(upright(x))
        low = high = wide.flatten(2)
        for _, values in extremes(self.flow, wide, bounds, _MOST_STOPS):
            low, high = low.minimum(values), high.maximum(values)
        low, high = (end.view(x.shape).to(x).clamp(*bounds) for end in (low, high))
        return Region(x, low.minimum(x), high.maximum(x))

    def advance(self, x: Tensor, gradient: Tensor, share: float, region: Region, bounds: Bounds) -> Tensor:
        return self.project(x.addcmul(gradient.sign(), region.high - region.low, value=share / 2), region, bounds)

    def sample(self, random: Random, region: Region, bounds: Bounds, share: float = 1) -> Tensor:
        return self.noise(random, region.origin.shape[1:]).mul_(region.high - region.low).mul_(share / 2)

    def parameters(self, examples: Tensor, x: Tensor, bounds: Bounds) -> Tensor:
        """The flow that turns `x` into `examples`. Each pixel finds its value on the way to an extreme."""
        examples, x = upright(examples), upright(x).to(examples)
        way = (examples - x).sign().flatten(2)
        furthest, ends = x.flatten(2) * way, x.new_zeros(len(x), 2, way.shape[2])
        for move, values in extremes(self.flow, x, bounds, _MOST_STOPS):
            ends = move[:, None].where(values * way > furthest, ends)
            furthest = furthest.maximum(values * way)
        enough, width = torch.ones_like(way), 1.0
        for _ in range(_BISECTIONS):
            less = enough - (width := width / 2)
            past = (self.flow.transform(x, (ends * less).flatten(1), bounds) - examples).flatten(2) * way >= 0
            enough = less.where(past, enough)
        return (ends * enough).flatten(1)
