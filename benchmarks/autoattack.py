"""`feint.evaluate` beside pyautoattack's standard suite: the time of the whole call, and who breaks what.

python benchmarks/autoattack.py MATERIAL [--fashion DATA WEIGHTS] [--imagenet] [--only NAME ...] [--cache FILE]
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import fashion
import material
import torch
from material import Case
from pyautoattack import AutoAttack
from torch import Tensor

import feint
from feint.core import hardware
from feint.core.oracle import Oracle

SEEDS = (0, 1, 2)
HEADER = (
    "| Model | Threat | Samples | Unbroken by AutoAttack | by feint | Broken only by AutoAttack | only by feint"
    " | AutoAttack, s | feint, s | Ratio |\n|---|---|" + "---:|" * 8
)


def unbroken(case: Case, attack: Callable[[], Tensor]) -> tuple[float, set[int]]:
    """The seconds that `attack` takes, and the samples that hold when its examples are scored here."""
    start = time.perf_counter()
    examples = attack()
    seconds = time.perf_counter() - start
    assert (case.threat.size(examples - case.x) <= case.threat.eps * (1 + 1e-3)).all()
    return seconds, set(material.correct(case.model, examples, case.y).nonzero()[:, 0].tolist())


def autoattack(case: Case, version: str = "standard") -> tuple[float, set[int]]:
    net = copy.deepcopy(case.model).requires_grad_(False)
    suite = AutoAttack(net, norm=case.threat.norm, eps=case.threat.eps, seed=0, version=version, device=case.x.device)
    return unbroken(case, lambda: suite.run_standard_evaluation(case.x, case.y, batch_size=250)[0])


def evaluate(case: Case, seed: int, suite: str | None = None) -> tuple[float, set[int]]:
    job = case.model, (case.x, case.y), case.threat
    return unbroken(case, lambda: feint.evaluate(*job, seed=seed, suite=suite).adversarial)


def share_in_model(case: Case) -> float:
    """The share of `evaluate`'s time that goes on passes through the model and its twins, with their losses."""
    inside, one_pass = 0.0, Oracle._pass

    def timed(*arguments: object) -> list[Tensor]:
        nonlocal inside
        start = time.perf_counter()
        answer = one_pass(*arguments)
        inside += time.perf_counter() - start
        return answer

    with patch.object(Oracle, "_pass", timed):
        seconds, _ = evaluate(case, 0)
    return inside / seconds


def without_bfloat16(case: Case) -> float:
    with patch.object(hardware, "has_bfloat16", lambda device: False):
        return evaluate(case, 0)[0]


def line(
    name: str, case: Case, theirs: tuple[float, set[int]], ours: list[tuple[float, set[int]]], *more: str
) -> float:
    """Print a row of the table, and return its ratio."""
    seconds, held = theirs[0], set(theirs[1])
    mean = statistics.mean(taken for taken, _ in ours)
    counts = [(len(left), len(left - held), len(held - left)) for _, left in ours]
    cells = [name, case.threat, len(case.x), len(held)]
    cells += [", ".join(map(str, column)) for column in zip(*counts, strict=True)]
    cells += [f"{seconds:.0f}", f"{mean:.2f}", f"{seconds / mean:.3g}", *more]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return seconds / mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--fashion", nargs=2, type=Path, help="add the models that fashion.py trained")
    parser.add_argument("--imagenet", action="store_true", help="add ResNet-18 on 32 images")
    parser.add_argument("--only", nargs="+", help="run only the models with these names")
    parser.add_argument("--cache", type=Path, help="keep AutoAttack's results here; not for published ratios")
    options = parser.parse_args()

    cases = material.reference(options.material)
    reference, low = list(cases), hardware.has_bfloat16(torch.device("cpu"))
    cases += fashion.cases(*options.fashion) if options.fashion else []
    cases += [material.imagenet(options.material, feint.Linf(0.25 / 255), 32)] if options.imagenet else []
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    more = ["In the model", *["Ratio without bfloat16"] * low]
    print(HEADER.replace("\n", "".join(f" {name} |" for name in more) + "\n") + "---:|" * len(more))
    ratios = []
    for case in (case for case in cases if not options.only or case.name in options.only):
        ours = [evaluate(case, seed) for seed in SEEDS]
        seconds, theirs = cache.get(key := f"{case.name} {case.threat}") or autoattack(case)
        if options.cache:
            cache[key] = seconds, sorted(theirs)
            options.cache.write_text(json.dumps(cache))
        cells = [f"{share_in_model(case):.0%}", *([f"{seconds / without_bfloat16(case):.3g}"] if low else [])]
        ratio = line(case.name, case, (seconds, theirs), ours, *cells)
        ratios += [ratio] if any(case is other for other in reference) else []
    if ratios:
        print(f"\nGeometric mean over the reference rows: {statistics.geometric_mean(ratios):.0f}")


if __name__ == "__main__":
    main()
