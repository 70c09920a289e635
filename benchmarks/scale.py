"""One one-core worker beside two, on a job of several minutes.

python benchmarks/scale.py MATERIAL [--on process ray1 ray2 devices] [--samples N]

It runs in a network namespace with loopback only, where it starts a Ray cluster as the tests do. A time is that of the
whole call, so it includes attaching, starting the workers and their imports.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import sealed_ray

NAME, EPS, TEST_SET = "mnist_cnn_a_adv", 0.3, 10_000
PLACES = {
    "process": "One process on one core",
    "ray1": "One worker of a Ray cluster",
    "ray2": "Two workers of a Ray cluster",
    "devices": "Two local workers, `--device cpu,cpu`",
}
CPUS = {"ray1": 1, "ray2": 2}


def measure(options: argparse.Namespace) -> bool:
    import material
    import numpy as np
    import torch

    import feint

    case = material.case(options.material, NAME, feint.Linf(EPS), min(options.samples, TEST_SET))
    rows = torch.arange(options.samples) % TEST_SET
    data = case.x[rows], case.y[rows]

    def timed(place: str) -> tuple[feint.Result, float]:
        devices = ["cpu"] * (2 if place == "devices" else 1)
        torch.set_num_threads(len(devices))  # local workers divide these among them
        with sealed_ray.cluster(CPUS[place]) if place in CPUS else nullcontext() as address:
            started = time.perf_counter()
            result = feint.evaluate(case.model, data, case.threat, device=devices, ray=address, shards=2)
            return result, time.perf_counter() - started

    print(f"`evaluate` of {NAME} at Linf {EPS}, on {options.samples:,} samples\n")
    print("| Where | Seconds | Speed-up | Robust accuracy | Rows, examples and cost equal the first |")
    print("|---|---:|---:|---:|---|")
    first, times, equal = None, {}, []
    for place in options.on:
        result, times[place] = timed(place)
        first = result if first is None else first
        columns = zip(vars(result.rows).values(), vars(first.rows).values(), strict=True)
        same = all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in columns)
        equal.append(same and result.adversarial.equal(first.adversarial) and result.cost == first.cost)
        figures = f"{times[place]:.1f} | {times[options.on[0]] / times[place]:.2f} | {result.robust_accuracy:.2%}"
        print(f"| {PLACES[place]} | {figures} | {'yes' if equal[-1] else 'NO'} |", flush=True)
    if times.keys() >= CPUS.keys():
        print(f"\nOn a cluster, two workers are {times['ray1'] / times['ray2']:.2f} times as fast as one.")
    return all(equal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--on", nargs="+", choices=PLACES, default=["process", "ray1", "ray2"])
    parser.add_argument("--samples", type=int, default=24_000, help="the test set repeats to make up so many")
    options = parser.parse_args()
    if CPUS.keys().isdisjoint(options.on) or sealed_ray.is_sealed():
        return int(not measure(options))
    if (reason := sealed_ray.obstacle()) is not None:
        parser.error(f"{reason}. Give --on process devices.")
    return sealed_ray.run_sealed(sys.argv).returncode


if __name__ == "__main__":
    sys.exit(main())
