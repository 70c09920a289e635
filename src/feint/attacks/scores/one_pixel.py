"""The one-pixel attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.movable import movable_units
from feint.core.attack import Attack
from feint.core.imaging.layout import upright_shape
from feint.core.losses import LOSSES
from feint.core.norms import L0
from feint.core.run import Run

_MOVED, _FRESH = 0.2, 0.5
"""The share of a child's pixels that change, and the share of those that are drawn afresh."""
_LEAST_GENERATIONS = 50


@dataclass(frozen=True)
class OnePixel(Attack):
    """Differential evolution of the places and colours of `eps` pixels (Su et al. 2019).

    The defaults are the paper's: 100 generations of 400. There a child is any member plus half the difference
    of two others, which stalls with many pixels. Here it is a member of the better half, with a fifth of its
    pixels moved by the whole difference or drawn afresh. The `population` shrinks where `queries` would allow
    fewer than 50 generations, and a place that leaves the input comes back at the far edge.
    """

    access = "scores"
    norms = ("L0", "Pixels")
    paper = "Su et al. 2019"

    queries: int = 40_100
    population: int = 400
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        s, loss, canvas = run.state, LOSSES[self.loss], _Canvas(run)
        size = min(self.population, max(self.queries // _LEAST_GENERATIONS, 4), max(self.queries - 1, 1))
        s.genes = canvas.draw(size)
        if self.queries == 1:
            run.score(canvas.paint(s.genes)[:, 0])
        s.values = run.x.new_full((len(run), size), -torch.inf)
        for generation in range(self.queries // (size + 1)):
            children = _breed(run, canvas) if generation else s.genes
            parts = [run.measure(canvas.paint(part), loss, probe=True) for part in children.split(run.width, 1)]
            # NaN counts as best, so that the engine gets to see it.
            values, best = torch.cat(parts, 1).to(s.values.dtype).nan_to_num_(torch.inf), s.values.amax(1)
            s.genes = children.where((values >= s.values)[..., None, None], s.genes)
            s.values = s.values.maximum(values)
            top, fittest = s.values.max(1)
            rows = torch.arange(len(run), device=fittest.device)
            run.score(canvas.paint(s.genes[rows, fittest, None])[:, 0], where=top > best)
            yield


def _breed(run: Run, canvas: _Canvas) -> Tensor:
    genes, random = run.state.genes, run.random
    _, size, pixels, _ = genes.shape
    rows = torch.arange(len(run), device=genes.device)[:, None]
    fittest = run.state.values.topk((size + 1) // 2).indices
    base = genes[rows, fittest.gather(1, random.integers(fittest.shape[1], size))]
    difference = genes[rows, random.integers(size, size)] - genes[rows, random.integers(size, size)]
    # Moving every pixel at once would lose what the base has found.
    draws = random.fractions(size, pixels, 1)
    moves = draws <= draws.amin(2, keepdim=True).clamp_min_(_MOVED)
    fresh = random.fractions(size, pixels, 1) < _FRESH  # or the members soon share all their places
    children = canvas.draw(size).where(fresh, base + difference).where(moves, base)
    children[..., : len(canvas.sides)] %= 1
    return children.clamp_(0, 1)


class _Canvas:
    """Turns genes into inputs. A pixel's genes run from 0 to 1: its place along each axis, then its channels."""

    def __init__(self, run: Run) -> None:
        assert isinstance(run.threat, L0)
        self._run, self._threat = run, run.threat
        _, self.channels, units = run.threat.units(run.x).shape
        self._free = movable_units(run)
        self.pixels = min(round(run.eps), len(self._free))
        # What a mask leaves has no shape of its own, so it counts as one line.
        shape = upright_shape(run.x.shape[1:]) if run.x.ndim == 4 and self.channels > 1 else run.x.shape[1:]
        shape = shape[int(self.channels > 1) :] if len(self._free) == units else self._free.shape
        grid = torch.empty(shape, device="meta")
        self.sides, self._strides = (torch.tensor(v, device=run.x.device) for v in (grid.shape, grid.stride()))

    def draw(self, members: int) -> Tensor:
        """Uniform places, and colours that are normal around the middle and cut at the bounds."""
        places = self._run.random.fractions(members, self.pixels, len(self.sides))
        colours = self._run.random.normal(members, self.pixels, self.channels)
        return torch.cat([places, colours.add_(1).div_(2).clamp_(0, 1)], 3)

    def paint(self, genes: Tensor) -> Tensor:
        """Inputs shaped (rows, members, ...) for genes shaped (rows, members, pixels, genes)."""
        x, (low, high) = self._run.x, self._run.bounds
        places, colours = genes.split([len(self.sides), self.channels], 3)
        at = self._free[((places * self.sides).long().minimum(self.sides - 1) * self._strides).sum(3)]
        colours = (low + (high - low) * colours.transpose(2, 3)).clamp_(low, high)
        colours = self._threat.on_grid(colours, colours, (low, high))
        copies = self._threat.units(x)[:, None].repeat(1, genes.shape[1], 1, 1)
        copies = copies.scatter_(3, at[:, :, None].expand_as(colours), colours).flatten(0, 1)
        return self._threat.merge_units(copies, (len(copies), *x.shape[1:])).unflatten(0, genes.shape[:2])
