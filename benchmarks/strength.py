"""How much `feint.evaluate` finds where others miss: hard samples, masked and random models, smallest distances.

python benchmarks/strength.py MATERIAL [hard] [trades] [resnets] [masked] [random] [distances]
"""

import copy
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import material
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import feint
from feint.io.models.checkpoint import load_checkpoint

MASKS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "masks.py"))
HARD = [1406, 2244, 6605, 4974, 7027, 9754, 4633, 1105, 4479, 9751]
HARD += [7903, 3542, 9680, 3343, 333, 4963, 758, 4432, 1028, 8847]
"""Test digits that alpha-beta-CROWN's authors list as missed by most attacks and broken by a MILP solver."""


def table(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def hard(folder: Path) -> None:
    case = material.case(folder, "mnist_madry_tiny", feint.Linf(0.3), 10_000)
    table("Effort", "Broken of 20, for three seeds", "Seconds")
    for effort in ("quick", "standard", "thorough"):
        job = case.model, (case.x[HARD], case.y[HARD]), case.threat
        results = [feint.evaluate(*job, effort=effort, seed=seed) for seed in range(3)]
        table(effort, ", ".join(str(r.counts["broken"]) for r in results), f"{max(r.seconds for r in results):.1f}")


def trades(folder: Path) -> None:
    case = material.case(folder, "mnist_trades", feint.Linf(0.3), 10_000)
    print_runs(case, [("standard", seed) for seed in range(3)] + [("thorough", 0)])


def resnets(folder: Path) -> None:
    """Two published ResNet-18s: an ordinary robust one, and one that masks its gradients."""
    threat = feint.Linf(8 / 255)
    print_runs(material.case(folder, "cifar_preact_resnet18", threat, 200), [("standard", seed) for seed in range(3)])
    case = material.case(folder, "cifar_jin", threat, 200)
    case.model.load_state_dict(load_checkpoint(folder / "models" / "pretrained88.pth"))
    print_runs(case, [("quick", 0), ("standard", 0)])


def print_runs(case: material.Case, runs: list[tuple[str, int]]) -> None:
    table("Model", "Effort", "Seed", "Unbroken", "Gradients for each", "Doubts")
    for effort, seed in runs:
        result = feint.evaluate(case.model, (case.x, case.y), case.threat, effort=effort, seed=seed)
        count = int(result.rows.robust.sum())
        table(case.name, effort, seed, count, result.cost.backward // max(count, 1), len(result.summary.doubts))


def masked(folder: Path) -> None:
    case = material.case(folder, "cifar_resnet2b", feint.Linf(8 / 255), 100)
    table("Form", "Unbroken", "Forward passes", "Seconds")
    for name, mask in {"unmasked": lambda net: net, **MASKS["RECOVERABLE"], **MASKS["OPAQUE"]}.items():
        result = feint.evaluate(mask(case.model), (case.x, case.y), case.threat)
        table(name, result.counts["unbroken"], f"{result.cost.forward:,}", f"{result.seconds:.2f}")


def random(folder: Path) -> None:
    def resized(x: Tensor) -> Tensor:
        size = int(torch.randint(28, 33, ()))
        left, top = torch.randint(33 - size, (2,)).tolist()
        padding = (left, 32 - size - left, top, 32 - size - top)
        return nn.functional.pad(nn.functional.interpolate(x, size, mode="bilinear"), padding)

    case = material.case(folder, "cifar_resnet2b", feint.Linf(4 / 255), 100)
    table("Randomness", "AutoAttack rand, %", "feint, %", "feint's own figure, %", "AutoAttack, s", "feint, s")
    for name, step in {"noise of 0.05": lambda x: x + 0.05 * torch.randn_like(x), "resize and pad": resized}.items():
        net = MASKS["Wrapped"](copy.deepcopy(case.model).requires_grad_(False), step).eval()
        suite = AutoAttack(net, norm="Linf", eps=case.threat.eps, seed=0, version="rand")
        seconds, (theirs, _) = timed(partial(suite.run_standard_evaluation, case.x, case.y))
        result = feint.evaluate(net, (case.x, case.y), case.threat)
        # Both sets of examples are scored alike, on 200 fresh draws.
        shares = [
            float(torch.stack([material.correct(net, x, case.y) for _ in range(200)]).float().mean())
            for x in (theirs, result.adversarial)
        ]
        figures = [f"{100 * share:.1f}" for share in (*shares, result.robust_accuracy)]
        table(name, *figures, f"{seconds:.0f}", f"{result.seconds:.1f}")


def distances(folder: Path) -> None:
    import duels  # noqa: F401  (lets adv-lib load)
    from adv_lib import attacks as adv_lib

    peers = {
        "Linf": {
            "FMN": partial(adv_lib.fmn, norm=float("inf"), α_init=10),
            "PDPGD": partial(adv_lib.pdpgd, norm=float("inf")),
        },
        "L2": {"DDN": adv_lib.ddn, "FMN": partial(adv_lib.fmn, norm=2), "ALMA": partial(adv_lib.alma, distance="l2")},
        "L1": {"FMN": partial(adv_lib.fmn, norm=1), "PDPGD": partial(adv_lib.pdpgd, norm=1)},
        "L0": {"FMN": partial(adv_lib.fmn, norm=0), "sigma-zero": adv_lib.sigma_zero},
    }
    table("Model", "Norm", "Best of adv-lib", "Its median", "feint's", "Its seconds", "feint's")
    for name in ("mnist_cnn_a_adv", "cifar_resnet2b"):
        for norm, rivals in peers.items():
            case = material.case(folder, name, getattr(feint, norm)(), 64)
            net, right = case.model.requires_grad_(False), material.correct(case.model, case.x, case.y)
            x, y = case.x[right], case.y[right]

            def median(examples: Tensor, case: material.Case = case, x: Tensor = x, y: Tensor = y) -> float:
                sizes = case.threat.size(examples.detach() - x)
                return float(sizes.masked_fill(material.correct(case.model, examples, y), torch.inf).median())

            outcomes = {}
            for rival, attack in rivals.items():
                steps = "steps" if rival in ("FMN", "DDN") else "num_steps"
                seconds, examples = timed(partial(attack, net, x, y, **{steps: 1000}))
                outcomes[rival] = median(examples), seconds
            best = min(outcomes, key=outcomes.__getitem__)
            result = feint.evaluate(net, (x, y), case.threat)
            medians = [f"{value:.4g}" for value in (outcomes[best][0], median(result.adversarial))]
            table(name, norm, best, *medians, f"{outcomes[best][1]:.1f}", f"{result.seconds:.1f}")


def timed(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    start = time.perf_counter()
    outcome = call()
    return time.perf_counter() - start, outcome


if __name__ == "__main__":
    for part in (hard, trades, resnets, masked, random, distances):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            print(f"\n## {part.__name__}\n")
            part(Path(sys.argv[1]))
