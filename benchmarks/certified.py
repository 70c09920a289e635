"""What certified training proves, and the processor time that it takes on one thread.

python benchmarks/certified.py mnist MNIST_FOLDER OUT_FOLDER
python benchmarks/certified.py bounds|lipschitz|smoothing
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import feint
from feint import demo

_DIGIT_EPOCHS = 10


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 64, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def timed(build: Any, data: Any, threat: Any, method: str, options: dict[str, Any]) -> tuple[feint.Model, str]:
    torch.manual_seed(0)
    began = time.process_time()
    trained = feint.train(build(), data, threat, method, **options)
    return trained.model, f"{time.process_time() - began:.0f} s"


def mnist(folder: Path, out: Path, quick: bool) -> None:
    """IBP with its defaults, proved on all the test digits."""
    threat, test = feint.Linf(0.3), folder / "t10k-images-idx3-ubyte.gz"
    options = {"out": out, "progress": True} | ({"epochs": 1, "limit": 500} if quick else {})
    _, seconds = timed(network, folder / "train-images-idx3-ubyte.gz", threat, "ibp", options)
    header("Training", "Bounds", "Clean", "Unbroken", "Certified")
    for method in ("ibp", "alpha-crown"):
        result = feint.certify(out, test, threat, method=method, effort="quick", limit=50 if quick else None)
        row(seconds, method, result.clean_accuracy, result.robust_accuracy, result.certified_accuracy)


def on_digits(threat: Any, methods: list[str], proofs: dict[str, dict[str, Any]], quick: bool) -> None:
    """The demo's network and digits, with each method under each kind of proof."""
    header("Method", "Training", "Clean", *proofs)
    for method in methods:
        options = {"epochs": 1 if quick else _DIGIT_EPOCHS, "validation": 100}
        model, seconds = timed(demo.network, demo.digits("train"), threat, method, options)
        few = {"limit": 10} if quick else {}
        results = [feint.certify(model, demo.digits(), threat, **proof | few) for proof in proofs.values()]
        row(f"`{method}`", seconds, results[0].clean_accuracy, *(result.certified_accuracy for result in results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["mnist", "bounds", "lipschitz", "smoothing"])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--methods", nargs="+", help="only these rows")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.table == "mnist":
        mnist(*arguments.folders, arguments.quick)
        return
    threat, methods, proofs = {
        "bounds": (
            feint.Linf(0.2),
            ["pgd", "ibp", "crownibp", "mtlibp"],
            {f"Certified by `{name}`": {"method": name, "effort": "quick"} for name in ("ibp", "crown")},
        ),
        "lipschitz": (
            feint.L2(1),
            ["plain", "parseval", "lmt", "lmt+groupsort", "lmt+groupsort+parseval", "lmt+nonexpansive"],
            {"Certified": {"method": "lipschitz", "effort": "quick"}},
        ),
        "smoothing": (
            feint.L2(0.5),
            ["plain", "gaussiannoise", "smoothing"],
            {"Certified": {"sigma": 0.25, "draws": 1000, "limit": 200}},
        ),
    }[arguments.table]
    on_digits(threat, arguments.methods or methods, proofs, arguments.quick)


if __name__ == "__main__":
    main()
