"""What the papers behind the training methods claim, measured on the demo's network and digits.

python benchmarks/training_claims.py [--only PART ...] [--quick]
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from material import correct
from torch import Tensor, nn

import feint
from feint import demo, training
from feint.core.threat import Threat

LARGE, THREAT, SMALL = feint.Linf(0.3), feint.Linf(0.2), feint.Linf(0.1)
PENALTIES = ("inputgradient", "inputgradient order=2", "jacobian", "jacobian order=2", "margin")
Table = Iterator[list[str]]


class Bench:
    """Trains each model once. Its passes over the digits make one epoch, so no choice of epoch blurs a comparison."""

    def __init__(self, quick: bool) -> None:
        x, y = (part[: 200 if quick else None] for part in demo.digits("train"))
        self.data = (x, y) if quick else (x.repeat(4, 1, 1, 1), y.repeat(4))
        self.x, self.y = (part[: 20 if quick else None] for part in demo.digits("test"))
        self.attacked = 4 if quick else 200
        self.trained = cache(self._train)

    def accuracy(self, net: nn.Module, x: Tensor | None = None) -> str:
        return f"{correct(net, self.x if x is None else x, self.y).float().mean():.1%}"

    def evaluate(self, net: nn.Module, threat: Threat, count: int, effort: str = "standard") -> feint.Result:
        return feint.evaluate(net, (self.x[:count], self.y[:count]), threat, effort=effort)

    def robust(self, net: nn.Module, threat: Threat = THREAT) -> str:
        return f"{self.evaluate(net, threat, self.attacked).robust_accuracy:.1%}"

    def examples(self, net: nn.Module, threat: Threat) -> Tensor:
        """PGD's last iterate for every sample."""
        torch.manual_seed(0)
        method = training.PGD(threat, steps=10)
        return method.examples(method.batch(net, self.x, self.y))

    def _train(self, recipe: str, threat: Threat = THREAT, network=demo.network, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        boxes = ink_boxes(self.data[0]) if recipe == "boxcrops" else None
        options = {"epochs": 1, "batch": 64, "validation": 1, "boxes": boxes, "seed": seed}
        return feint.train(network(), self.data, threat, method_of(recipe), **options).net


def method_of(recipe: str) -> training.Method:
    name, *settings = recipe.split()
    values = {"true": True, "average": "average", "2": 2}
    pairs = (setting.split("=") for setting in settings)
    return training.by_name(name, {key: values.get(value) or float(value) for key, value in pairs})


def ink_boxes(x: Tensor) -> Tensor:
    lines = [(x[:, 0] > 0).any(axis).byte() for axis in (1, 2)]
    return torch.stack([*(line.argmax(1) for line in lines), *(28 - line.flip(1).argmax(1) for line in lines)], 1)


def other_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(12, 24, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(384, 10)),
    )


def robustness(bench: Bench) -> Table:
    """Robust accuracy near PGD training's or above, and TRADES's weight trades clean for robust accuracy."""
    yield ["Method", "Clean", str(THREAT)]
    for recipe in ("pgd", "trades beta=1", "trades beta=6", "logitpairing", "curriculum", "weightaveraging", "awp"):
        yield [recipe, bench.accuracy(net := bench.trained(recipe)), bench.robust(net)]


def collapse(bench: Bench) -> Table:
    """Catastrophic overfitting is caught, and the best epoch kept. Robust accuracy on the validation split."""
    yield ["Method", "Epoch kept", f"Then, {LARGE}", "At the end", "Reported"]
    for name in ("fgsm", "fast"):
        torch.manual_seed(0)
        data = [part[: len(part) // 4] for part in bench.data]
        trained = feint.train(demo.network(), data, LARGE, name, epochs=20, validation=len(data[0]) // 40)
        figures = (f"{trained.history[at].robust_accuracy:.0%}" for at in (trained.best_epoch - 1, -1))
        reported = any(note.startswith("Catastrophic") for note in trained.notes)
        yield [name, f"{trained.best_epoch} of 20", *figures, "yes" if reported else "no"]


def transfer(bench: Bench) -> Table:
    """Accuracy on PGD's examples from plain models that took no part in the training."""
    sources = bench.trained("plain", network=other_network), bench.trained("plain", seed=1)
    examples = [bench.examples(source, THREAT) for source in sources]
    yield ["Method", "Clean", "From another architecture", "From another start", f"Attacked itself, {THREAT}"]
    for recipe in ("plain", "ensembleadversarial", "growing", "pruning"):
        net = bench.trained(recipe)
        yield [recipe, bench.accuracy(net), *(bench.accuracy(net, x) for x in examples), bench.robust(net)]


def union(bench: Bench) -> Table:
    """Training on several threats beats training on one, on their union."""
    threats = training.SeveralThreats().threats(THREAT, bench.x[0].numel())
    yield ["Method", "Clean", *map(str, threats), "Union"]
    rows = [("pgd", THREAT), ("pgd", threats[1]), ("severalthreats", THREAT), ("severalthreats mode=average", THREAT)]
    for recipe, threat in rows:
        net = bench.trained(recipe) if threat is THREAT else bench.trained(recipe, threat)
        statuses = [bench.evaluate(net, each, bench.attacked // 2).status for each in threats]
        held = np.isin(statuses, ["unbroken", "certified"])
        name = f"pgd in {threat.norm}" if recipe == "pgd" else recipe
        yield [name, bench.accuracy(net), *(f"{share:.1%}" for share in (*held.mean(1), held.all(0).mean()))]


def hidden(bench: Bench) -> Table:
    """Accuracy with the first block's output moved along its gradient's sign, by a share of its standard deviation."""
    sizes = (0.1, 0.2, 0.4)
    yield ["Method", "Clean", *map(str, sizes)]
    for recipe in ("plain", "hiddenlayers"):
        row = [recipe, bench.accuracy(net := bench.trained(recipe))]
        for method in (training.HiddenLayers(size=size) for size in sizes):
            with method.attacked(method.batch(net, bench.x, bench.y)):
                row.append(f"{(net(bench.x).argmax(1) == bench.y).float().mean():.1%}")
        yield row


def distance(bench: Bench) -> Table:
    """The penalised quantity falls, and the median breaking distance grows."""
    yield ["Method", "Clean", "Penalised quantity", "The same for plain", "Median L2 distance"]
    for recipe in ("plain", *PENALTIES):
        net, quantities = bench.trained(recipe), ["", ""]
        if recipe != "plain":
            method = training.Margin(THREAT) if recipe == "margin" else method_of(recipe)
            values = (method.penalty(method.batch(each, bench.x, bench.y)) for each in (net, bench.trained("plain")))
            quantities = [f"{value.item():.3g}" for value in values]
        distances = bench.evaluate(net, feint.L2(), bench.attacked // 2, "quick").rows.distance
        yield [recipe, bench.accuracy(net), *quantities, f"{np.median(distances):.2f}"]


def noise(bench: Bench) -> Table:
    """Accuracy under clipped Gaussian noise of each standard deviation."""
    sigmas, draw = (0.2, 0.4, 0.6), torch.randn(bench.x.shape, generator=torch.Generator().manual_seed(0))
    yield ["Method", "Clean", *map(str, sigmas)]
    for recipe in ("plain", "stability", "gaussiannoise", "weightdecay", "mixup", "boxcrops"):
        net = bench.trained(recipe)
        yield [recipe, *(bench.accuracy(net, (bench.x + sigma * draw).clamp(0, 1)) for sigma in (0, *sigmas))]


def members(bench: Bench) -> Table:
    """ADP and gradient diversity lower transfer: the share of one member's right answers lost to another's examples."""
    yield ["Method", "Clean", f"Transfer, {SMALL}", f"Attacked as a whole, {SMALL}"]
    ensembles = ("ensemble", "ensemble bagging=true", "ensemble noise=0.1", "ensemble joint=true")
    for recipe in (*ensembles, "adp", "gradientdiversity"):
        net = bench.trained(recipe)
        examples = {member: bench.examples(member, SMALL) for member in net.members}
        rates = [
            1 - correct(target, examples[source], bench.y)[correct(target, bench.x, bench.y)].float().mean()
            for source, target in itertools.permutations(net.members, 2)
        ]
        yield [recipe, bench.accuracy(net), f"{np.mean(rates):.1%}", bench.robust(net, SMALL)]


PARTS = {part.__name__: part for part in (robustness, collapse, transfer, union, hidden, distance, noise, members)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="a few samples, to see that it runs")
    options = parser.parse_args()
    bench = Bench(options.quick)
    for name in options.only:
        table = PARTS[name](bench)
        header = next(table)
        print(f"\n{PARTS[name].__doc__}\n\n| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}", flush=True)
        for row in table:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
