"""Randomized smoothing beside the bare model and ART, and what the sequential test saves.

python benchmarks/smoothing.py MATERIAL [--busy]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import material
import numpy as np
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from material import Case

import feint

FIXED = [("mnist_cnn_a_adv", 0.25, 32, 20_000), ("cifar_resnet2b", 0.06, 32, 20_000), ("mnist_trades", 0.25, 8, 5000)]
PEER_SAMPLES = 3
"""ART takes one sample at a time, so a few give its pace."""
SEQUENTIAL = [("mnist_cnn_a_adv", 0.25, 0.25), ("mnist_cnn_a_adv", 0.25, 0.5), ("cifar_kw_l2_36", 0.12, 0.12)]
BATCHES = (64, 256, 1024)


def seconds(call: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return clock() - start


@torch.inference_mode()
def best_batch(case: Case, clock: Callable[[], float]) -> tuple[float, int]:
    """The bare model's seconds for one draw that is given to it, and the batch size at which that is least."""
    inputs = [case.x[:1] + 0.1 * torch.randn(size, *case.x.shape[1:]) for size in BATCHES]
    times = [np.median([seconds(lambda x=x: case.model(x), clock) for _ in range(7)]) / len(x) for x in inputs]
    return min(zip(times, BATCHES, strict=True))


def fixed(case: Case, sigma: float, draws: int, clock: Callable[[], float]) -> list[str]:
    """The samples are unlabelled, so that feint too takes every draw on each."""
    bare, batch = best_batch(case, clock)
    peer = PyTorchRandomizedSmoothing(
        case.model, torch.nn.CrossEntropyLoss(), case.x.shape[1:], 10, sample_size=100, scale=sigma, device_type="cpu"
    )
    found = {}

    def ours(draws: int) -> None:
        found["feint"] = feint.certify(case.model, case.x, feint.L2(), sigma=sigma, draws=draws).rows.proved.clip(0)

    def theirs(draws: int) -> None:
        found["ART"] = peer.certify(case.x[:PEER_SAMPLES].numpy(), draws, batch)[1]

    ours(100), theirs(100)  # both import libraries on first use
    slow, quick = seconds(lambda: theirs(draws), clock), seconds(lambda: ours(draws), clock)
    slow, quick = slow / PEER_SAMPLES / (draws + 100), quick / len(case.x) / (draws + 100)
    radii = [f"{found[side][:PEER_SAMPLES].mean():.3f}" for side in ("ART", "feint")]
    paces = [f"{pace * 1e6:.1f}" for pace in (bare, slow, quick)]
    return [f"{len(case.x)} x {draws:,}", *radii, *paces, f"{quick / bare:.2f}", f"{slow / quick:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--busy", action="store_true", help="count processor time on one thread, for a busy machine")
    options = parser.parse_args()
    if options.busy:
        torch.set_num_threads(1)
    clock, scale = (time.process_time, 10) if options.busy else (time.perf_counter, 1)
    print("| Model | Sigma | Draws | ART's mean radius | feint's | Bare model, µs | ART | feint | Of bare | Ratio |")
    print("|---" + "|---:" * 9 + "|")
    for name, sigma, count, draws in FIXED:
        case = material.case(options.material, name, feint.L2(), count)
        case.model.requires_grad_(False)
        print("|", " | ".join([name, str(sigma), *fixed(case, sigma, draws // scale, clock)]), "|", flush=True)
    print("\n| Model | Sigma | L2 radius | Samples | Certified | Draws a sample | Times fewer than 100,000 |")
    print("|---" + "|---:" * 6 + "|")
    for name, sigma, eps in SEQUENTIAL:
        case = material.case(options.material, name, feint.L2(eps), 200 // scale)
        result = feint.certify(case.model, (case.x, case.y), case.threat, sigma=sigma)
        draws = result.rows.forward.mean()
        figures = f"{result.samples} | {result.certified_accuracy:.1%} | {draws:,.0f} | {100_000 / draws:.0f}"
        print(f"| {name} | {sigma} | {eps} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
