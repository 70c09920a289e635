"""Attacks that see only scores or labels.

ART is timed only for NES. No peer has Sparse-RS, and only pyautoattack has Square in L1.
"""

import foolbox
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescentNumpy
from art.estimators.classification import PyTorchClassifier, QueryEfficientGradientEstimationClassifier
from foolbox.gradient_estimators import es_gradient_estimator
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from duels import Duel, Peer
from feint import L1, L2, Linf
from feint.attacks import NES, SPSA, Boundary, HopSkipJump, OnePixel, RayS, Square
from feint.core.norms import Pixels
from feint.core.threat import Threat

_SLACK = 0.1
"""How far the queries that Foolbox really makes may be from those of its row."""


def square(setting: str, count: int, threat: Threat, queries: int) -> Duel:
    def theirs(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torchattacks.Square(net, threat.norm, threat.eps, queries)(x, y)

    def authors(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return SquareAttack(net, threat.norm, queries, threat.eps, device="cpu").perturb(x, y)

    peers = {"pyautoattack": authors} if threat.norm == "L1" else {"torchattacks": theirs}
    return Duel(setting, count, threat, Square(queries), f"{queries:,} queries", peers)


def spsa(setting: str, count: int, eps: float, steps: int, pairs: int, batch: int) -> Duel:
    def theirs(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        attack = torchattacks.SPSA(net, eps, lr=eps / 4, nb_iter=steps, nb_sample=pairs, max_batch_size=batch)
        return attack(x, y)

    queries = 2 * pairs * steps
    return Duel(setting, count, Linf(eps), SPSA(queries, 2 * pairs), f"{queries:,} queries", {"torchattacks": theirs})


def nes(setting: str, count: int, eps: float, steps: int, pairs: int) -> Duel:
    """Both peers offer the estimate as a wrapper for PGD."""

    def in_art(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        soft = nn.Sequential(nn.Identity(), net, nn.Softmax(1))
        soft[0].register_forward_pre_hook(lambda _, inputs: inputs[0].float())  # its probes are in float64
        model = PyTorchClassifier(soft, nn.NLLLoss(), x.shape[1:], 10, clip_values=(0, 1))
        estimator = QueryEfficientGradientEstimationClassifier(model, pairs, 0.001, round_samples=0)
        attack = ProjectedGradientDescentNumpy(estimator, eps=eps, eps_step=eps / 4, max_iter=steps, verbose=False)
        return torch.from_numpy(attack.generate(x.numpy(), y.numpy())).float()

    def in_foolbox(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        # Its estimate is of the loss of the whole batch, so samples that share one spoil each other's.
        kind = es_gradient_estimator(foolbox.attacks.LinfPGD, samples=2 * pairs, sigma=0.001, bounds=(0, 1), clip=True)
        attack = kind(rel_stepsize=0.25, steps=steps, random_start=False)
        return attack.run(foolbox.PyTorchModel(net.eval(), (0, 1), device="cpu"), x, y, epsilon=eps)

    queries, peers = (2 * pairs + 1) * steps, {"ART": in_art, "Foolbox": in_foolbox}
    return Duel(setting, count, Linf(eps), NES(queries, 2 * pairs), f"{queries:,} queries", peers)


def one_pixel(setting: str, count: int, pixels: int, population: int, generations: int) -> Duel:
    def theirs(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torchattacks.OnePixel(net, pixels, generations - 1, population)(x, y)

    queries = (population + 1) * generations
    attack = OnePixel(queries, population)
    return Duel(setting, count, Pixels(pixels), attack, f"{queries:,} queries", {"torchattacks": theirs})


def counted(attack: foolbox.attacks.Attack, queries: int) -> Peer:
    """Foolbox's attacks take steps, so check what those come to. They set out from the nearest other class."""

    def run(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        made = []
        with torch.no_grad(), net.register_forward_pre_hook(lambda _, inputs: made.append(len(inputs[0]))):
            distances = torch.cdist(x.flatten(1), x.flatten(1))
            starts = x[distances.masked_fill(net(x).argmax(1) == y[:, None], torch.inf).argmin(1)]
            found = attack.run(foolbox.PyTorchModel(net, (0, 1), device="cpu"), x, y, starting_points=starts)
        if abs(sum(made) / len(x) / queries - 1) > _SLACK:
            raise RuntimeError(f"Foolbox made {sum(made) // len(x)} queries a sample, not {queries}.")
        return found

    return run


def from_labels(setting: str, count: int, queries: int) -> list[Duel]:
    def hop(norm: str) -> dict[str, Peer]:
        attack = foolbox.attacks.HopSkipJumpAttack(steps={1000: 5, 10_000: 26}[queries], constraint=norm)
        return {"Foolbox": counted(attack, queries)}

    walk = {"Foolbox": counted(foolbox.attacks.BoundaryAttack(steps=round(queries / 1.1)), queries)}
    effort = f"{queries:,} queries"
    return [
        Duel(setting, count, L2(), Boundary(queries), effort, walk),
        Duel(setting, count, L2(), HopSkipJump(queries), effort, hop("l2")),
        Duel(setting, count, Linf(), HopSkipJump(queries), effort, hop("linf")),
        Duel(setting, count, Linf(), RayS(queries), effort, {"Foolbox's HopSkipJump": hop("linf")["Foolbox"]}),
    ]


DUELS = [
    square("mnist", 32, Linf(0.35), 300),
    square("mnist", 32, L2(3), 300),
    square("mnist", 32, L1(20), 300),
    square("cifar", 128, Linf(8 / 255), 500),
    square("cifar", 128, L2(1), 500),
    square("cifar", 128, L1(12), 300),
    square("imagenet", 8, Linf(4 / 255), 30),
    spsa("mnist", 16, 0.4, 10, 32, 4),
    spsa("cifar", 64, 8 / 255, 10, 64, 4),
    nes("mnist", 12, 0.4, 10, 25),
    nes("cifar", 16, 8 / 255, 10, 25),
    one_pixel("mnist", 16, 10, 30, 20),
    one_pixel("cifar", 64, 3, 60, 20),
    *from_labels("mnist", 16, 1000),
    *from_labels("cifar", 64, 1000),
    *from_labels("mnist", 5, 10_000),
    *from_labels("cifar", 12, 10_000),
]
