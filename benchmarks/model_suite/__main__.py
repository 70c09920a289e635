"""`evaluate` beside AutoAttack, sample by sample, on the suite; and the ablation of its portfolio.

cd benchmarks && python -m model_suite DIRECTORY [--only NAME ...] [--ablate] [--device cuda]

DIRECTORY holds data/DATASET_SPLIT.npz and, in checkpoints/, the published files. Trained weights and AutoAttack's
results are written there, and reused.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import material
from material import Case

import feint
from feint.evaluation.search import portfolio

from .models import MEMBERS, load_case
from .reference import ATTACK_NAMES, load_reference

SEEDS = (0, 1, 2)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def evaluate(case: Case, seed: int) -> tuple[set[int], feint.Result]:
    """Return the samples that stay correct when the examples are scored here, and the result."""
    result = feint.evaluate(case.model, (case.x, case.y), case.threat, seed=seed)
    return set(material.correct(case.model, result.adversarial, case.y).nonzero()[:, 0].tolist()), result


def compare(directory: Path, cases: list[Case]) -> None:
    print_row("Model", "Linf", "Samples", "Correct", *ATTACK_NAMES, "feint", "Only AutoAttack", "Only feint", "Doubts")
    for case in cases:
        reference = load_reference(directory, case)
        expected = reference[ATTACK_NAMES[-1]]
        runs = [evaluate(case, seed) for seed in SEEDS]
        counts = [(len(left), len(left - expected), len(expected - left), len(r.summary.doubts)) for left, r in runs]
        print_row(
            case.name,
            str(case.threat).removeprefix("Linf "),
            len(case.x),
            int(runs[0][1].rows.clean.sum()),
            *(len(reference[name]) for name in ATTACK_NAMES),
            *(", ".join(map(str, column)) for column in zip(*counts, strict=True)),
        )


def generate_ablations() -> Iterator[tuple[str, portfolio.Portfolio]]:
    """Yield the Linf portfolio without each of its attacks in turn."""
    complete = portfolio.get_portfolio("Linf")
    for stage in ("opening", "restarts"):
        recipes = getattr(complete, stage)
        for name in recipes:
            yield name, replace(complete, **{stage: {key: recipes[key] for key in recipes if key != name}})


def ablate(cases: list[Case]) -> None:
    print_row("Attack removed", *(case.name for case in cases))
    for name, reduced in [("none", portfolio.get_portfolio("Linf")), *generate_ablations()]:
        with patch.object(portfolio, "get_portfolio", return_value=reduced):
            runs = [evaluate(case, 0) for case in cases]
        print_row(name, *(f"{len(left)}{' (doubt)' if result.summary.doubts else ''}" for left, result in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=MEMBERS, default=MEMBERS, metavar="NAME")
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    cases = [load_case(options.directory, name, options.device) for name in options.only]
    if options.ablate:
        return ablate(cases)
    for title, held_out in (("Used in tuning", False), ("Held out", True)):
        print(f"\n{title}\n")
        compare(options.directory, [case for case in cases if MEMBERS[case.name].held_out == held_out])
    return None


if __name__ == "__main__":
    main()
