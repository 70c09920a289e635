"""The smallest budget that turns one class into another."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.attacks import HopSkipJump, SparseRS, Square
from feint.core.errors import InputError
from feint.core.norms import Pixels
from feint.core.result import Result
from feint.core.threat import Threat
from feint.report.findings import Findings
from feint.report.panels import pictures
from feint.report.plots import Curves, Plot, Series, Tiles
from feint.report.tables import Cell, Share, Table, shown
from feint.studies.base import Study
from feint.studies.bench import Bench

_GUIDES, _SHOWN = 20, 4
_RUNG, _MOST_RUNGS = 0.88, 100


class _Reach(NamedTuple):
    """What one attacker found for each sample."""

    attacker: str
    norm: str
    distance: np.ndarray
    examples: Tensor

    @property
    def name(self) -> str:
        return f"{self.attacker}, {self.norm}"


@dataclass(frozen=True)
class Target(Study):
    """How far samples of `source` are from the answer `target`: with gradients, scores or labels, and in pixels.

    With no `source`, it takes samples of every other class. With no `target`, that is the commonest other class; and
    with neither, the source is the commonest. Attacks with no gradients get `queries` each. A budget in `threat`
    adds the share that is reached within it.
    """

    title = "source to target"
    norms = ("Linf", "L2")
    samples = 40
    selective = True

    source: int | str | None = None
    target: int | str | None = None
    queries: int = 2000

    def run(self, bench: Bench) -> Findings:
        source, target = self._classes(bench)
        rows = self._choose(bench, source, target)
        ball, access, found = replace(self.threat, eps=None), bench.main.views.access, list[_Reach]()
        ways = [("gradients", ball), ("labels", ball), ("scores", ball), ("gradients", Pixels())]
        if access != "gradients":
            ways = [ways[1], *([ways[2], ("scores", Pixels())] if access == "scores" else [])]
        for way, threat in bench.stages(ways):
            if way == "gradients":
                found.append(_reach("Gradients", bench.evaluate(threat, target=target), rows))
            elif way == "labels":
                found.append(_reach("Labels only", bench.attack(threat, HopSkipJump(self.queries), target), rows))
            else:
                found.append(self._descend(bench, threat, target, rows, found))
        if access != "gradients":
            bench.notes.append(f"The model gives only {access}. An attacker who finds its gradients needs far less.")
        what = "the samples" if source is None else f"the samples of class {bench.class_name(source)}"
        best = np.min([reach.distance for reach in found if reach.norm == ball.norm], 0)
        plots = _plots(bench, found, rows)
        bench.keep(bench.y.numpy() != target)
        columns = [bench.data.index.tolist(), *(reach.distance.tolist() for reach in found)]
        return Findings(
            _verdict(best, ball.norm, what, bench.class_name(target)),
            f"The budget that works for one, half, nine in ten and all of {len(rows)} samples. Each is an upper bound "
            f"found by attack. With no gradients, an attack has {self.queries:,} queries.",
            self._table(found),
            plots,
            {"samples": Table(["Index", *(reach.name for reach in found)], list(zip(*columns, strict=True)))},
        )

    def _classes(self, bench: Bench) -> tuple[int | None, int]:
        source, target = (None if name is None else bench.class_number(name) for name in (self.source, self.target))
        if target is None:
            counts = torch.bincount(bench.y, minlength=bench.main.model.classes)
            commonest = counts.argsort(descending=True, stable=True).tolist()
            source = commonest[0] if source is None else source
            target = next(number for number in commonest if number != source)
        if source == target:
            raise InputError(f"The source and the target are both {bench.class_name(target)}. Give two classes.")
        return source, target

    def _choose(self, bench: Bench, source: int | None, target: int) -> np.ndarray:
        """Keep the samples to attack and return their places. A few of the target class stay, to set out from."""
        order, labels = np.random.default_rng(bench.seed).permutation(len(bench.y)), bench.y.numpy()
        wanted = order[labels[order] != target if source is None else labels[order] == source][: bench.limit]
        if len(wanted) == 0:
            kind = "a class other than the target" if source is None else f"class {bench.class_name(source)}"
            raise InputError(f"The data has no sample of {kind}. Choose another --source or --target.")
        bench.keep(np.isin(np.arange(len(order)), [*wanted, *order[labels[order] == target][:_GUIDES]]))
        if not (bench.y == target).any():
            bench.notes.append("The data has no sample of the target class, so with labels only the start is noise.")
        return np.flatnonzero(bench.y.numpy() != target)

    def _descend(self, bench: Bench, threat: Threat, target: int, rows: np.ndarray, known: list[_Reach]) -> _Reach:
        """Attack with scores at ever smaller budgets, until it has failed once on each sample."""
        sparse, live = isinstance(threat, Pixels), np.arange(len(rows))
        attack = SparseRS(self.queries) if sparse else Square(self.queries)
        # Beyond what the other attackers needed, it may go down by halves.
        eps = bench.diameter(threat) / 2
        easy = 3 * max((reach.distance.max() for reach in known if reach.norm == threat.norm), default=math.inf)
        distance, examples = np.full(len(rows), np.inf), bench.x[rows]
        # A model that returns labels is known to have only the classes that a job's data shows.
        witness = np.flatnonzero(bench.y.numpy() == target)[:1]
        for _ in range(_MOST_RUNGS):
            rung = replace(threat, eps=math.ceil(eps) if sparse else eps)
            result = bench.attack(rung, attack, target, np.append(rows[live], witness))
            found = _distances(result)[: len(live)]
            won = np.isfinite(found)
            distance[live[won]], examples[live[won]] = found[won], result.adversarial[: len(live)][won]
            eps *= 0.5 if eps > easy else _RUNG
            live, eps = live[won & (found > 0)], math.floor(eps) if sparse else eps
            if len(live) == 0 or eps == 0:
                break
        return _Reach("Scores only", threat.norm, distance, examples)

    def _table(self, found: list[_Reach]) -> Table:
        headings, rows = ["Attacker", "Reached", "One", "Half", "Nine in ten", "All"], list[list[Cell]]()
        for reach in found:
            budgets = [_enough(reach.distance, share) for share in (0, 0.5, 0.9, 1)]
            rows.append([reach.name, Share(np.isfinite(reach.distance).mean()), *budgets])
            if self.threat.eps is not None:
                within = (reach.distance <= self.threat.eps).mean() if reach.norm == self.threat.norm else math.nan
                rows[-1].append(Share(within))
        return Table([*headings, f"Within {self.threat}"][: len(rows[0])], rows)


def _distances(result: Result) -> np.ndarray:
    return np.where(result.status == "error", 0, result.rows.distance)  # an error is never robust


def _reach(attacker: str, result: Result, rows: np.ndarray) -> _Reach:
    return _Reach(attacker, result.threats[0].norm, _distances(result)[rows], result.adversarial[rows])


def _enough(distance: np.ndarray, share: float) -> float:
    """The smallest budget that works for this share of the samples, and for at least one."""
    return float(np.quantile(distance, share, method="inverted_cdf"))


def _verdict(distance: np.ndarray, norm: str, what: str, target: str) -> str:
    half, every = _enough(distance, 0.5), _enough(distance, 1)
    if math.isinf(half):
        return f"The attacks reached class {target} from only {np.isfinite(distance).mean():.1%} of {what}."
    rest = "some were never reached" if math.isinf(every) else f"{shown(every)} turns all"
    return f"{norm} {shown(half)} turns half of {what} into class {target}, and {rest}."


def _plots(bench: Bench, found: list[_Reach], rows: np.ndarray) -> list[Plot]:
    plots: list[Plot] = []
    for norm in dict.fromkeys(reach.norm for reach in found):
        shares = np.repeat(np.arange(len(rows) + 1) / len(rows), 2)[:-1]
        series = [
            Series(reach.attacker, np.append(0, np.sort(reach.distance).repeat(2)), shares, "line")
            for reach in found
            if reach.norm == norm
        ]
        plots.append(Curves(f"Success as the budget in {norm} grows", f"Budget in {norm}", "Target reached", series))
    tiles, bounds = [], bench.main.model.bounds
    for at, row in enumerate(rows[:_SHOWN].tolist()):
        tiles.append([(pictures(bench.x[row], bench.x[row], bounds)[0][0], bench.class_name(int(bench.y[row])))])
        for reach in found:
            caption = f"{reach.norm} {shown(reach.distance[at])}"
            tiles[-1].append((pictures(bench.x[row], reach.examples[at], bounds)[0][2], caption))
    order = ", ".join(reach.attacker.lower() for reach in found)
    return [*plots, Tiles(f"Inputs, and their examples by {order}", tiles)]
