"""The Jacobian-based saliency map attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.losses import cross_entropy
from feint.core.norms import L0
from feint.core.run import Run

_DIRECTIONS = ("both", "up", "down")


@dataclass(frozen=True)
class JSMA(Attack):
    """Change the most salient pair of entries, or pixels, until the goal is met (Papernot et al. 2016).

    `steps` is the most pairs, and `step_size` is the paper's theta: by default the whole range, as there. The
    budget stands for its limit on distortion. Deviations:

    - Saliency is taken on the probabilities (JSMA-F in Carlini and Wagner 2017). The other classes then lose
      just what the target gains, so one gradient gives the map, and the best pair is its two best entries.
    - An entry's saliency is weighted by how far it can move.
    - Each entry may go either way. `direction="up"` or `"down"` allows only one, as in the paper.
    - After a success, the last pair is tried without its weaker half.
    """

    norms = ("L0", "Pixels")
    minimal = True
    paper = "Papernot et al. 2016"

    steps: int = 1000
    step_size: float | None = None
    direction: str = "both"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction not in _DIRECTIONS:
            raise InputError(f"JSMA's direction must be one of {', '.join(_DIRECTIONS)}, not {self.direction!r}.")

    def search(self, run: Run) -> Iterator[None]:
        s, threat, (low, high) = run.state, run.threat, run.bounds
        assert isinstance(threat, L0)
        theta = self.step_size or high - low
        s.point = run.x.clone(memory_format=torch.contiguous_format)
        s.up = threat.units(high - s.point) * (self.direction != "down")
        s.down = threat.units(low - s.point) * (self.direction != "up")
        s.half, s.changed = s.point.clone(), torch.zeros_like(run.found.forward)
        for step in range(self.steps + 1):
            _, gradient = run.gradient(s.point, cross_entropy)
            met = run.found.distance.isfinite()
            if (met & run.live).any():
                run.score(s.half, where=met)
            gradient = threat.units(gradient)
            saliency, pair = (gradient * s.up).clamp_min_(gradient * s.down).sum(1).topk(min(2, gradient.shape[2]))
            run.finish(met | (s.changed >= run.eps) | (saliency[:, 0] <= 0))
            if step == self.steps:
                return

            at, point = pair[:, None].expand(-1, gradient.shape[1], -1), threat.units(s.point)
            slope, up, down, before = (values.gather(2, at) for values in (gradient, s.up, s.down, point))
            move = (up * (slope > 0) + down * (slope < 0)).clamp_(-theta, theta)
            # An entry that has moved may only go on the same way, or it could swing for ever.
            s.up.scatter_(2, at, (up - move) * (move >= 0))
            s.down.scatter_(2, at, (down - move) * (move <= 0))
            s.changed += ((before == threat.units(run.x).gather(2, at)).all(1) & (move != 0).any(1)).sum(1)
            after = (before + move).clamp_(low, high)
            s.half.copy_(s.point)
            threat.units(s.half).scatter_(2, at[..., :1], after[..., :1])
            point.scatter_(2, at, after)
            yield
