"""Networks that make an example in one forward pass. They differ by their input and their loss.

All use feint's small networks in place of the papers', and keep to the threat by construction. The rates and
weights are feint's own, but where a docstring says otherwise.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from feint.attacks.checks import check_counts, check_weights
from feint.attacks.fitted.base import Fitted
from feint.attacks.fitted.changes import changed, in_ball
from feint.attacks.fitted.lesson import Batch, Lesson
from feint.attacks.fitted.scope import Scope
from feint.attacks.gradient.aim import Aimed, aim_of
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.nets import Decoder, Discriminator, UNet
from feint.core.random import Random

_SHARED_RATE = 20
"""How many times as fast as a weight the shared pattern learns."""


@dataclass(frozen=True, kw_only=True)
class Generator(Fitted):
    """A U-Net of `width` channels, from an input to its change, plus one pattern that all inputs share.

    Convolutions cannot tell one place from another, and without the pattern a short fit ends at a flat tint.
    """

    rows = 20_000
    most_epochs = 100

    step_size: float = 0.002
    width: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "width")

    def _build(self, scope: Scope) -> nn.Module:
        net = self._network(scope)
        net.register_parameter("shared", nn.Parameter(torch.zeros(scope.shape)))
        return net

    def _network(self, scope: Scope) -> nn.Module:
        return UNet(scope.shape, bounds=scope.bounds, width=self.width)

    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        values = self._generate(net, x.float(), random).add(net.shared, alpha=_SHARED_RATE)
        return changed(x, in_ball(values, scope), scope)

    def _generate(self, net: Any, x: Tensor, random: Random) -> Tensor:
        return net(x)


@dataclass(frozen=True, kw_only=True)
class GAP(Generator):
    """Generative adversarial perturbations (Poursaeed et al. 2018): of each input or, if `universal`, of fixed noise.

    The paper takes the logarithm of a batch's cross-entropy and scales by the largest entry. This caps each sample's
    loss and, in Linf, bounds each entry by tanh, so that all of them can use the budget.
    """

    paper = "Poursaeed et al. 2018"

    universal: bool = False

    def _build(self, scope: Scope) -> nn.Module:
        net, (low, high) = super()._build(scope), scope.bounds
        if self.universal:
            net.register_buffer("noise", low + (high - low) * torch.rand(1, *scope.shape))
        return net

    def _generate(self, net: Any, x: Tensor, random: Random) -> Tensor:
        return net(net.noise if self.universal else x)


@dataclass(frozen=True, kw_only=True)
class ATN(Generator):
    """A perturbation adversarial transformation network (Baluja and Fischer 2017).

    It aims for the model's own probabilities, reranked so that the target has `alpha` times the highest (1.5 in the
    paper). `beta` weighs the mean squared change, as a share of the budget. With no target it aims for the leading
    wrong class. The paper's squared error on probabilities is flat on a confident model, so this uses cross-entropy.
    """

    paper = "Baluja and Fischer 2017"

    alpha: float = 1.5
    beta: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(self, "alpha")
        if self.alpha <= 1:
            raise InputError(f"ATN's alpha must be above 1, for the target to come first, not {self.alpha!r}.")

    def _loss(self, net: Any, scope: Scope, lesson: Lesson, batch: Batch) -> Tensor:
        x = self._craft(net, scope, batch.x, batch.random)
        goal = Aimed.at(lesson.goal(batch), lesson.scores(batch.x).softmax(1))
        return lesson.push(x, batch, self._likelihood, goal, even=True) + self.beta * _spent(x - batch.x, scope).mean()

    def _likelihood(self, scores: Tensor, goal: Goal) -> Tensor:
        clean, first = aim_of(goal), goal.classes if goal.targeted else goal.leads(scores).argmax(1)
        wanted = clean.scatter(1, first[:, None], self.alpha * clean.amax(1, keepdim=True))
        return (functional.normalize(wanted, 1) * scores.log_softmax(1)).sum(1)


@dataclass(frozen=True, kw_only=True)
class AdvGAN(Generator):
    """AdvGAN (Xiao et al. 2018): a hinge on the margin, and a least-squares discriminator that weighs `realism`.

    The threat takes the place of the paper's hinge on the size of the change. The discriminator is not saved.
    """

    paper = "Xiao et al. 2018"

    realism: float = 0.1
    confidence: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weights(self, "realism")

    def _train(self, net: Any, scope: Scope, lesson: Lesson) -> None:
        judge = Discriminator(scope.shape, bounds=scope.bounds).to(lesson.device)
        frozen = {name: weight.detach() for name, weight in judge.named_parameters()}

        def loss(batch: Batch) -> Tensor:
            x = self._craft(net, scope, batch.x, batch.random)
            # Each player's term has a gradient only to its own weights, so one step serves both.
            passing = (functional_call(judge, frozen, x) - 1).square().mean()
            judging = (judge(batch.x) - 1).square().mean() + judge(x.detach()).square().mean()
            return lesson.push(x, batch, _Hinge(self.confidence), even=True) + self.realism * passing + judging

        lesson.run([*net.parameters(), *judge.parameters()], self._pace, loss)


@dataclass(frozen=True, kw_only=True)
class UAN(Generator):
    """A universal adversarial network (Hayes and Danezis 2018), from noise to changes that suit any input.

    Each sample gets its own draw of `latent` numbers (100 in the paper). The loss is the paper's hinge on the margin.
    It uses the whole budget from the start, where the paper grows the change until it works.
    """

    paper = "Hayes and Danezis 2018"

    latent: int = 100
    confidence: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "latent")

    def _network(self, scope: Scope) -> nn.Module:
        return Decoder(self.latent, scope.shape, bounds=None, width=self.width)

    def _generate(self, net: Any, x: Tensor, random: Random) -> Tensor:
        return net(random.normal(self.latent).float())

    def _loss(self, net: Any, scope: Scope, lesson: Lesson, batch: Batch) -> Tensor:
        x = self._craft(net, scope, batch.x, batch.random)
        return lesson.push(x, batch, _Hinge(self.confidence), even=True)


@dataclass(frozen=True)
class _Hinge:
    confidence: float

    def __call__(self, scores: Tensor, goal: Goal) -> Tensor:
        return goal.gain(scores).clamp_max(self.confidence)


def _spent(change: Tensor, scope: Scope) -> Tensor:
    """The share of the budget that each row uses, squared."""
    squares = (change / (scope.threat.radius or 1)).square().flatten(1)
    return squares.mean(1) if scope.threat.digital.norm == "Linf" else squares.sum(1)
