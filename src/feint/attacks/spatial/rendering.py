"""Asking the model about a transformation's parameters."""

import torch
from torch import Tensor

from feint.core.losses import Loss
from feint.core.run import Run
from feint.core.threats import Transformation


def shown(run: Run, parameters: Tensor) -> Tensor:
    """The inputs for the next query. The engine keeps `parameters` with whichever of them prove best."""
    assert isinstance(run.threat, Transformation)
    run.state.parameters = parameters
    return run.threat.render(run.x, parameters, run.bounds)


def try_all(run: Run, candidates: Tensor, gain: Loss) -> Tensor:
    """The gain of several sets of parameters a row, shaped (rows, sets, ...). A row's best may become its example."""
    assert isinstance(run.threat, Transformation)
    rows, sets = candidates.shape[:2]
    images = run.threat.render(run.x.repeat_interleave(sets, 0), candidates.flatten(0, 1), run.bounds)
    images = images.unflatten(0, (rows, sets))
    gains = run.measure(images, gain, probe=True).to(candidates)
    best, column = gains.nan_to_num(torch.inf).max(1)  # NaN goes first, for the engine to see
    at = torch.arange(rows, device=column.device), column
    run.state.parameters = candidates[at]
    run.score(images[at], where=best > run.found.gain)
    return gains
