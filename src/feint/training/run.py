"""A whole run: epochs, validation, checkpoints and the best weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from feint.core.errors import InputError
from feint.io.models.trained import WEIGHTS
from feint.training.folder import Folder, Weights
from feint.training.history import Epoch, History
from feint.training.loop import Loop, Setup

Validate = Callable[[nn.Module], np.ndarray]
"""For this process's share of the validation split: the samples right when clean, robust, certified, and in all."""


def run(
    loop: Loop, setup: Setup, history: History, validate: Validate, folder: Folder | None, log: Callable[[str], None]
) -> Weights:
    """Run the epochs that are left, and return the best weights."""
    team, method, best = setup.team, loop.method, None
    if folder is not None and setup.resumed:
        best = folder.restore(loop, history)
        team.lead(lambda: folder.publish(history, best))
        log(f"Resuming after epoch {len(history.epochs)} of {loop.epochs}.")
    for number in range(len(history.epochs) + 1, loop.epochs + 1):
        stage = f"Epoch {number} of {loop.epochs}"
        try:
            loss = loop.epoch(stage)
        except InputError as error:
            if folder is None or best is None:
                raise
            kept = f"The checkpoint of epoch {number - 1} stays, and the best weights are in {folder.path / WEIGHTS}."
            raise InputError(f"{error}\n{kept}") from None
        setup.progress(f"{stage}: validating", number / loop.epochs)
        net = method.kept(loop.net)
        counts = torch.tensor(validate(net), dtype=torch.float32, device=loop.model.device)
        team.add_up([counts])
        *tallies, samples = counts.tolist()
        clean, robust, certified = (tally / samples for tally in tallies)
        certified = certified if any(member.certifies for member in method.members) else None
        settled = number == loop.epochs or method.settled(number / loop.epochs)
        history.epochs.append(epoch := Epoch(number, loss, clean, robust, settled, certified))
        if history.best is epoch:
            best = {name: tensor.to("cpu", copy=True) for name, tensor in net.state_dict().items()}
        if folder is not None:
            team.lead(lambda best=best: folder.save(loop, history, best))  # type: ignore[misc]
        log(f"{stage}: {epoch.line(bool(setup.threat.eps))}")
    assert best is not None
    return best
