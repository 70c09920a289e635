"""Where to put a patch next."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.spatial.rendering import try_all
from feint.core.losses import Loss, margin
from feint.core.rows import unit
from feint.core.run import Run
from feint.core.threats import Patch

_LANES, _COLOUR_BITS = 8, 3
_GOLDEN = 0.618
_WEAR = 0.5
"""How much of its promise a place loses by being tried."""


class Places:
    """Starting parameters for a patch. A place is numbered along the rows of corners that fit in the image."""

    def __init__(self, run: Run, threat: Patch) -> None:
        self._run, self._threat = run, threat
        self._room = [1 if threat.at else a - b + 1 for a, b in zip(run.x.shape[2:], threat.sides, strict=True)]
        self._count, self._colours = math.prod(self._room), 2 ** min(run.x.shape[1], _COLOUR_BITS)
        run.state.fresh = run.x.new_ones(len(run), self._count)

    def scout(self, probes: int) -> Iterator[None]:
        """Try plain patches in the corner colours: evenly spread, and all of them if there are so few."""
        run, s, total = self._run, self._run.state, self._count * self._colours
        stride = next(n for n in range(int(_GOLDEN * total), 2 * total + 2) if math.gcd(n, total) == 1)
        s.picks = (run.random.integers(total, 1) + stride * torch.arange(min(probes, total)).to(run.x.device)) % total
        s.gains = run.x.new_zeros(s.picks.shape)
        for first in range(0, s.picks.shape[1], _LANES):
            part = slice(first, first + _LANES)
            s.gains[:, part] = try_all(run, self._plain(s.picks[:, part]), margin)
            yield
        # By rank, so that wear means the same whatever the scale of the scores.
        s.gains = 1 / (1 + s.gains.argsort(dim=1, descending=True, stable=True).argsort(1)).to(s.gains).sqrt()

    def scouted(self) -> Tensor:
        """The best plain patch that is not near earlier ones."""
        s = self._run.state
        best = (s.gains * s.fresh.gather(1, s.picks % self._count)).argmax(1, keepdim=True)
        s.gains.scatter_(1, best, 0)
        pick = s.picks.gather(1, best)
        self._wear(pick[:, 0] % self._count)
        return self._plain(pick)[:, 0]

    def promising(self, loss: Loss, noise: float = 1) -> Tensor:
        """A patch where the clean gradient promises most among the fresh places, with values on the way there.

        With no `noise` it is the best patch on a linear model.
        """
        run, x = self._run, self._run.x
        _, gradient = run.gradient(x, loss, probe=True)
        ends = x.new_tensor(run.bounds)[(gradient > 0).long()]
        worth = unit((ends - x) * gradient).sum(1, keepdim=True)
        promise = functional.conv2d(worth, self._threat.mask(x.device).to(x)[None, None]).flatten(1)[:, : self._count]
        # The noise settles ties, as where the gradient is zero.
        luck = 1 + 0.3 * noise * run.random.uniform(self._count)
        place = ((promise + 1e-6) * run.state.fresh * luck).argmax(1)
        self._wear(place)
        corners = self._corners(place)
        values = self._cut(ends.lerp(x, noise * run.random.uniform(*x.shape[1:]).abs_()), corners)
        return self._packed(corners, _largest(noise * run.random.uniform()), values)

    def nudged(self) -> Tensor:
        """The best patch so far, with its window moved a little and noise on its values."""
        run, threat, best = self._run, self._threat, self._run.found.parameters
        reach = run.x.new_tensor(threat.sides).div(3).clamp_min(1) + 0.5
        corners = threat.corners(run.x, best[:, :2] + reach * run.random.uniform(2)).to(best)
        values = best[:, threat.placing :] if threat.posed else self._cut(run.found.x, corners)
        values = values.add(run.random.uniform(values.shape[1]), alpha=0.5 * (run.bounds[1] - run.bounds[0]))
        pose = best[:, 2:4].add(run.random.uniform(2), alpha=0.4).clamp_(-1, 1)
        return self._packed(corners, pose, values.clamp_(*run.bounds))

    def _packed(self, corners: Tensor, pose: Tensor, values: Tensor) -> Tensor:
        return torch.cat([corners, *[pose.to(values)] * self._threat.posed, values], -1)

    def _corners(self, places: Tensor) -> Tensor:
        return torch.stack([places // self._room[1], places % self._room[1]], -1).to(self._run.x)

    def _plain(self, picks: Tensor) -> Tensor:
        x = self._run.x
        bits = (picks // self._count)[..., None] >> torch.arange(x.shape[1], device=x.device) % _COLOUR_BITS
        values = x.new_tensor(self._run.bounds)[bits % 2].repeat_interleave(math.prod(self._threat.sides), -1)
        return self._packed(self._corners(picks % self._count), _largest(picks * _GOLDEN**2 % 1 * 2 - 1), values)

    def _wear(self, places: Tensor) -> None:
        rows, columns = (
            (1 - (torch.arange(count, device=places.device) - corner[:, None]).abs() / side).clamp_min(0)
            for count, corner, side in zip(self._room, self._corners(places).T, self._threat.sides, strict=True)
        )
        self._run.state.fresh *= 1 - _WEAR * (rows[:, :, None] * columns[:, None]).flatten(1)

    def _cut(self, images: Tensor, corners: Tensor) -> Tensor:
        """What `images` show in the patch's window at these corners."""
        return images.flatten(2).gather(2, self._threat.covered(images, corners)).flatten(1)


def _largest(turns: Tensor) -> Tensor:
    """Poses with these turns, at the scale that covers most."""
    return torch.stack([turns, torch.ones_like(turns)], -1)
