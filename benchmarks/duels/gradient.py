"""The attacks at a fixed budget. Both sides take steps of the same size, unless a row says otherwise."""

import foolbox
import numpy as np
import torch
import torchattacks
from adv_lib.attacks import apgd
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from duels import Duel, Peer
from feint import L1, L2, Linf
from feint.attacks import APGD, BIM, FGSM, PGD, RFGSM, SLIDE, FeatureAdversary, LeastLikely
from feint.core.threat import Threat

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1}
BATCHES = {28: 64, 32: 256, 224: 8}
"""The fastest batch size for the peers, by the width of the images."""


def batched(peer: Peer) -> Peer:
    def attack(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        size = BATCHES[x.shape[-1]]
        return torch.cat([peer(net, *batch).detach() for batch in zip(x.split(size), y.split(size), strict=True)])

    return attack


def in_torchattacks(name: str, mode: str | None = None, **settings: object) -> Peer:
    def attack(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        method = getattr(torchattacks, name)(net, **settings)
        if mode is not None:
            getattr(method, f"set_mode_targeted_{mode}")(quiet=True)
        return method(x, y)

    return batched(attack)


def in_foolbox(name: str, eps: float, **settings: object) -> Peer:
    def attack(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        method = getattr(foolbox.attacks, name)(**settings)
        return method.run(foolbox.PyTorchModel(net.eval(), (0, 1)), x, y, epsilon=eps)

    return batched(attack)


def in_adv_lib(method: Peer, *settings: object, **named: object) -> Peer:
    return batched(lambda net, x, y: method(net, x, y, *settings, **named))


def in_art(name: str, aims: Peer = lambda net, x, y: y, **settings: object) -> Peer:
    def attack(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        classes = net(x[:1]).shape[1]
        model = PyTorchClassifier(net, nn.CrossEntropyLoss(), x.shape[1:], classes, clip_values=(0, 1))
        quiet = {} if name == "FastGradientMethod" else {"verbose": False}
        method = getattr(evasion, name)(model, batch_size=BATCHES[x.shape[-1]], **quiet, **settings)
        return torch.from_numpy(method.generate(x.numpy(), aims(net, x, y).numpy())).float()

    return attack


def guides(net: nn.Module, x: Tensor, targets: Tensor) -> Tensor:
    """The guides that feint picks: for each sample, the nearest that the model puts in its target class."""
    unfit = net(x).argmax(1) != targets[:, None]
    return x[torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(unfit, torch.inf).argmin(1)]


def fgsm(setting: str, count: int, threat: Threat) -> Duel:
    peers = {"torchattacks": in_torchattacks("FGSM", eps=threat.eps), "Foolbox": in_foolbox("FGSM", threat.eps)}
    peers["ART"] = in_art("FastGradientMethod", eps=threat.eps)
    return Duel(setting, count, threat, FGSM(), "1 step", peers)


def rfgsm(setting: str, count: int, threat: Threat) -> Duel:
    peer = in_torchattacks("RFGSM", eps=threat.eps, alpha=threat.eps / 2, steps=1)
    return Duel(setting, count, threat, RFGSM(), "1 step", {"torchattacks": peer})


def bim(setting: str, count: int, threat: Threat, steps: int = 40) -> Duel:
    peers = {
        "torchattacks": in_torchattacks("BIM", eps=threat.eps, alpha=threat.eps / 10, steps=steps),
        "Foolbox": in_foolbox("LinfBasicIterativeAttack", threat.eps, rel_stepsize=0.1, steps=steps),
        "ART": in_art("BasicIterativeMethod", eps=threat.eps, eps_step=threat.eps / 10, max_iter=steps),
    }
    return Duel(setting, count, threat, BIM(steps), f"{steps} steps", peers)


def least_likely(setting: str, count: int, threat: Threat, steps: int = 40) -> Duel:
    peer = in_torchattacks("BIM", "least_likely", eps=threat.eps, alpha=threat.eps / 10, steps=steps)
    return Duel(setting, count, threat, LeastLikely(steps), f"{steps} steps", {"torchattacks": peer})


def pgd(setting: str, count: int, threat: Threat, steps: int = 40, targeted: bool = False) -> Duel:
    eps, share, mode = threat.eps, max(2.5 / steps, 0.1), "by_label" if targeted else None
    if threat.norm == "L1":
        peers = {"Foolbox": in_foolbox("L1PGD", eps, rel_stepsize=share, steps=steps)}
    else:
        name = "PGD" if threat.norm == "Linf" else "PGDL2"
        peers = {"torchattacks": in_torchattacks(name, mode, eps=eps, alpha=share * eps, steps=steps)}
    if threat.norm == "Linf":
        peers["Foolbox"] = in_foolbox("LinfPGD", eps, rel_stepsize=share, steps=steps)
    settings = {"eps": eps, "eps_step": share * eps, "max_iter": steps, "num_random_init": 1, "targeted": targeted}
    peers["ART"] = in_art("ProjectedGradientDescentPyTorch", norm=ORDERS[threat.norm], **settings)
    return Duel(setting, count, threat, PGD(steps), f"{steps} steps", peers, targeted)


def auto_pgd(setting: str, count: int, threat: Threat, steps: int = 100, targeted: bool = False) -> Duel:
    if threat.norm == "L1" or targeted:
        options = {"loss_function": "ce", "use_large_reps": threat.norm == "L1"}
        peers = {"adv-lib": in_adv_lib(apgd, threat.eps, ORDERS[threat.norm], targeted, steps, **options)}
    else:
        peers = {"torchattacks": in_torchattacks("APGD", norm=threat.norm, eps=threat.eps, steps=steps)}
        settings = {"eps": threat.eps, "eps_step": 2 * threat.eps, "max_iter": steps, "nb_random_init": 1}
        peers["ART"] = in_art("AutoProjectedGradientDescent", loss_type="cross_entropy", **settings)
    return Duel(setting, count, threat, APGD(steps), f"{steps} steps", peers, targeted)


def slide(setting: str, count: int, threat: Threat, share: float, steps: int = 40) -> Duel:
    """`share` is the step, as a share of the budget, that suits the peer best."""
    peer = in_foolbox("SparseL1DescentAttack", threat.eps, rel_stepsize=share, steps=steps)
    return Duel(setting, count, threat, SLIDE(steps), f"{steps} steps", {"Foolbox": peer})


def feature_adversary(setting: str, count: int, threat: Threat, layer: int, steps: int = 40) -> Duel:
    # Its steps are constant, so they get the mean size of feint's.
    peer = in_art(
        "FeatureAdversariesPyTorch", guides, delta=threat.eps, layer=layer, max_iter=steps, step_size=threat.eps / 10
    )
    return Duel(setting, count, threat, FeatureAdversary(layer, steps=steps), f"{steps} steps", {"ART": peer}, True)


MNIST, CIFAR, IMAGENET = Linf(0.3), Linf(4 / 255), Linf(0.1 / 255)
DUELS = [
    fgsm("mnist", 4000, MNIST),
    fgsm("cifar", 1000, CIFAR),
    rfgsm("mnist", 4000, MNIST),
    rfgsm("cifar", 1000, CIFAR),
    bim("mnist", 64, MNIST),
    bim("cifar", 256, CIFAR),
    least_likely("mnist", 64, Linf(0.4)),
    least_likely("cifar", 256, Linf(16 / 255)),
    pgd("mnist", 256, MNIST),
    pgd("cifar", 256, CIFAR),
    pgd("cifar", 256, L2(1), targeted=True),
    pgd("mnist", 64, L1(20)),
    pgd("cifar", 256, L1(3)),
    pgd("imagenet", 8, IMAGENET, 10),
    auto_pgd("mnist", 48, Linf(0.33)),
    auto_pgd("cifar", 128, CIFAR),
    auto_pgd("cifar", 128, L2(1), targeted=True),
    auto_pgd("mnist", 48, L1(5)),
    auto_pgd("cifar", 128, L1(3)),
    auto_pgd("imagenet", 8, IMAGENET, 10),
    slide("mnist", 64, L1(10), 0.2),
    slide("cifar", 256, L1(3), 1),
    feature_adversary("mnist", 64, Linf(0.4), 14),
    feature_adversary("cifar", 256, Linf(16 / 255), 7),
]
