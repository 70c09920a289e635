"""DeepFool, Carlini-Wagner, EAD and JSMA. None of the peers has L-BFGS."""

from functools import partial

import foolbox
import torch
import torchattacks
from adv_lib.attacks import carlini_wagner_l2, carlini_wagner_linf, df
from torch import Tensor, nn

from duels import Duel, Peer
from duels.gradient import in_art
from feint import L0, L1, L2, Linf
from feint.attacks import EAD, JSMA, CarliniWagner, DeepFool


def in_foolbox(attack: foolbox.Attack) -> Peer:
    return lambda net, x, y: attack.run(foolbox.PyTorchModel(net.eval(), (0, 1), device=x.device), x, y)


def in_batches(peer: Peer, size: int) -> Peer:
    return lambda net, x, y: torch.cat([peer(net, *part) for part in zip(x.split(size), y.split(size), strict=True)])


def deepfool(setting: str, count: int) -> list[Duel]:
    return [
        Duel(
            setting, count, threat, DeepFool(), "50 steps", {"adv-lib": in_batches(partial(df, steps=50, norm=p), 128)}
        )
        for threat, p in ((L2(), 2), (Linf(), torch.inf))
    ]


def penalties(setting: str, count: int, rate: float, l2: dict[str, Peer]) -> list[Duel]:
    """`rate` is the step size that suits the peers on this model."""
    linf = partial(carlini_wagner_linf, max_iterations=20, learning_rate=rate)

    def ead(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torchattacks.EADL1(net, max_iterations=100, beta=0.01)(x, y)

    return [
        Duel(setting, count, L2(), CarliniWagner(100), "9 x 100 steps", l2),
        Duel(setting, count // 2, Linf(), CarliniWagner(20), "20 steps an attempt", {"adv-lib": linf}),
        Duel(setting, count, L1(), EAD(100), "9 x 100 steps", {"torchattacks": ead}),
    ]


def sparse_carlini_wagner(setting: str, count: int, channels: int, rate: float) -> Duel:
    """ART makes one attempt more than there are channels, and fixes one entry after each, so its change stays dense."""
    peer = in_art("CarliniL0Method", learning_rate=rate, binary_search_steps=3, max_iter=10, initial_const=10.0)
    attack = CarliniWagner(10, rounds=3 * (channels + 1))
    return Duel(setting, count, L0(), attack, f"{attack.steps * attack.rounds} steps in all", {"ART": peer})


def jsma(setting: str, count: int, threat: L0, entries: int) -> Duel:
    """Entries only go up, which is all that ART can do."""
    peer = in_art("SaliencyMapMethod", theta=1.0, gamma=min(threat.radius / entries, 1.0))
    return Duel(setting, count, threat, JSMA(direction="up"), "until success", {"ART": peer}, targeted=True)


DUELS = [
    *deepfool("mnist", 64),
    *deepfool("cifar", 1000),
    Duel("imagenet", 8, L2(), DeepFool(), "50 steps", {"Foolbox": in_foolbox(foolbox.attacks.L2DeepFoolAttack())}),
    *penalties(
        "mnist", 32, 0.1, {"Foolbox": in_foolbox(foolbox.attacks.L2CarliniWagnerAttack(steps=100, stepsize=0.1))}
    ),
    *penalties("cifar", 256, 0.01, {"adv-lib": partial(carlini_wagner_l2, max_iterations=100)}),
    sparse_carlini_wagner("mnist", 6, 1, 0.1),
    sparse_carlini_wagner("cifar", 8, 3, 0.01),
    jsma("mnist", 32, L0(112), 28 * 28),
    jsma("cifar", 128, L0(), 3 * 32 * 32),
]
