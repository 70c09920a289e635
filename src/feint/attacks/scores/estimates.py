"""Ascent along gradients that are estimated from pairs of queries."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from feint.core.losses import Loss
from feint.core.rows import accumulate, spread
from feint.core.run import Run

Noise = Literal["normal", "signs"]


def estimate(run: Run, loss: Loss, kind: Noise, scale: Tensor, pairs: Tensor) -> Tensor:
    """Along the gradient of `loss` at `state.point`, from each row's `pairs` of opposite probes of its `scale`."""
    point, most, width = run.state.point[:, None], int(pairs.max()), max(run.width // 2, 1)
    total, scale = torch.zeros_like(run.x), spread(scale, point)
    for first in range(0, most, width):
        asked = torch.arange(first, min(first + width, most), device=point.device) < pairs[:, None]
        noise = run.random.probes(kind, asked.shape[1], *run.x.shape[1:])
        x = point.new_empty(len(run), 2, *noise.shape[1:])
        for side, sign in enumerate((1, -1)):
            torch.addcmul(point, noise, scale, value=sign, out=x[:, side])
        values = run.measure(x.clamp_(*run.bounds).flatten(1, 2), loss, where=asked.repeat(1, 2), probe=True)
        accumulate(total, noise, torch.sub(*values.chunk(2, 1)).nan_to_num_(0, 0, 0))
    return run.threat.confine(total, 0)


def ascend(
    run: Run,
    queries: int,
    probes: int,
    loss: Loss,
    kind: Noise,
    smoothing: float,
    move: Callable[[Tensor, int], Tensor],
) -> Iterator[None]:
    """Take steps that `move` makes of an estimate and the step's number. The latest loss is on `state.value`."""
    s, left = run.state, queries - 1
    s.point = run.x
    s.value = run.measure(s.point, loss)
    yield
    for step in range(1, queries):
        pairs = min(max(probes, 2), left - 1) // 2
        if pairs < 1:
            break
        left -= 2 * pairs + 1
        scale = run.x.new_full((len(run),), smoothing * (run.bounds[1] - run.bounds[0]))
        gradient = estimate(run, loss, kind, scale, run.live * pairs)
        s.point = run.project(move(gradient, step).add_(s.point))
        s.value = run.measure(s.point, loss)
        yield


def step_length(run: Run, queries: int, probes: int) -> float:
    """A quarter of the budget, or more where the steps are too few to cross the ball."""
    return run.eps * max(0.25, 2.5 / max(queries // (probes + 1), 1))
