"""Exact answers on scikit-learn's breast-cancer data, beside the search by queries and ART's tools for trees.

python benchmarks/tables.py [MATERIAL]

It reads no material. Features are scaled to [0, 1], and the models are fitted here on three quarters of the rows.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import DecisionTreeAttack, HopSkipJump
from art.estimators.classification import SklearnClassifier
from art.metrics import RobustnessVerificationTreeModelsCliqueMethod
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale
from sklearn.tree import DecisionTreeClassifier

import feint
from feint.attacks import FeatureSearch, RegionApprox

FEATURES, LABELS = load_breast_cancer(return_X_y=True)
TRAIN_X, X, TRAIN_Y, Y = train_test_split(minmax_scale(FEATURES).clip(0, 1), LABELS, random_state=0)
EXACT = [
    *((feint.Linf(eps), len(X)) for eps in (0.02, 0.05, 0.1, 0.2, None)),
    (feint.L2(0.1), 40),
    (feint.L2(), 8),
    (feint.L1(0.2), 20),
    (feint.L1(), 4),
]
"""Each threat, and how many test rows it is run on."""
QUERIED, VERIFIED, VERIFIED_AT = 6, 40, 0.05


def timed[T](job: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def exact(forest: Any) -> None:
    print("| Threat | Samples | Robust | Certified | Median distance | Undecided | s a sample |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for threat, count in EXACT:
        result, seconds = timed(partial(feint.evaluate, forest, (X[:count], Y[:count]), threat))
        rows = result.rows
        if threat.eps is None:
            figures = f"- | - | {np.median(rows.distance):.4f} | {((rows.clean > 0) & ~rows.exact).sum()}"
        else:
            figures = (
                f"{result.robust_accuracy:.1%} | {result.certified_accuracy:.1%} | - | {result.counts['unbroken']}"
            )
        print(f"| {threat} | {count} | {figures} | {seconds / count:.3f} |")


def distances(name: str, model: Any, count: int, peer: Callable[[Any], Any], *attacks: feint.attacks.Attack) -> None:
    """All start from the model's own answers, and are scored here."""
    x = X[:count]

    def ours(job: Callable[..., feint.Result], *attack: object) -> np.ndarray:
        return job(model, x, feint.Linf(), *attack).adversarial

    theirs = peer(SklearnClassifier(model, clip_values=(0, 1)))
    jobs = {
        "evaluate": partial(ours, feint.evaluate),
        **{attack.name: partial(ours, feint.attack, attack) for attack in attacks},
        f"ART's {type(theirs).__name__}": partial(theirs.generate, x),
    }
    for method, job in jobs.items():
        found, seconds = timed(job)
        fooled = model.predict(found) != model.predict(x)
        median = np.median(np.where(fooled, np.abs(found - x).max(1), np.inf))
        print(f"| {name} | {count} | {method} | {fooled.sum()} | {median:.4f} | {seconds:.2f} |")


def verified(name: str, model: Any) -> None:
    x, y = X[:VERIFIED], Y[:VERIFIED]

    def peer() -> float:
        verifier = RobustnessVerificationTreeModelsCliqueMethod(SklearnClassifier(model), verbose=False)
        return 1 - verifier.verify(x, np.eye(2)[y], VERIFIED_AT, nb_search_steps=1)[1]

    result, seconds = timed(partial(feint.certify, model, (x, y), feint.Linf(VERIFIED_AT)))
    share, peer_seconds = timed(peer)
    print(f"| {name} | {share:.1%} | {result.certified_accuracy:.1%} | {peer_seconds:.2f} | {seconds:.2f} |")


def main() -> None:
    torch.set_num_threads(1)
    np.random.seed(0)  # ART draws from it
    forest = RandomForestClassifier(100, max_depth=8, random_state=0).fit(TRAIN_X, TRAIN_Y)
    small = RandomForestClassifier(10, max_depth=4, random_state=0).fit(TRAIN_X, TRAIN_Y)
    tree = DecisionTreeClassifier(max_depth=8, random_state=0).fit(TRAIN_X, TRAIN_Y)
    boosted = GradientBoostingClassifier(n_estimators=20, random_state=0).fit(TRAIN_X, TRAIN_Y)
    feint.evaluate(small, X[:2], feint.Linf())  # the first job imports the solvers
    exact(forest)
    print("\n| Model | Samples | Method | Fooled | Median Linf distance | s |\n|---|---:|---|---:|---:|---:|")
    distances("One tree", tree, len(X), partial(DecisionTreeAttack, verbose=False))
    walk = partial(HopSkipJump, norm=np.inf, max_iter=15, max_eval=1000, batch_size=1000, verbose=False)
    distances("10 trees", small, QUERIED, walk, RegionApprox(), FeatureSearch())
    print("\n| Model | Certified by ART | by feint | ART, s | feint, s |\n|---|---:|---:|---:|---:|")
    verified("10 trees", small)
    verified("20 boosted trees", boosted)


if __name__ == "__main__":
    main()
