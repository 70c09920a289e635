"""Every attack beside the fastest of Foolbox, torchattacks, adv-lib and ART that has it.

python benchmarks/attacks.py MATERIAL [--family NAME ...] [--only ATTACK ...] [--setting NAME ...] [--cache FILE]
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import material
import numpy as np
import torch
from duels import Duel
from material import Case
from torch import Tensor

import feint

FAMILIES = ("gradient", "minimal", "fast_minimal", "black_box")
MODELS = {"mnist": "mnist_trades", "cifar": "cifar_resnet2b"}
_SHORT_CALL = 1.0


def measure(duel: Duel, case: Case, attack: Callable[[], Tensor], clock: Callable[[], float]) -> tuple[float, float]:
    """The seconds of the whole call, and the samples broken or the median distance, as scored here."""
    times: list[float] = []
    while sum(times) < _SHORT_CALL and len(times) < 5:  # a short call counts with its best time
        torch.manual_seed(0), np.random.seed(0)
        start = clock()
        examples = attack().detach()
        times.append(clock() - start)
    right = material.correct(case.model, case.x, case.y)
    won = material.correct(case.model, examples, aims(duel, case)) == duel.targeted
    distances = duel.threat.size(examples - case.x).where(won, torch.inf)[right]
    if duel.threat.eps is None:
        return min(times), float(distances.median())
    return min(times), int((distances <= duel.threat.eps * (1 + 1e-3)).sum())


def aims(duel: Duel, case: Case) -> Tensor:
    return (case.y + duel.targeted) % (1000 if duel.setting == "imagenet" else 10)


def bare_seconds(case: Case, result: feint.Result, clock: Callable[[], float]) -> float:
    """What the user's model alone would take for the passes that the attack made, at its best batch size."""
    net, best = copy.deepcopy(case.model).requires_grad_(False), []
    for size in (8,) if case.x[0].numel() > 10_000 else (64, 256):
        x = case.x[torch.arange(size) % len(case.x)].requires_grad_(result.cost.backward > 0)
        for _ in range(3):
            start = clock()
            scores = net(x)
            middle = clock()
            if x.requires_grad:
                torch.autograd.grad(scores.sum(), x)
            best.append(((middle - start) * result.cost.forward + (clock() - middle) * result.cost.backward) / size)
    return min(best)


def row(duel: Duel, folder: Path, cache: dict[str, list[float]], clock: Callable[[], float]) -> list[str]:
    if duel.setting == "imagenet":
        case = material.imagenet(folder, duel.threat, duel.count)
    else:
        case = material.case(folder, MODELS[duel.setting], duel.threat, duel.count)
    results = []

    def ours() -> Tensor:
        target = aims(duel, case) if duel.targeted else None
        results.append(feint.attack(case.model, (case.x, case.y), duel.threat, duel.attack, target=target))
        return results[-1].adversarial

    seconds, strength = measure(duel, case, ours, clock)
    name = duel.attack.name + ", targeted" * duel.targeted
    labels = [name, str(duel.threat), duel.effort, f"{duel.setting}, {duel.count}"]
    frozen, peers = copy.deepcopy(case.model).requires_grad_(False), {}
    for library, peer in duel.peers.items():
        key = " ".join([*labels, library])
        if key not in cache:
            cache[key] = measure(duel, case, partial(peer, frozen, case.x.clone(), aims(duel, case)), clock)
        peers[library] = cache[key]
    library = min(peers, key=lambda library: peers[library][0])
    theirs, their_strength = peers[library]
    bare = bare_seconds(case, results[-1], clock)
    figures = [f"{their_strength:.4g}", f"{strength:.4g}", f"{theirs:.2f}", f"{seconds:.2f}", f"{bare:.2f}"]
    return [*labels, library, *figures, f"{theirs / seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--only", nargs="+", help="class names of attacks")
    parser.add_argument("--setting", nargs="+", default=[*MODELS, "imagenet"])
    parser.add_argument("--cache", type=Path, help="keep the peers' results here; not for published ratios")
    parser.add_argument("--busy", action="store_true", help="count processor time on one thread, for a busy machine")
    options = parser.parse_args()
    if options.busy:
        torch.set_num_threads(1)
    clock = time.process_time if options.busy else time.perf_counter
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    print("| Attack | Threat | Effort | Samples | Fastest peer | Peer's result | feint's", end="")
    print(" | Peer, s | feint, s | Bare model, s | Ratio |\n" + "|---" * 5 + "|---:" * 6 + "|")
    for family in options.family:
        for duel in import_module(f"duels.{family}").DUELS:
            if duel.setting in options.setting and (not options.only or duel.attack.name in options.only):
                print("|", " | ".join(row(duel, options.material, cache, clock)), "|", flush=True)
                if options.cache:
                    options.cache.write_text(json.dumps(cache))


if __name__ == "__main__":
    main()
