"""Threats beyond the norm ball: the papers' claims on real models, and the rotation search beside its peers.

python benchmarks/threats.py MATERIAL [--only rotation spatial blind union patch physical] [--quick]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import material
import numpy as np
import torch

import feint
from feint import BlindSpot, Camera, Flow, Linf, Patch, Physical, Rotation, Union, attacks
from feint.core.random import Random

Loader = Callable[[str, int], material.Case]
_PERFECT = Camera(*[0] * 9)
"""It changes nothing, and under a camera no attack stops early."""


def table(*cells: object, head: bool = False) -> None:
    print("\n" * head + "|", " | ".join(map(str, cells)), "|" + f"\n{'|---' * len(cells)}|" * head, flush=True)


def timed(job: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return job(*arguments), time.perf_counter() - started


def measured(case: material.Case, threat: Any, attack: attacks.Attack | None = None) -> feint.Result:
    job = case.model, (case.x, case.y), threat
    return feint.evaluate(*job) if attack is None else feint.attack(*job, attack)


def foolbox_grid(case: material.Case, threat: Rotation) -> torch.Tensor:
    import foolbox

    attack = foolbox.attacks.SpatialAttack(threat.shift, threat.degrees, num_translations=5, num_rotations=31)
    with torch.no_grad():
        return attack(foolbox.PyTorchModel(case.model, (0, 1), device="cpu"), case.x, case.y)[0]


def art_grid(case: material.Case, threat: Rotation) -> torch.Tensor:
    """ART picks one transformation for the whole batch, and takes its shift in percent."""
    from art.attacks.evasion import SpatialTransformation
    from art.estimators.classification import PyTorchClassifier

    net = PyTorchClassifier(case.model, torch.nn.CrossEntropyLoss(), case.x.shape[1:], 10, device_type="cpu")
    attack = SpatialTransformation(net, 100 * threat.shift / case.x.shape[2], 5, threat.degrees, 31, verbose=False)
    return torch.from_numpy(attack.generate(case.x.numpy()))


def rotation(load: Loader) -> None:
    import art.attacks.evasion  # noqa: F401  (no import is timed)
    import foolbox  # noqa: F401

    table("Model", "Threat", "Search", "Still right", "Seconds", head=True)
    for name, threat, peers in (
        ("mnist_trades", Rotation(30, 3), {"Foolbox": foolbox_grid, "ART": art_grid}),
        ("mnist_trades", Rotation(15, 1), {"Foolbox": foolbox_grid}),
        ("cifar_resnet2b", Rotation(30, 3), {"Foolbox": foolbox_grid}),
    ):
        case = load(name, 50)
        measured(load(name, 2), Rotation(1, 0), attacks.SpatialGrid(2))
        for peer, job in peers.items():
            examples, seconds = timed(job, case, threat)
            right = material.correct(case.model, examples, case.y) & material.correct(case.model, case.x, case.y)
            table(name, threat, peer, f"{right.sum()} of {len(right)}", f"{seconds:.2f}")
        for search, attack in (("SpatialGrid", attacks.SpatialGrid()), ("evaluate", None)):
            result, seconds = timed(measured, case, threat, attack)
            table(name, threat, search, f"{result.counts['unbroken']} of {result.samples}", f"{seconds:.2f}")


def searches(case: material.Case, *rows: tuple[Any, attacks.Attack | None]) -> None:
    for threat, attack in rows:
        result = measured(case, threat, attack)
        figures = (f"{share:.0%}" for share in (result.clean_accuracy, result.robust_accuracy))
        table(case.name, threat, attack.name if attack else "evaluate", *figures)


def heading() -> None:
    table("Model", "Threat", "Search", "Clean", "Robust", head=True)


def spatial(load: Loader) -> None:
    heading()
    flows = ((Flow(shift), attack) for shift in (0.5, 1) for attack in (attacks.StAdv(), None))
    searches(load("mnist_trades", 50), (Linf(0.3), None), (Rotation(), None), *flows)
    searches(load("cifar_resnet2b", 50), (Flow(0.1), attacks.StAdv()), (Flow(0.1), None))


def blind(load: Loader) -> None:
    case = load("mnist_trades", 50)
    table("Scale", "Shift", "Right with no attack", "Robust at Linf 0.3 x scale", head=True)
    for scale, shift in ((1, 0), (0.9, 0), (0.9, 0.05), (0.8, 0.1), (0.7, 0.15)):
        threat = BlindSpot(Linf(0.3 * scale), scale, shift)
        clean = material.correct(case.model, threat.centre(case.x, (0, 1)), case.y).float().mean()
        table(scale, shift, f"{clean:.0%}", f"{measured(case, threat).robust_accuracy:.0%}")


def union(load: Loader) -> None:
    case, members = load("mnist_trades", 50), (Linf(0.3), Rotation(20, 2), Flow(0.4))
    table("Threat", f"Still right, of {len(case.x)}", head=True)
    alone = [measured(case, member).rows.robust[:, 0] == 1 for member in members]
    for member, holds in zip(members, alone, strict=True):
        table(member, holds.sum())
    table("Under all three, run by run", np.all(alone, 0).sum())
    table("Their union, in one run", int(measured(case, Union(*members)).rows.robust.sum()))


def patch(load: Loader) -> None:
    heading()
    for name, side in (("mnist_cnn_a_adv", 3), ("cifar_cnn_a_mix", 2)):
        attacked = ((Patch(side), attack) for attack in (attacks.PatchPGD(), attacks.PatchRS(2000), None))
        searches(load(name, 30), *attacked, (Patch(side, degrees=45, zoom=0.3), None))


def physical(load: Loader) -> None:
    case, threat, draws = load("cifar_marabou_plain", 40), Linf(8 / 255), 50
    table(f"Examples for {case.name}, {threat}", "Right as they are", "Right in held-out photographs", head=True)
    for name, x in (
        ("None", case.x),
        ("PGD, to its first success", measured(case, threat, attacks.PGD()).adversarial),
        ("PGD, all 40 steps", measured(case, Physical(threat, _PERFECT), attacks.PGD()).adversarial),
        ("EOT", measured(case, Physical(threat), attacks.EOT()).adversarial),
        ("evaluate", measured(case, Physical(threat)).adversarial),
    ):
        photos = Camera()(x.repeat(draws, 1, 1, 1), Random(np.arange(draws * len(x)), x.device))
        right = material.correct(case.model, x, case.y), material.correct(case.model, photos, case.y.repeat(draws))
        table(name, *(f"{share.float().mean():.0%}" for share in right))


PARTS = {part.__name__: part for part in (rotation, spatial, blind, union, patch, physical)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="a few samples, to see that it runs")
    given = parser.parse_args()
    for part in given.only:
        PARTS[part](lambda name, count: material.case(given.material, name, Linf(), 3 if given.quick else count))
