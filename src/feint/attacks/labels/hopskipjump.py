"""The HopSkipJump attack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.labels.walk import PROBE_RADIUS, probe_scale, walk
from feint.core.attack import Attack
from feint.core.rows import accumulate, spread
from feint.core.run import Run


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """Walk along the decision boundary, estimating its normal from labels (Chen et al. 2020).

    Step t takes `probes` times the root of t probes, and rows go on until their `queries` are spent. The
    paper starts at 100 probes; 30 leave room for more steps in a budget of 1,000. A row sets out from noise
    that meets the goal or from `run.state.start`, whichever leads nearer.

    Unlike the paper's, the probes' radius is a fixed share of the distance, and the bisection is only as
    fine as that needs. The paper's radius shrinks with the input's size until float32 cannot hold it. Each
    step also follows a running mean of the estimates, not the last alone.
    """

    access = "labels"
    minimal = True
    needs_start = True
    paper = "Chen et al. 2020"

    queries: int = 10_000
    probes: int = 30

    def search(self, run: Run) -> Iterator[None]:
        return walk(run, self.queries, lambda step: round(self.probes * math.sqrt(step)), _normal)


def _normal(run: Run, probes: Tensor) -> Tensor:
    """The direction in which random probes around the iterate meet the goal more often than on average."""
    point = run.state.point[:, None]
    scale = spread(probe_scale(run, PROBE_RADIUS), point)
    of_all, of_hits = point.new_zeros(2, *run.x.shape)
    hits, most = torch.zeros_like(probes), int(probes.max())
    for first in range(0, most, run.width):
        asked = torch.arange(first, min(first + run.width, most), device=point.device) < probes[:, None]
        x = run.random.probes("normal", asked.shape[1], *run.x.shape[1:])
        met = run.decide(torch.addcmul(point, x, scale, out=x).clamp_(*run.bounds), where=asked, probe=True)
        x -= point
        accumulate(of_all, x, asked)
        accumulate(of_hits, x, met)
        hits += met.sum(1)
    # Where all probes agree, their mean is the estimate, and there is no baseline to take off.
    rate = spread(hits / probes.clamp_min(1), of_all)
    return run.threat.confine(of_hits - of_all * rate.where((rate > 0) & (rate < 1), 0.5), 0)
