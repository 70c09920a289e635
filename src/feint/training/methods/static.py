"""Ensemble adversarial training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from feint.core.errors import InputError
from feint.training.adversarial import FGSM, Plain
from feint.training.batch import Batch
from feint.training.copies import copied
from feint.training.method import Course
from feint.training.methods.batches import chance
from feint.training.methods.committee import redrawn
from feint.training.methods.companions import Companions
from feint.training.methods.settings import listed


@dataclass(eq=False)
class EnsembleAdversarial(FGSM):
    """Train on FGSM's examples from the model itself or from a static one, drawn at each step (Tramèr et al. 2018).

    It resists examples that transfer from other models, and not an attacker who has this one. `models` is a list
    of modules or of names, or names with commas between them. With none, `feint.train` first trains `count` copies
    of the model, from different starts, for a quarter of the epochs. The paper's differ in architecture too.
    """

    paper = "Tramèr et al. 2018"

    fraction: float = 0.5
    models: Any = None
    count: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("count", 1, whole=True)
        self._given = listed(self.models)
        self._static = Companions(self._given) if self._given else None

    def start(self, course: Course) -> None:
        if self._given:
            self._static = Companions(self._given)
            self._static.learners(course.sample(8))
            return
        # The first keeps its start, which may be a pretrained one.
        net = course.learner.net
        nets = [copied(net), *(redrawn(net, seed) for seed in range(1, self.count))]
        for other in nets:
            course.fit(other, Plain(), max(course.epochs // 4, 1))
        self._static = Companions(nets)

    def examples(self, batch: Batch) -> Tensor:
        if self._static is None:
            raise InputError("In your own loop, EnsembleAdversarial needs trained models: give models=[one, another].")
        sources = [batch.learner, *self._static.learners(batch)]
        return super().examples(replace(batch, learner=sources[chance(batch).integers(len(sources))]))

    def state(self) -> dict[str, Tensor]:
        return {} if self._given or self._static is None else self._static.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if not self._given and self._static is not None:
            self._static.restore(state)
