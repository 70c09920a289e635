"""Patches and flows from scores alone, by random search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.spatial.places import Places
from feint.attacks.spatial.rendering import shown
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.rows import choose
from feint.core.run import Run
from feint.core.threats import Patch

_SCOUTING, _MOVE_EVERY = 0.15, 4


@dataclass(frozen=True)
class PatchRS(Attack):
    """Paints a random square of the patch in a corner colour, or moves the patch, and keeps what does no worse.

    From Croce et al. 2022, with their one move in four. Squares and moves shrink. Unlike the paper, it first
    spends some queries on plain patches all over the image. The `restarts` share the rest, each from another of the
    best places.
    """

    access = "scores"
    norms = ("Patch",)
    paper = "Croce et al. 2022"

    queries: int = 5000
    restarts: int = 8

    def search(self, run: Run) -> Iterator[None]:
        threat, (channels, *sides) = run.threat, run.x.shape[1:]
        assert isinstance(threat, Patch)
        room = run.x.new_tensor(sides) - run.x.new_tensor(threat.sides)

        def propose(point: Tensor, step: int, left: float) -> Tensor:
            corners, pose, values = point.tensor_split([2, threat.placing], 1)
            if (threat.at is None or threat.posed) and step % _MOVE_EVERY == 0:
                reach = (0.5 * left**3 * room).clamp_min(1.4)
                corners = (corners + run.random.uniform(2) * reach).round().clamp_min(0).minimum(room)
                pose = pose.add(run.random.uniform(2)[:, : pose.shape[1]], alpha=0.1 + left / 2).clamp_(-1, 1)
            else:
                colours = run.x.new_tensor(run.bounds)[run.random.integers(2, channels, 1)]
                square = _square(run, *threat.sides, 0.6 * left**2)
                values = colours.where(square, values.unflatten(1, (channels, -1))).flatten(1)
            return torch.cat([corners, pose, values], 1)

        if hasattr(run.state, "start"):
            yield from _wander(run, vars(run.state).pop("start"), propose, self.queries)
            return
        places, probes = Places(run, threat), max(1, int(_SCOUTING * self.queries))
        yield from places.scout(probes)
        # Scouting asks again about the best of every few probes.
        if each := max(self.queries - 1 - probes * 5 // 4, 0) // self.restarts:
            for _ in range(self.restarts):
                yield from _wander(run, places.scouted(), propose, each)


@dataclass(frozen=True)
class FlowRS(Attack):
    """Gives a random square of the image one extreme flow, and keeps what does no worse. The squares shrink.

    This is feint's own: the Square attack's search on a flow field.
    """

    access = "scores"
    norms = ("Flow",)
    paper = "after Andriushchenko et al. 2020"

    queries: int = 5000

    def search(self, run: Run) -> Iterator[None]:
        s, (height, width) = run.state, run.x.shape[2:]

        def moves() -> Tensor:
            return (run.random.integers(5, 2, 1) - 2).clamp(-1, 1).to(run.x)

        def propose(point: Tensor, step: int, left: float) -> Tensor:
            square = _square(run, height, width, 0.06 + 0.3 * left**6)
            return moves().where(square, point.unflatten(1, (2, -1))).flatten(1)

        start = vars(s).pop("start") if hasattr(s, "start") else moves().expand(-1, -1, height * width).flatten(1)
        yield from _wander(run, start, propose, self.queries)


def _wander(run: Run, start: Tensor, propose: Callable[[Tensor, int, float], Tensor], queries: int) -> Iterator[None]:
    """`propose` takes the best point, the step, and the share of the queries that is left."""
    s = run.state
    s.point, s.gain = start, run.measure(shown(run, start), margin)
    yield
    for step in range(1, queries):
        point = propose(s.point, step, 1 - step / queries)
        gain = run.measure(shown(run, point), margin)
        s.point, s.gain = choose(gain >= s.gain, point, s.point), s.gain.fmax(gain)
        yield


def _square(run: Run, height: int, width: int, share: float) -> Tensor:
    """A mask of one random square a row, shaped (rows, 1, height * width), with `share` of each side."""
    lines = []
    for side in (height, width):
        length = max(1, round(share * side))
        offsets = torch.arange(side, device=run.x.device) - run.random.integers(side - length + 1, 1)
        lines.append((offsets >= 0) & (offsets < length))
    return (lines[0][:, :, None] & lines[1][:, None]).flatten(1)[:, None]
