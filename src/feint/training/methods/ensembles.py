"""Ensembles, and penalties that make their members differ."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core import losses
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.random import Random, derive
from feint.training.batch import Batch, select
from feint.training.learner import Learner, are_probabilities
from feint.training.method import Inner, Method, Stage, under
from feint.training.methods.batches import noisy, slope, tracked, with_inputs
from feint.training.methods.committee import Committee, redrawn
from feint.training.methods.settings import check_flags

_POISSON = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 9)]))
_JITTER = 1e-4  # keeps the determinant above zero while the members still agree


@dataclass(eq=False)
class Ensemble(Method):
    """A `Committee` of `count` copies of the model, each from its own random start (Strauss et al. 2018).

    With `bagging` each learns from its own resample of the data: a sample counts a Poisson number of times, which
    needs no pass over the data. With `noise`, a share of the range, each gets its own Gaussian noise. With `joint`
    the loss is that of the mean answer, which beside `PGD` is the method of Grefenstette et al. 2018. For a
    `pretrained` model, only the last layer starts afresh.
    """

    paper = "Strauss et al. 2018"
    stage = Stage.WEIGHTS
    roles = ("ensemble",)

    count: int = 3
    bagging: bool = False
    noise: float = 0.0
    joint: bool = False
    pretrained: bool = False

    def __post_init__(self) -> None:
        self.require("count", 2, whole=True)
        self.require("noise")
        check_flags(self, "bagging", "joint", "pretrained")
        if self.joint and (self.bagging or self.noise):
            raise InputError("Members that are trained jointly share their inputs. Leave out bagging and noise.")
        self._learners: list[Learner] = []

    @property
    def clips(self) -> bool:  # type: ignore[override]
        return self.noise > 0

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        if isinstance(net, Committee):
            return net
        model = Model(net).bind(x)
        with model.borrowed(), torch.no_grad():
            scores = model(x)
        probabilities = are_probabilities(scores)
        others = [redrawn(net, seed, last_only=self.pretrained) for seed in range(1, self.count)]
        return Committee([net, *others], probabilities)

    def parts(self, batch: Batch) -> list[Batch]:
        """The batch as each member sees it."""
        net, weights = batch.net, batch.weights
        if not isinstance(net, Committee):
            raise InputError(f"{type(self).__name__} trains a Committee. Make one with net = method.build(net, x).")
        if [learner.net for learner in self._learners] != list(net.members) or self._learners[0].stale:
            self._learners = [batch.learner.using(member) for member in net.members]
        return [
            replace(batch, learner=learner, weights=None if weights is None else under(f"members.{at}.", weights))
            for at, learner in enumerate(self._learners)
        ]

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        return self._fit(batch, self.parts(batch), inner)

    def _fit(self, batch: Batch, parts: list[Batch], inner: Inner) -> Tensor:
        if self.joint:
            return inner(batch)
        return torch.stack([inner(self._varied(part, at)) for at, part in enumerate(parts)]).mean()

    def _varied(self, batch: Batch, member: int) -> Batch:
        if self.noise:
            batch = with_inputs(batch, noisy(batch, self.noise, f"member {member}"))
        return select(batch, _resample(batch, member)) if self.bagging else batch


@dataclass(eq=False)
class ADP(Ensemble):
    """An ensemble whose members rank the wrong classes differently (Pang et al. 2019).

    It rewards the entropy of the mean answer by `alpha`, and by `beta` the log-volume that the members' answers
    span without the right class. Both are the paper's. It needs more classes than members.
    """

    paper = "Pang et al. 2019"

    alpha: float = 2.0
    beta: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("alpha")
        self.require("beta")

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        parts = self.parts(batch)
        logits = torch.stack([part.logits for part in parts], 1)
        count, classes = logits.shape[1:]
        if classes <= count:
            raise InputError(f"ADP needs more classes than members, not {classes} for {count}. Try gradientdiversity.")
        mean = logits.log_softmax(2).logsumexp(1).log_softmax(1)
        entropy = -(mean.exp() * mean).sum(1)
        right = functional.one_hot(batch.classes, classes).bool()[:, None]
        wrong = functional.normalize(logits.masked_fill(right, -torch.inf).softmax(2), dim=2)
        volume = (_products(wrong) + _JITTER * torch.eye(count, device=wrong.device)).logdet()
        # The paper sums the members' losses, and this is their mean.
        return self._fit(batch, parts, inner) - (self.alpha * entropy + self.beta * volume).mean() / count


@dataclass(eq=False)
class GradientDiversity(Ensemble):
    """An ensemble whose members' input gradients point apart (Kariyappa and Qureshi 2019).

    The penalty is a smooth maximum of the cosines between them, with the paper's `weight`. The paper also makes
    the activations leaky and adds noise. Here the model stays as it is, and the penalty grows with the warm-up,
    since a fresh network would meet it by letting its units die.
    """

    paper = "Kariyappa and Qureshi 2019"

    weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weight")

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        with tracked(batch) as batch:
            parts, goal = self.parts(batch), Goal(batch.classes)
            gradients = torch.stack([slope(losses.cross_entropy(p.logits, goal), p).flatten(1) for p in parts], 1)
            fit = self._fit(batch, parts, inner)
        first, second = torch.triu_indices(len(parts), len(parts), 1, device=gradients.device)
        cosines = _products(functional.normalize(gradients, dim=2, eps=1e-6))[:, first, second]
        return fit + self.weight * batch.ramp * cosines.logsumexp(1).mean()


def _products(vectors: Tensor) -> Tensor:
    """The inner products of each row's vectors, in full precision."""
    with torch.autocast(vectors.device.type, enabled=False):
        return vectors @ vectors.mT


def _resample(batch: Batch, member: int) -> np.ndarray:
    """As many rows as the batch has, each in proportion to how often it is in this member's data."""
    if batch.index is None:
        raise InputError("Bagging must know each row's position in the data. Call method(net, x, y, index=positions).")
    draws = Random(derive(batch.index, "bagging", member), torch.device("cpu")).fractions().numpy()
    counts = np.searchsorted(_POISSON, draws)
    ends = np.cumsum(counts if counts.any() else counts + 1)
    return np.searchsorted(ends, (np.arange(len(ends)) + 0.5) * ends[-1] / len(ends))
