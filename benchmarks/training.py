"""`feint.train`: its defaults on MNIST, an epoch beside ART's, and every method on Fashion-MNIST.

python benchmarks/training.py MATERIAL FASHION_MNIST_FOLDER [--only mnist art fashion] [--cache FILE] [--quick]

Processes that are given one --cache share the rows of the Fashion-MNIST table, and a later one resumes it.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import material
import torch
from filelock import FileLock, Timeout
from torch import nn

import feint
from feint import demo
from feint.core.goal import Goal
from feint.core.oracle import Oracle
from feint.core.run import search
from feint.training.ascent import Ascent

BATCH, STEPS = 128, 10
FASHION = feint.Linf(0.1)
VARIANTS = {
    "severalthreats mode=average": {"mode": "average"},
    "jacobian order=2": {"order": 2},
    "ensemble bagging=true": {"bagging": True},
    "ensemble noise=0.1": {"noise": 0.1},
    "pgd+ensemble joint=true": {"joint": True},
}


def lenet() -> nn.Module:
    """Madry's network with no padding, and a quarter of its hidden units."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


def strided() -> nn.Module:
    """The small network of Wong and Kolter."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def fresh(build: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return build()


def clock() -> float:
    """On one thread, processor time: it is right on a busy machine too."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*names: str) -> None:
    print()
    row(*names)
    print("|---|" + "---:|" * (len(names) - 1))


class Whole(nn.Module):
    """ART's TRADES mistakes the first layer of a `Sequential` for the logits."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)


class Enough(Exception):
    """Stops a run once it has been timed."""


def mnist(options: argparse.Namespace) -> None:
    for build, tested in ((strided, 10_000), (lenet, 1000)):
        mnist_model(build, tested, options)


def mnist_model(build: Callable[[], nn.Module], tested: int, options: argparse.Namespace) -> None:
    from pyautoattack import AutoAttack

    data, threat, net, marks = options.material / "mnist", feint.Linf(0.3), fresh(build), {}
    short = {"epochs": 1, "limit": 300} if options.quick else {}
    start = clock()
    trained = feint.train(net, data, threat, progress=lambda stage, _: marks.setdefault(stage, clock()), **short)
    result = feint.evaluate(net, data, threat, limit=20 if options.quick else tested, keep_examples=False)
    heading("MNIST, Linf 0.3", "Training, s", "Epoch kept", "Test digits", "Clean", "Robust")
    kept, seconds = f"{trained.best_epoch} of {len(trained.history)}", f"{marks['Evaluating'] - start:.0f}"
    row(build.__name__, seconds, kept, result.samples, f"{result.clean_accuracy:.2%}", f"{result.robust_accuracy:.2%}")

    x, y = material.samples(net, data, 0, 2 if options.quick else options.checked)
    ours = material.correct(net, feint.evaluate(net, (x, y), threat).adversarial, y)
    suite = AutoAttack(net.requires_grad_(False), norm="Linf", eps=threat.eps, seed=0)
    theirs = material.correct(net, suite.run_standard_evaluation(x, y, batch_size=250)[0], y)
    heading("First test digits", "Unbroken by AutoAttack", "by feint", "Broken only by AutoAttack", "only by feint")
    row(len(x), *(int(held.sum()) for held in (theirs, ours, ours & ~theirs, theirs & ~ours)))


def art_epoch(net: nn.Module, x: torch.Tensor, y: torch.Tensor, eps: float, method: str) -> nn.Module:
    """ART's attack gets the whole batch, and not its default of 32."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainer, AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    model = PyTorchClassifier(Whole(net), nn.CrossEntropyLoss(), (1, 28, 28), 10, optimizer, clip_values=(0, 1))
    attack = ProjectedGradientDescent(
        model, eps=eps, eps_step=2.5 * eps / STEPS, max_iter=STEPS, num_random_init=1, batch_size=BATCH, verbose=False
    )
    if method == "pgd":
        trainer = AdversarialTrainer(model, attack, ratio=1)
    else:
        trainer = AdversarialTrainerTRADESPyTorch(model, attack, beta=6)
    trainer.fit(x.numpy(), nn.functional.one_hot(y, 10).numpy(), batch_size=BATCH, nb_epochs=1)
    return net


def art(options: argparse.Namespace) -> None:
    """feint's time includes its preparation."""

    def theirs(net: nn.Module, method: str, count: int) -> float:
        start = clock()
        art_epoch(net, x[:count], y[:count], 0.3, method)
        return clock() - start

    def ours(net: nn.Module, method: str, count: int) -> float:
        def stop(stage: str, share: float) -> None:
            if share == 1:
                raise Enough

        start, chosen = clock(), feint.training.by_name(method, {"steps": STEPS})
        with suppress(Enough):
            data = x[: count + 1], y[: count + 1]
            feint.train(net, data, feint.Linf(0.3), chosen, epochs=1, batch=BATCH, validation=1, progress=stop)
        return clock() - start

    x, y = material.samples(lenet(), options.material / "mnist", 0, 10_000)
    heading(f"One epoch, {STEPS} steps, batches of {BATCH}", "Samples", "ART, s", "feint, s", "Ratio")
    for name, build, batches in (("two strided convolutions", demo.network, 64), ("LeNet", lenet, 32)):
        count = BATCH * (batches // 4 if options.quick else batches)
        for method in ("pgd", "trades"):
            for side in (theirs, ours):
                side(fresh(build), method, BATCH)
            slow, quick = (side(fresh(build), method, count) for side in (theirs, ours))
            row(f"{method}, {name}", count, f"{slow:.2f}", f"{quick:.2f}", f"{slow / quick:.2f}")


def method_of(name: str) -> feint.training.Method:
    return feint.training.by_name(name.split()[0], VARIANTS.get(name))


def most_passes(name: str) -> int:
    """Fewer for the methods that do not train against an attacker who has the model."""
    budgeted = any(isinstance(member, feint.training.Budgeted) for member in method_of(name).members)
    return 10 if name == "plain" or (budgeted and name != "ensembleadversarial") else 4


def affordable(name: str, data: tuple[torch.Tensor, torch.Tensor], seconds: float) -> float:
    """How many samples the method takes in that time, any models that it trains first included.

    Processor time, unlike the clock, is right on a busy machine.
    """
    marks, epochs, count = defaultdict(list), 4, 8 * BATCH

    def mark(stage: str, share: float) -> None:
        marks[stage].append(time.process_time())
        if stage.startswith(f"Epoch {epochs}") and share == 1:
            raise Enough

    with suppress(Enough):
        shape = {"epochs": epochs, "batch": BATCH, "limit": count + 1, "validation": 1}
        feint.train(fresh(demo.network), data, FASHION, method_of(name), progress=mark, **shape)
    steps = [times for times in marks.values() if len(times) > 1]
    spent = sum(len(times) * statistics.median(b - a for a, b in pairwise(times)) for times in steps)
    return seconds * torch.get_num_threads() * epochs * count / spent


def under_plain_pgd(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    """40 steps on the model's own gradient of the textbook loss, which saturates where feint's does not."""

    def loss(scores: torch.Tensor, goal: Goal) -> torch.Tensor:
        return nn.functional.cross_entropy(scores, goal.classes, reduction="none")

    oracle, keys = Oracle.exact(feint.Model(net).bind(x[:8])), torch.arange(len(x)).numpy()
    found = search(Ascent(40, 0.01, objective=loss), oracle, FASHION, x, Goal(y), keys, stop_early=False)
    return float((material.correct(net, x, y) & material.correct(net, found.x, y)).float().mean())


def fashion_row(name: str, options: argparse.Namespace) -> dict[str, object]:
    data = material.samples(demo.network(), options.fashion / "train-images-idx3-ubyte.gz", 0, 60_000)
    test = material.samples(demo.network(), options.fashion, 0, 50 if options.quick else 1000)
    held = 20 if options.quick else 500
    seen = min(affordable(name, data, options.seconds), most_passes(name) * (len(data[0]) - held))
    epochs = max(4, math.ceil(seen / (len(data[0]) - held)))
    shape = {"epochs": epochs, "batch": BATCH, "limit": max(BATCH, round(seen / epochs)) + held, "validation": held}
    trained = feint.train(fresh(demo.network), data, FASHION, method_of(name), **shape)
    result = feint.evaluate(trained.net, test, FASHION, keep_examples=False)
    return {
        "name": name,
        "passes": seen / (len(data[0]) - held),
        "kept": f"{trained.best_epoch} of {epochs}",
        "clean": result.clean_accuracy,
        "plain": under_plain_pgd(trained.net, *test),
        "robust": result.robust_accuracy,
        "certified": result.certified_accuracy or 0,
        "collapsed": any(note.startswith("Catastrophic") for note in trained.notes),
    }


def fashion(options: argparse.Namespace) -> None:
    kinds = feint.training.METHODS.items()
    names = [name for name, kind in kinds if not kind.needs_boxes and "lmt" not in (name, kind.partner)]  # lmt is L2
    names = options.rows or [*names, *VARIANTS]
    cache = options.cache or Path(tempfile.mkdtemp()) / "rows.jsonl"
    cache.touch()

    def finished() -> dict[str, dict]:
        return {entry["name"]: entry for entry in map(json.loads, cache.read_text().splitlines())}

    def show(entry: dict) -> None:
        figures = (f"{entry[column]:.1%}" for column in ("clean", "plain", "robust", "certified"))
        row(
            f"`{entry['name']}`",
            f"{entry['passes']:.1f}",
            entry["kept"] + ", then collapsed" * entry["collapsed"],
            *figures,
        )

    columns = ("Method", "Passes over the data", "Epoch kept", "Clean", "Plain PGD", "`evaluate`", "Certified")
    heading(*columns)
    for name in names:
        with suppress(Timeout), FileLock(f"{cache}.{name}.lock", blocking=False):
            if name not in finished():
                try:
                    entry = fashion_row(name, options)
                except feint.InputError as error:
                    row(name, f"failed: {error}")
                    continue
                with cache.open("a") as file:
                    file.write(json.dumps(entry) + "\n")
                show(entry)
    heading(*columns)
    for entry in sorted(finished().values(), key=lambda entry: (-entry["robust"], -entry["clean"])):
        show(entry)


def main() -> None:
    parts = {part.__name__: part for part in (mnist, art, fashion)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("material", type=Path)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--checked", type=int, default=100, help="MNIST digits for AutoAttack")
    parser.add_argument("--seconds", type=float, default=120, help="of training for each row of the table")
    parser.add_argument("--rows", nargs="+", help="only these rows of the table")
    parser.add_argument("--cache", type=Path, help="a line of JSON for each finished row of the table")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    options.seconds = 1 if options.quick else options.seconds
    torch.set_num_threads(options.threads)
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
