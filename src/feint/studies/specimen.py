"""A model under study, and the questions that studies put to it directly."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from feint.attacks.transfer.surrogates import Surrogate
from feint.core.goal import Goal
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.norms import Linf
from feint.core.precision import widened
from feint.io.layout import precede
from feint.twin import Views


@dataclass(eq=False)
class Specimen:
    """It takes and gives tensors on the CPU, wherever the model is."""

    name: str
    model: Model
    head: Tensor
    """A few samples."""
    seed: int

    def peer(self, name: str, spec: Any) -> Self:
        """Any form of model, behind whatever makes it take the inputs of this one."""
        surrogate = Surrogate.load(spec, self.model, self.head)
        model, adapter = surrogate.model, surrogate.adapter
        if model.bounds != self.model.bounds or not torch.equal(adapter(self.head), self.head):
            net = precede(lambda x: surrogate.model.normalise(adapter(x)), model.net)
            model = Model(net, bounds=self.model.bounds, reject=model.reject)
            model = model.bind(self.head[:2], self.model.classes, self.model.device)
        return type(self)(name, model, self.head, self.seed)

    @cached_property
    def views(self) -> Views:
        with self.model.borrowed(self.seed):
            return Views(self.model, self.head, Linf())

    @property
    def has_gradients(self) -> bool:
        return self.views.access == "gradients"

    def judge(self, x: Tensor, labels: Tensor | None = None) -> Ledger:
        """The verdicts of the user's own model on `x`, over fresh draws if it is random."""
        views, x = self.views, x.to(self.model.device, self.head.dtype)
        with self.model.borrowed(self.seed):
            return Ledger(views.exact, [Linf(0)], x, None if labels is None else labels.numpy(), random=views.random)

    def holds(self, x: Tensor, labels: Tensor) -> Tensor:
        """For each row, the share of draws on which it is not fooled. NaN fools it, and a rejection does not."""
        ledger = self.judge(x, labels)
        return (ledger.held[:, 0] * ~ledger.error).cpu()

    def gradient(self, x: Tensor, labels: Tensor) -> Tensor:
        """The direction in which each label's margin falls fastest, seen through any masking."""
        views, goal = self.views, Goal(labels.to(self.model.device), reject=self.model.reject)
        with self.model.borrowed(self.seed):
            _, gradient = views.precise.gradient(widened(x).to(self.model.device), lambda s, rows: goal[rows].gain(s))
        return gradient.nan_to_num(0, 0, 0).cpu()
