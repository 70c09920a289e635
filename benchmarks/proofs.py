"""Proofs: CROWN beside auto_LiRPA's, ACAS Xu beside Marabou, and what branching decides.

python benchmarks/proofs.py MATERIAL_FOLDER [--only crown,acas,marabou] [--quick]

The parts `branching`, `hard` and `default` count processor time on one thread, and run only when they are named.
"""

import argparse
import csv
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest import mock

import material
import numpy as np
import torch
from torch import Tensor

import feint
from feint.proofs import classifier, margins, region_of, trace

HARD = "1406 2244 6605 4974 7027 9754 4633 1105 4479 9751 7903 3542 9680 3343 333 4963 758 4432 1028 8847"
"""MNIST test images that alpha-beta-CROWN's authors list as missed by most attacks on mnist_madry_tiny."""
SETS = {"mnist_cnn_a_adv": ("mnist", "0.3"), "cifar_cnn_a_mix": ("cifar10", "2/255")}
_EVERY, _MARABOU_SECONDS = 16, 45


def timed[T](work: Callable[[], T], clock: Callable[[], float] = time.perf_counter) -> tuple[T, float]:
    start = clock()
    return work(), clock() - start


@contextmanager
def processor_time() -> Iterator[None]:
    """Limits count the time that one thread ran, so that other work on the machine changes nothing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch("time.monotonic", time.process_time):
        yield
    torch.set_num_threads(threads)


def _our_crown(case: material.Case) -> Tensor:
    graph = trace(case.model, case.x)
    size = classifier.batch_of(graph, case.x, "crown")
    batches = zip(case.x.split(size), case.y.split(size), strict=True)
    return torch.cat([margins(graph, region_of(graph, case.threat, x), y) for x, y in batches])


def _peer_crown(case: material.Case, count: int, mode: str, size: int) -> Tensor:
    """It gets the normalisation moved out of the model, and is spared the upper bounds."""
    with warnings.catch_warnings(action="ignore"):
        from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

        normalise, eye, found = case.model[0], torch.eye(10), []
        peer = BoundedModule(case.model[1:], case.x[:1], bound_opts={"conv_mode": mode})
        for x, y in zip(case.x[:count].split(size), case.y[:count].split(size), strict=True):
            low, high = (normalise((x + side * case.threat.eps).clamp(0, 1)) for side in (-1, 1))
            box = BoundedTensor(normalise(x), PerturbationLpNorm(norm=np.inf, x_L=low, x_U=high))
            found.append(peer.compute_bounds((box,), C=eye[y, None] - eye, method="CROWN", bound_upper=False)[0])
    return torch.cat(found)


@torch.no_grad()
def crown(folder: Path, quick: bool) -> None:
    case = material.case(folder, "cifar_resnet2b", feint.Linf(2 / 255), 2 if quick else 100)
    case.model.requires_grad_(False)
    _peer_crown(case, 1, "patches", 1)
    settings = [(mode, size) for mode in ("patches", "matrix") for size in ((2,) if quick else (1, 4, 12))]
    best = min(settings, key=lambda setting: timed(lambda: _peer_crown(case, 12, *setting))[1])
    ours, theirs = timed(lambda: _our_crown(case)), timed(lambda: _peer_crown(case, len(case.x), *best))
    rivals = torch.arange(10) != case.y[:, None]
    print("| CROWN | Certified | Mean bound on a lead | Seconds | Times feint's |\n|---|---:|---:|---:|---:|")
    for name, (leads, seconds) in (("feint", ours), ("auto_LiRPA ({}, batches of {})".format(*best), theirs)):
        certified = int(((leads > 0) | ~rivals).all(1).sum())
        print(f"| {name} | {certified} | {leads[rivals].mean():.4f} | {seconds:.1f} | {seconds / ours[1]:.2f} |")


def _instances(folder: Path) -> list[tuple[str, str, str]]:
    home = folder / "vnncomp2021" / "acasxu"
    with (home / "answers.csv").open(newline="") as file:
        return [(str(home / row["onnx"]), str(home / row["vnnlib"]), row["answer"]) for row in csv.DictReader(file)]


def _tally(name: str, runs: list[tuple[str, float]], expected: list[str]) -> str:
    answers, seconds = zip(*runs, strict=True)
    right, unknown = sum(map(str.__eq__, answers, expected, strict=True)), answers.count("unknown")
    return f"| {name} | {right} | {len(runs) - right - unknown} | {unknown} | {sum(seconds):.1f} | {max(seconds):.1f} |"


_TALLY = "| Right | Wrong | Undecided | Seconds in all | Slowest |\n|---|---:|---:|---:|---:|---:|"


def acas(folder: Path, quick: bool) -> None:
    instances = _instances(folder)[:: 100 if quick else 1]
    verdicts = [feint.verify(network, spec, timeout=116) for network, spec, _ in instances]
    runs = [(verdict.answer, verdict.seconds) for verdict in verdicts]
    print(f"| All {len(runs)} instances {_TALLY}")
    print(_tally("`feint.verify`", runs, [answer for *_, answer in instances]))


def _command(words: list[str], limit: float) -> tuple[str, float]:
    """The answer that a module prints when it is run, and how long that took up to the limit."""
    try:
        done, seconds = timed(
            lambda: subprocess.run([sys.executable, "-m", *words], capture_output=True, timeout=limit)
        )
    except subprocess.TimeoutExpired:
        return "unknown", limit
    answers = {"sat", "unsat"}.intersection(done.stdout.decode().splitlines())
    return answers.pop() if answers else "unknown", seconds


def marabou(folder: Path, quick: bool) -> None:
    instances = _instances(folder)[100:101] if quick else _instances(folder)[::_EVERY]
    options = ["--verbosity", "0", "--snc", "--num-workers", str(max(2, torch.get_num_threads()))]
    tools = {"`feint verify`": (["feint", "verify"], []), "Marabou": (["maraboupy"], options)}
    print(f"| {len(instances)} instances {_TALLY}")
    for name, (start, end) in tools.items():
        runs = [_command([*start, network, spec, *end], _MARABOU_SECONDS) for network, spec, _ in instances]
        print(_tally(name, runs, [answer for *_, answer in instances]), flush=True)


@processor_time()
def branching(folder: Path, quick: bool) -> None:
    print("| Model | Linf | Right | Unbroken | CROWN | Optimised CROWN | Left open | With 30 s | Decided | Seconds |")
    print("|---|---|---:|---:|---:|---:|---:|---:|---:|---:|")
    for name, (source, eps) in SETS.items():
        net, threat = material.model(folder, name), feint.Linf(float(Fraction(eps)))
        data = material.samples(net, folder / source / "sdp200.npz", 0, 1 if quick else 50)
        before = feint.certify(net, data, threat)
        after, seconds = timed(partial(feint.certify, net, data, threat, prove=0.1 if quick else 30), time.process_time)
        left, certified = before.status == "unbroken", before.counts["certified"]
        cells = [name, eps, before.samples - before.counts["misclassified"], certified + left.sum()]
        cells += [certified - before.certified_by.get("alpha-crown", 0), certified, left.sum()]
        cells += [after.counts["certified"], (after.status[left] != "unbroken").sum(), f"{seconds:.0f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


@processor_time()
def hard(folder: Path, quick: bool) -> None:
    """With the attacks off, so that the proofs see every sample."""
    case = material.case(folder, "mnist_madry_tiny", feint.Linf(0.3), 10_000)
    rows = [int(row) for row in HARD.split()][: 1 if quick else None]
    with mock.patch("feint.evaluation.evaluator.Evaluator._search", lambda *arguments: []):
        result = feint.certify(case.model, (case.x[rows], case.y[rows]), case.threat, prove=0.1 if quick else 5)
    print("| Hard samples | Certified | Broken by branching | Left open |\n|---:|---:|---:|---:|")
    print("| {} | {certified} | {broken} | {unbroken} |".format(len(rows), **result.counts))


@processor_time()
def default(folder: Path, quick: bool) -> None:
    print("| Model | Threat | Certified | `evaluate`, s | With no proofs, s |\n|---|---|---:|---:|---:|")
    for case in material.reference(folder)[: 1 if quick else None]:

        def run(case: material.Case = case) -> tuple[feint.Result, float]:
            return timed(lambda: feint.evaluate(case.model, (case.x, case.y), case.threat), time.process_time)

        with mock.patch("feint.evaluation.request.graph_for", lambda *arguments, **options: (None, [])):
            bare = min(run()[1], run()[1])
        (result, first), (_, second) = run(), run()
        print(f"| {case.name} | {case.threat} | {result.counts['certified']} | {min(first, second):.2f} | {bare:.2f} |")


def main() -> None:
    parts = {part.__name__: part for part in (crown, acas, marabou, branching, hard, default)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--only", default="crown,acas,marabou", help=f"any of {','.join(parts)}")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    for name in options.only.split(","):
        parts[name](options.material, options.quick)
        print(flush=True)


if __name__ == "__main__":
    main()
