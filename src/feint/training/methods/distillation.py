"""Defensive distillation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.modes import evaluating
from feint.training.batch import Batch
from feint.training.copies import copied
from feint.training.method import Course, Inner, Method, Stage
from feint.training.methods.companions import Companions


@dataclass(eq=False)
class _Tempered(Method):
    """Cross-entropy of the logits over `temperature`."""

    stage = Stage.OBJECTIVE
    roles = ("objective",)

    temperature: float = 100.0

    def targets(self, batch: Batch) -> Tensor:
        return batch.y

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        return functional.cross_entropy(batch.logits / self.temperature, self.targets(batch))


@dataclass(eq=False)
class Distillation(_Tempered):
    """Learn a teacher's probabilities at a high `temperature`, and answer at 1 (Papernot et al. 2016).

    It gives no robustness: the logits grow until the gradient of the cross-entropy rounds to zero, which stops
    only naive attacks (Carlini and Wagner 2016). `teacher` is a module or a model's name, trained at the same
    temperature. With none, `feint.train` first trains a copy of the model for as many epochs; in your own loop the
    loss is then the teacher's, on the labels.
    """

    paper = "Papernot et al. 2016"

    teacher: Any = None

    def __post_init__(self) -> None:
        self.require("temperature", 1e-3)
        self._teacher = None if self.teacher is None else Companions([self.teacher])

    def start(self, course: Course) -> None:
        if self.teacher is not None:
            self._teacher = Companions([self.teacher])
            self._teacher.learners(course.sample(8))
            return
        teacher = copied(course.learner.net)
        course.fit(teacher, _Tempered(self.temperature), course.epochs)
        self._teacher = Companions([teacher])

    def targets(self, batch: Batch) -> Tensor:
        if self._teacher is None:
            return batch.y
        (teacher,) = self._teacher.learners(batch)
        with torch.no_grad(), evaluating(teacher.model.net):
            return (teacher(batch.x) / self.temperature).softmax(1)

    def state(self) -> dict[str, Tensor]:
        return self._teacher.state() if self.teacher is None and self._teacher else {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if self.teacher is None and self._teacher:
            self._teacher.restore(state)
