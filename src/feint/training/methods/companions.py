"""Models that help to train another, and stay as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.io.models import load_model
from feint.training.batch import Batch
from feint.training.copies import copied
from feint.training.learner import Learner
from feint.training.method import under


class Companions:
    """Frozen copies of `models`. A module gets the inputs that the trained one gets; any other model, its own way."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models = list(models)
        self._learners: list[Learner] = []

    def learners(self, batch: Batch) -> list[Learner]:
        if not self._learners:
            with torch.inference_mode(False):
                self._learners = [_study(model, batch) for model in self._models]
        return self._learners

    def state(self) -> dict[str, Tensor]:
        return self._modules().state_dict()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for at, module in enumerate(self._modules()):
            module.load_state_dict(under(f"{at}.", state))
        self._learners = []

    def _modules(self) -> nn.ModuleList:
        return nn.ModuleList(model for model in self._models if isinstance(model, nn.Module))


def _study(model: Any, batch: Batch) -> Learner:
    x, own = batch.x[:8].detach().clone(), batch.learner.model
    if isinstance(model, nn.Module):
        learner = batch.learner.using(copied(model).to(x.device).requires_grad_(False))
    else:
        learner = Learner(load_model(model, bounds=own.bounds).bind(x, device=x.device), x, batch.threat)
    if learner.model.classes != own.classes:
        raise InputError(
            f"A helping model has {learner.model.classes} classes, and the one in training has {own.classes}. "
            "Give one that was trained for the same task."
        )
    return learner
