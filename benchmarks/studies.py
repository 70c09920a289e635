"""CLEVER beside ART's, with as many sampled gradients for each class.

python benchmarks/studies.py MATERIAL [--quick]
"""

import argparse
import time
from pathlib import Path

import material
import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from art.metrics import clever_u

import feint
from feint import L2, Linf

ROWS = [("mnist_madry_tiny", Linf(0.5), 3), ("mnist_mmr_univ", L2(5), 3), ("cifar_resnet2b", L2(2), 2)]


def ours(case: material.Case, batches: int, points: int) -> list[float]:
    study = feint.studies.Clever(case.threat, batches, points, compare=False)
    return feint.study(study, case.model, (case.x, case.y)).details["samples"].column("CLEVER (estimate)")


def theirs(case: material.Case, batches: int, points: int) -> list[float]:
    """ART draws `pool_factor` times `batch_size` points, and takes `pool_factor` gradients at a time."""
    net, norm = case.model.eval().requires_grad_(False), {"Linf": np.inf, "L2": 2}[case.threat.norm]
    classifier = PyTorchClassifier(net, torch.nn.CrossEntropyLoss(), case.x.shape[1:], 10, clip_values=(0, 1))
    np.random.seed(0)
    return [
        clever_u(classifier, x, batches, points, case.threat.eps, norm, pool_factor=batches, verbose=False)
        for x in case.x.numpy()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    batches, points = (4, 2) if arguments.quick else (100, 20)
    print("| Model | Ball | Samples | ART's estimates | feint's | ART, s | feint, s | Ratio |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for name, threat, count in ROWS:
        case = material.case(arguments.material, name, threat, 20)
        right = material.correct(case.model, case.x, case.y).nonzero()[:count, 0]
        case = material.Case(name, case.model, case.x[right], case.y[right], threat)
        ours(case, 2, 2)  # imports are no part of either side's time
        texts, seconds = [], []
        for side in (theirs, ours):
            start = time.perf_counter()
            texts.append(", ".join(f"{estimate:.3f}" for estimate in side(case, batches, points)))
            seconds.append(time.perf_counter() - start)
        times = f"{seconds[0]:.1f} | {seconds[1]:.2f} | {seconds[0] / seconds[1]:.1f}"
        print(f"| {name} | {threat} | {count} | {' | '.join(texts)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
