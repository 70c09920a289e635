"""An attack beside random noise, and beside the perturbations of other samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from feint.attacks import PGD
from feint.core.attack import Attack
from feint.core.precision import widened
from feint.core.rows import spread
from feint.core.threat import Threat
from feint.report.findings import Findings
from feint.report.plots import Curves, Series
from feint.report.tables import Cell, Share, Table, shown
from feint.studies.base import Study
from feint.studies.bench import Bench

_BISECTIONS = 4
_ATTACK = "The attack"

Source = Callable[[int], Tensor]
"""From the number of a draw to a direction for each sample."""


@dataclass(frozen=True)
class Noise(Study):
    """How large must a change that ignores the sample be, to do the harm of `evaluate` within `threat`?

    After Fawzi et al. 2016, Franceschi et al. 2018 and Ford et al. 2019. The changes are random noise, and what
    `attack` made for another sample. Each is scaled to a size in the threat's norm and then clipped to the bounds, and
    each accuracy is the mean over `draws` of them.
    """

    title = "noise controls"
    norms = ("Linf", "L2")

    attack: Attack = PGD(steps=20)  # noqa: RUF009
    draws: int = 4

    def run(self, bench: Bench) -> Findings:
        threat, clean = bench.budget(self.threat, 1), float(bench.clean().mean())
        eps, widest = threat.radius, max(bench.diameter(threat), threat.radius)
        parts = bench.stages(range(3))
        next(parts)
        worst = bench.evaluate(threat)
        harm = worst.robust_accuracy
        next(parts)
        whole = bench.main.has_gradients
        made = bench.examples(threat, self.attack, [bench.main.model]) if whole else worst.adversarial
        sources = _borrowed(bench, widened(made) - widened(bench.x)) | _noises(bench, threat)
        next(parts)
        sizes = [min(eps * 2**k, widest) for k in range(math.ceil(math.log2(widest / eps)) + 1)]
        rows: list[list[Cell]] = [["No change", Share(clean), math.nan, math.nan], [_ATTACK, Share(harm), eps, 1]]
        curves, matches = {}, {}
        for name, source in bench.stages(list(sources.items())):
            accuracy = partial(self._accuracy, bench, threat, source)
            curves[name] = shares = [accuracy(eps)]
            while len(shares) < len(sizes) and (shares[-1] > harm or len(shares) < 3):
                shares.append(accuracy(sizes[len(shares)]))
            matches[name] = _matching(accuracy, sizes, shares, harm) if harm < clean else math.nan
            rows.append([name, Share(shares[0]), matches[name], matches[name] / eps])
        sizes = sizes[: max(map(len, curves.values()))]
        padded = [[*map(Share, shares), *[math.nan] * (len(sizes) - len(shares))] for shares in curves.values()]
        series = [Series(name, sizes, shares) for name, shares in zip(curves, padded, strict=True)]
        series.append(Series(f"{_ATTACK}, within {threat}", [sizes[0], sizes[-1]], [harm, harm], "line"))
        return Findings(
            _verdict(threat, clean, harm, min(matches[name] for name in _noises(bench, threat))),
            "Sizes are before clipping to the bounds. Where a size is none, even one that spans them does less harm.",
            Table(["Change", f"Accuracy at {threat}", "As harmful at", "Times the budget"], rows),
            [Curves("Accuracy as the change grows", f"Size in {threat.norm}", "Accuracy", series, logarithmic=True)],
            {"curves": Table(["Size", *curves], list(zip(sizes, *padded, strict=True)))},
        )

    def _accuracy(self, bench: Bench, threat: Threat, source: Source, size: float) -> float:
        total = 0.0
        for draw in range(self.draws):
            direction = source(draw)
            change = direction * spread((size / threat.size(direction)).nan_to_num(0, 0, 0), direction)
            total += float(bench.held(bench.moved(replace(threat, eps=size), change)).mean())
        return total / self.draws


def _noises(bench: Bench, threat: Threat) -> dict[str, Source]:
    shape = bench.x.shape[1:]
    if threat.norm == "L2":
        return {"Gaussian noise": lambda draw: bench.random("normal", draw=draw).normal(*shape)}
    return {
        "Random signs": lambda draw: bench.random("signs", draw=draw).signs(*shape),
        "Uniform noise": lambda draw: bench.random("uniform", draw=draw).uniform(*shape),
    }


def _borrowed(bench: Bench, changes: Tensor) -> dict[str, Source]:
    """The change of another sample, and of another in the same class, where every sample has one to borrow."""
    labels, changed = bench.y.numpy(), changes.flatten(1).any(1).numpy()

    def lent(groups: list[np.ndarray], draw: int) -> Tensor:
        generator, lenders = np.random.default_rng([bench.seed, draw]), np.empty_like(labels)
        for rows in groups:
            donors = rows[changed[rows]]
            picks = generator.integers(len(donors), size=len(rows))
            lenders[rows] = donors[(picks + (donors[picks] == rows)) % len(donors)]
        return changes[lenders]

    kinds = {
        "Another sample's": [np.arange(len(labels))],
        "Another's, same class": [np.flatnonzero(labels == label) for label in np.unique(labels)],
    }
    return {name: partial(lent, groups) for name, groups in kinds.items() if all(changed[g].sum() > 1 for g in groups)}


def _matching(accuracy: Callable[[float], float], sizes: list[float], shares: list[float], harm: float) -> float:
    """The size at which the accuracy first falls to `harm`, to within 5%, and no smaller than the first of `sizes`."""
    first = next((at for at, share in enumerate(shares) if share <= harm), None)
    if first is None:
        return math.inf
    low, high = sizes[max(first - 1, 0)], sizes[first]
    for _ in range(_BISECTIONS if first else 0):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if accuracy(middle) <= harm else (middle, high)
    return high


def _verdict(threat: Threat, clean: float, harm: float, size: float) -> str:
    if harm >= clean:
        return f"Within {threat}, the attack does no harm, so there is none for noise to match."
    start = f"Within {threat}, the attack lowers the accuracy from {clean:.1%} to {harm:.1%}."
    if math.isinf(size):
        return f"{start} Random noise of no size within the bounds does as much harm."
    return f"{start} Random noise needs a size of {shown(size)} for that, {shown(size / threat.radius)} times as large."
