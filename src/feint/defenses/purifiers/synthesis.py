"""Analysis by synthesis."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from feint.attacks import Boundary, HopSkipJump
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.threat import Threat
from feint.defenses.base import Seen
from feint.defenses.fitted.base import Fitted
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.purifiers.latent import Generators, descend
from feint.defenses.settings import whole
from feint.defenses.stack import Classifier
from feint.twin.sealed import sealed

_CANDIDATES = 512
_PRIOR = 0.02  # the paper's weight of 1, over the total variance of MNIST
_STEP_SIZE = 0.25
_RIVALS, _QUERIES = 3, 1000


class AnalysisBySynthesis(Fitted):
    """Answer with the class whose own generator explains the input best (Schott et al. 2019).

    It replaces the classifier's answer. Each class has a variational autoencoder with the paper's `latent` size,
    and its score is the best evidence bound over the codes. The paper tries 8,000 codes and takes 50 steps; this
    tries 512 fixed ones and takes `steps`. The decoders are dense, `width` wide, and the scores are not rescaled.

    At the best codes the gradient of a margin is the difference of two classes' reconstructions, so the gradient
    search is the paper's latent descent. `evaluate` also starts it from rivals' reconstructions, and then runs
    Boundary in L2 or HopSkipJump in Linf.
    """

    paper = "Schott et al. 2019"
    needs_threat = False
    any_model = True

    codes: Tensor
    hidden: Tensor
    costs: Tensor
    gram: Tensor

    def __init__(self, latent: int = 8, steps: int = 10, width: int = 64) -> None:
        super().__init__()
        self.latent, self.steps = whole(self, "latent", latent, 1), whole(self, "steps", steps, 1)
        self.width = whole(self, "width", width, 1)

    def answer(self, seen: Seen) -> Tensor:
        if seen.scores.shape[1] != self.facts["classes"]:
            raise InputError(
                f"{self.name} was fitted on {self.facts['classes']} classes, and the model has "
                f"{seen.scores.shape[1]}. Fit it for this one."
            )
        return sealed(seen.passed, self._scores)

    def propose(self, x: Tensor, goal: Goal, threat: Threat, model: Classifier) -> Iterator[Tensor]:
        """The input as each of the likeliest rivals rebuilds it."""
        with torch.no_grad():
            leads, rebuilt = goal.leads(self._scores(x)), self.generators(self._explain(x.flatten(1).float()))
        rivals = goal.classes[:, None] if goal.targeted else leads.topk(min(_RIVALS, len(rebuilt) - 1)).indices
        for rival in rivals.T:
            yield rebuilt[rival, torch.arange(len(x), device=x.device)].view(x.shape).clamp(0, 1).to(x)

    def attacks(self, threat: Threat) -> Sequence[Attack]:
        return [kind(_QUERIES) for kind in (Boundary, HopSkipJump) if threat.norm in kind.norms][:1]

    def _scores(self, x: Tensor) -> Tensor:
        flat, last = x.flatten(1).float(), self.generators.last
        code = self._explain(flat)
        # The best code is held fixed, which by Danskin's theorem gives the true gradient.
        cost = self._cost(code, self._overlap(flat)) - 2 * last.bias[:, 0] @ flat.T + last.bias.square().sum(2)
        return -(cost + flat.square().sum(1)).T / self.facts["prior"]

    def _explain(self, flat: Tensor) -> Tensor:
        """The best code of each class, shaped (classes, rows, latent)."""
        with torch.inference_mode(False), torch.no_grad():
            overlap = self._overlap(flat.clone())
            start = torch.baddbmm(self.costs[:, None], overlap, self.hidden.mT, alpha=-2).argmin(2)
            return descend(lambda code: self._cost(code, overlap), self.codes[start], self.steps, _STEP_SIZE)

    def _overlap(self, flat: Tensor) -> Tensor:
        """All that the cost of a code needs of the input, so that a step costs the same for any size of input."""
        last = self.generators.last
        return flat @ last.weight.mT - last.bias @ last.weight.mT

    def _cost(self, code: Tensor, overlap: Tensor | float) -> Tensor:
        """The squared error plus the weighted KL divergence, less what does not depend on the code."""
        hidden = self.generators.body(code)
        return (hidden * (hidden @ self.gram - 2 * overlap)).sum(2) + self.facts["prior"] / 2 * code.square().sum(2)

    def _build(self) -> None:
        self.generators = Generators(self.facts["classes"], self.latent, self.width, math.prod(self.facts["shape"]))

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        self._build()
        labels = lesson.data.labels
        if labels is None:
            labels = np.concatenate([y.cpu().numpy() for _, y, _ in lesson.during(0, 0).batches("Labelling")])
        if len(absent := np.setdiff1d(np.arange(lesson.classes), labels)):
            raise InputError(f"{self.name} needs samples of every class, and the data has none of class {absent[0]}.")
        self.facts["prior"] = self.generators.to(lesson.model.device).learn(lesson, _PRIOR)
        weight = self.generators.requires_grad_(False).last.weight
        self._keep({"codes": torch.randn(_CANDIDATES, self.latent).to(weight), "gram": weight @ weight.mT})
        codes = self.codes.expand(lesson.classes, -1, -1)
        self._keep({"hidden": self.generators.body(codes), "costs": self._cost(codes, 0)})
