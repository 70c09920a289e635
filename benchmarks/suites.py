"""feint's AutoAttack suites beside the same versions of pyautoattack.

python benchmarks/suites.py MATERIAL
"""

import argparse
from pathlib import Path

import material
from autoattack import HEADER, autoattack, evaluate, line

from feint import L1, L2, Linf

ROWS = [
    ("standard", "mnist_madry_tiny", Linf(0.3), 250),
    ("standard", "cifar_resnet2b", Linf(2 / 255), 125),
    ("standard", "mnist_mmr_univ", L2(1.5), 200),
    ("standard", "mnist_mmr_univ", L1(5), 200),
    ("plus", "mnist_madry_tiny", Linf(0.3), 125),
    ("rand", "mnist_madry_tiny", Linf(0.3), 250),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    folder = parser.parse_args().material
    print(HEADER)
    for version, name, threat, count in ROWS:
        case = material.case(folder, name, threat, count)
        suite = "autoattack" if version == "standard" else f"autoattack-{version}"
        line(f"{name}, {version}", case, autoattack(case, version), [evaluate(case, 0, suite)])


if __name__ == "__main__":
    main()
