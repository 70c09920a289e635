"""The entries that a threat's mask lets change. A query spent on the others is wasted."""

import torch
from torch import Tensor

from feint.core.norms import L0
from feint.core.run import Run


def movable(run: Run) -> Tensor:
    """Shaped like one row, with 1 for the entries that may change and 0 for the rest."""
    return run.threat.confine(torch.ones_like(run.x[:1]), 0)


def movable_units(run: Run) -> Tensor:
    """The positions of the entries, or pixels, that may change under a sparse threat."""
    assert isinstance(run.threat, L0)
    return run.threat.units(movable(run))[0].amax(0).nonzero()[:, 0]
