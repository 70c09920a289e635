"""`evaluate`, and one attack of each family. Peers get as many steps or queries, and load only when they are used."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import feint
from features import Job, Scratch
from features.subjects import THREAT, Subject, median_distance, still_right, subject
from feint import L2, Linf, Rotation, attacks, defenses

EPS = ("--eps", THREAT.eps)


def _evaluation(case: Subject, threat: Any, *words: object) -> Job:
    call = partial(feint.evaluate, case.model, case.data, threat)
    return Job(str(case), call, lambda: ["evaluate", *case.files, *words], partial(still_right, case))


def _attack(case: Subject, threat: Any, attack: attacks.Attack, *words: object) -> Job:
    call = partial(feint.attack, case.model, case.data, threat, attack)
    outcome = partial(still_right, case) if threat.eps else partial(median_distance, case, threat)
    return Job(str(case), call, lambda: ["attack", *case.files, "--method", attack.name, *words], outcome)


def _beside(job: Job, case: Subject, peers: dict[str, Any]) -> Job:
    return replace(job, peers={name: partial(peer, case.model, case.x, case.y) for name, peer in peers.items()})


def _sized(scratch: Scratch, large: bool, many: int) -> Subject:
    return subject(scratch, "resnet", many) if large else subject(scratch, "convnet", 10)


def budget(scratch: Scratch, large: bool) -> Job:
    """AutoAttack would take many minutes on the large input."""
    from pyautoattack import AutoAttack

    def suite(net: torch.nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return AutoAttack(net, norm="Linf", eps=THREAT.eps, seed=0).run_standard_evaluation(x, y, batch_size=250)[0]

    case = _sized(scratch, large, 300)
    return _beside(_evaluation(case, THREAT, *EPS), case, {} if large else {"AutoAttack": suite})


def curve(scratch: Scratch, large: bool) -> Job:
    case = subject(scratch, "convnet", 300 if large else 10)
    return _evaluation(case, [Linf(0.025), Linf(0.05), Linf(0.1)], "--eps", "0.025,0.05,0.1")


def distances(scratch: Scratch, large: bool) -> Job:
    from duels.fast_minimal import adv_lib, peer

    case = subject(scratch, "convnet", 64 if large else 10)
    job = replace(_evaluation(case, L2(), "--norm", "l2"), outcome=partial(median_distance, case, L2()))
    return _beside(job, case, {"adv-lib's FMN, 1,000 steps": peer(adv_lib.fmn, norm=2, steps=1000)["adv-lib"]})


def rotation(scratch: Scratch, large: bool) -> Job:
    from threats import foolbox_grid

    case, threat = subject(scratch, "convnet", 100 if large else 10), Rotation(10, 1)
    job = _evaluation(case, threat, "--threat", "rotation:10,1")
    return replace(job, peers={"Foolbox's grid": partial(foolbox_grid, case, threat)})


def union(scratch: Scratch, large: bool) -> Job:
    case = subject(scratch, "convnet", 200 if large else 10)
    threat = feint.Union(THREAT, L2(0.8), feint.L0(2))
    return _evaluation(case, threat, "--norm", "linf,l2,l0", "--eps", f"{THREAT.eps},0.8,2")


def gradient(scratch: Scratch, large: bool) -> Job:
    from duels.gradient import pgd

    case = _sized(scratch, large, 500)
    peers = {"torchattacks": pgd("", 0, THREAT).peers["torchattacks"]}
    return _beside(_attack(case, THREAT, attacks.PGD(40), *EPS), case, peers)


def minimal(scratch: Scratch, large: bool) -> Job:
    from duels.fast_minimal import adv_lib, peer

    case = _sized(scratch, large, 200)
    return _beside(_attack(case, L2(), attacks.FMN(100), "--norm", "l2"), case, peer(adv_lib.fmn, norm=2, steps=100))


def score(scratch: Scratch, large: bool) -> Job:
    from duels.black_box import square

    case = _sized(scratch, large, 100)
    job = _attack(case, THREAT, attacks.Square(500), *EPS, "--queries", 500)
    return _beside(job, case, square("", 0, THREAT, 500).peers)


def label(scratch: Scratch, large: bool) -> Job:
    from duels.black_box import from_labels

    case = _sized(scratch, large, 40)
    job = _attack(case, L2(), attacks.HopSkipJump(1000), "--norm", "l2", "--queries", 1000)
    return _beside(job, case, from_labels("", 0, 1000)[1].peers)


def transfer(scratch: Scratch, large: bool) -> Job:
    """The examples are made on the ResNet, for the other model."""
    import torchattack
    from duels.gradient import batched

    case, source = subject(scratch, "convnet", 1000 if large else 10), subject(scratch, "resnet", 1)
    named = scratch.fresh(".py")
    named.write_text(_TRAINED.format(*source.files[0].rsplit(":", 1), str(source.files[-1])))

    def peer(net: torch.nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torchattack.MIFGSM(source.model, lambda x: x, eps=THREAT.eps)(x, y)

    job = _attack(case, THREAT, attacks.MIFGSM(), *EPS, "--surrogate", f"{named}:model")
    job = replace(job, python=partial(job.python, surrogates=[source.model]))
    return _beside(job, case, {"torchattack": batched(peer)})


_TRAINED = """
import runpy

from safetensors.torch import load_file

model = runpy.run_path({!r})[{!r}]()
model.load_state_dict(load_file({!r}))
"""


def fitted(scratch: Scratch, large: bool) -> Job:
    """Both sides learn one change from training images, and are scored on as many test images."""
    from fitted import art_universal

    case, other = (subject(scratch, "convnet", 500 if large else 50, split) for split in ("t10k", "train"))
    threat = Linf(0.15)

    def peer() -> Tensor:
        change = art_universal(replace(other, threat=threat), other.x, "fgsm", {"eps": threat.eps / 8}, 3)
        return (case.x + change).clamp(0, 1)

    job = _attack(
        case, threat, attacks.Universal(epochs=10), "--eps", 0.15, "--epochs", 10, "--fit-data", other.files[1]
    )
    return replace(job, python=partial(job.python, fit_data=other.data), peers={"ART": peer})


def defended(scratch: Scratch, large: bool) -> Job:
    """PGD through JPEG, which both sides pass gradients across."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.preprocessor import JpegCompression
    from art.estimators.classification import PyTorchClassifier

    case = subject(scratch, "convnet", 500 if large else 10)

    def peer() -> Tensor:
        step, loss = JpegCompression((0, 1), 75, channels_first=True), torch.nn.CrossEntropyLoss()
        model = PyTorchClassifier(case.model, loss, (1, 28, 28), 10, clip_values=(0, 1), preprocessing_defences=step)
        attack = ProjectedGradientDescent(
            model, eps=THREAT.eps, eps_step=THREAT.eps / 8, max_iter=20, batch_size=250, verbose=False
        )
        return torch.from_numpy(attack.generate(case.x.numpy(), case.y.numpy()))

    job = _attack(case, THREAT, attacks.PGD(20), *EPS, "--steps", 20, "--defense", "jpeg:75")
    guarded = replace(case, model=feint.defend(case.model, defenses.JPEG(75)))
    call = partial(feint.attack, guarded.model, case.data, THREAT, attacks.PGD(20))
    return replace(job, python=call, outcome=partial(still_right, guarded), peers={"ART": peer})


FEATURES = {
    "evaluate": budget,
    "curve": curve,
    "no-budget": distances,
    "rotation": rotation,
    "union": union,
    "pgd": gradient,
    "fmn": minimal,
    "square": score,
    "hopskipjump": label,
    "transfer": transfer,
    "universal": fitted,
    "defense": defended,
}
