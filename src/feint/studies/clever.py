"""CLEVER, beside the distances that are proved and found."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feint import api
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.precision import widened
from feint.core.rows import unit
from feint.core.threat import Threat
from feint.proofs.graph import Unsupported
from feint.report.findings import Findings
from feint.report.plots import Curves, Series
from feint.report.tables import Cell, Share, Table, shown
from feint.studies.base import Study
from feint.studies.bench import Bench
from feint.studies.weibull import upper_end

_DUALS = {"Linf": 1, "L2": 2, "L1": math.inf}
_ESTIMATE, _CERTIFIED, _EXACT, _ATTACKED = "CLEVER (estimate)", "Certified", "Exact", "Attacked"
_ALIKE, _CLEARLY = 0.9, 1.01
_MOST_ENTRIES = 1 << 21


@dataclass(frozen=True)
class Clever(Study):
    """Estimate each sample's distance as its margin over a sampled Lipschitz constant (Weng et al. 2018).

    It draws `batches` of `points` from the ball of `threat`, which also caps the estimate, and fits a reverse Weibull
    distribution to each batch's steepest slope. The paper draws 500 batches of 1,024, and takes every class where this
    takes the `rivals` that score highest. Unlike the paper's, the fit ends at most the slopes' range above the
    steepest. With `compare`, it also attacks and certifies the samples; `prove` is the seconds to spend on each one's
    exact distance.
    """

    title = "CLEVER"
    samples = 16

    batches: int = 50
    points: int = 64
    rivals: int = 9
    compare: bool = True
    prove: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prove is not None and not (isinstance(self.prove, int | float) and 0 <= self.prove < math.inf):
            raise InputError(f"prove takes the seconds to spend on each sample, such as 10, not {self.prove!r:.60}.")

    def run(self, bench: Bench) -> Findings:
        if not bench.main.has_gradients:
            raise InputError(f"CLEVER needs gradients, and the model gives only {bench.main.views.access}.")
        rows, threat = bench.right(), bench.budget(self.threat, 3)
        found: dict[str, np.ndarray] = {}
        for comparing in bench.stages([True] * self.compare + [False]):
            if comparing:
                found = self._references(bench, rows)
            else:
                estimates = np.array([self._estimate(bench, threat, row) for row in bench.stages(rows.tolist())])
        found = {_ESTIMATE: estimates, **found}
        nearest = np.fmin(found.get(_ATTACKED, np.inf), found.get(_EXACT, np.inf))
        _flag(bench, rows, threat, estimates, estimates > _CLEARLY * nearest)
        order = np.argsort(found.get(_ATTACKED, estimates), kind="stable")
        series = [
            Series(name, np.arange(len(rows)) + 1, values[order], "line" if name == _ATTACKED else "dots")
            for name, values in found.items()
        ]
        table = Table(
            ["Distance", "Samples", "Median", "CLEVER over it", "CLEVER is higher"],
            [_row(name, values, estimates) for name, values in found.items()],
        )
        columns = [bench.data.index[rows].tolist(), *(values.tolist() for values in found.values())]
        ratios = [
            f"{shown(table[name]['CLEVER over it'])} times the {name.lower()} distance" for name in list(found)[1:]
        ]
        return Findings(
            f"CLEVER's median estimate is {shown(float(np.median(estimates)))} in {threat.norm}"
            f"{': ' * bool(ratios)}{', '.join(ratios)}. It is an estimate, and no certificate.",
            "Over the samples that the model gets right. The true distance is at least the certified one and at most "
            "the attacked one. The ratios are medians, taken sample by sample.",
            table,
            [Curves("Distances, sample by sample", "Samples in order", threat.norm, series, shares=(False, False))],
            {"samples": Table(["Index", *found], list(zip(*columns, strict=True)))},
        )

    def _estimate(self, bench: Bench, threat: Threat, row: int) -> float:
        model, count = bench.main.model, self.batches * self.points
        x = widened(bench.x[row : row + 1]).to(model.device)
        goal = Goal(bench.y[row : row + 1].to(model.device), reject=model.reject)
        with model.borrowed(bench.seed):
            oracle = bench.main.views.precise
            leads = goal.leads(oracle.scores(x))[0]
            leads, rivals = leads.topk(min(self.rivals, goal.ways(len(leads))))

            def margins(scores: Tensor, _: slice) -> Tensor:
                return replace(goal, classes=goal.classes.expand(len(scores))).leads(scores)[:, rivals]

            slopes = []
            size = max(1, min(oracle.batch, _MOST_ENTRIES // x.numel()))
            for draws in np.array_split(np.arange(count), math.ceil(count / size)):
                noise = threat.noise(bench.random("clever", np.full(len(draws), row), draws), x.shape[1:])
                points = x.add(noise.to(x.device), alpha=threat.radius).clamp_(*model.bounds)
                scores, gradients = oracle.gradients(points, margins, len(rivals))
                if not scores.amax(1).isfinite().all():
                    bench.note_errors(bench.main, True)
                    return 0.0
                slopes.append(_norms(gradients.flatten(2).nan_to_num_(0, 0, 0), _DUALS[threat.norm]).cpu())
        steepest = upper_end(torch.cat(slopes).view(self.batches, self.points, -1).amax(1).T)
        return float((-leads.cpu() / steepest).nan_to_num(0).clamp(0, threat.radius).min())

    def _references(self, bench: Bench, rows: np.ndarray) -> dict[str, np.ndarray]:
        ball = replace(self.threat, eps=None)
        try:
            exact = (
                bench.run(api.certify, ball, {"method": "milp", "prove": self.prove}, rows=rows) if self.prove else None
            )
            bounded = bench.run(api.certify, ball, {"method": "crown"}, rows=rows).rows
        except Unsupported as error:
            bench.notes.append(f"There are no certified or exact distances. {error}")
            return {_ATTACKED: bench.evaluate(ball, rows=rows).rows.distance}
        known = {} if exact is None else {_EXACT: np.where(exact.rows.exact, exact.rows.distance, np.nan)}
        return {_CERTIFIED: bounded.proved.clip(0), **known, _ATTACKED: bounded.distance}


def _norms(gradients: Tensor, order: float) -> Tensor:
    if order == 2:
        return torch.linalg.vector_norm(gradients, dim=2)
    # Several times faster than `vector_norm` in these orders.
    return gradients.abs_().sum(2) if order == 1 else gradients.abs_().amax(2)


def _row(name: str, values: np.ndarray, estimates: np.ndarray) -> list[Cell]:
    known = ~np.isnan(values)
    values, estimates = values[known], estimates[known]
    if name == _ESTIMATE or not known.any():
        return [name, len(values), float(np.median(values)) if known.any() else math.nan, math.nan, math.nan]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = float(np.median(estimates / values))
    return [name, len(values), float(np.median(values)), ratio, Share((estimates > _CLEARLY * values).mean())]


def _flag(bench: Bench, rows: np.ndarray, threat: Threat, estimates: np.ndarray, refuted: np.ndarray) -> None:
    """Warn of estimates that are too high, and of masking, which makes them so (Goodfellow 2018)."""
    views, model = bench.main.views, bench.main.model
    x, goal = bench.x[rows], Goal(bench.y[rows].to(model.device), reject=model.reject)
    with model.borrowed(bench.seed):
        _, own = views.exact.gradient(widened(x).to(model.device), lambda scores, part: goal[part].gain(scores))
        agree = views.gradients_agree
    recovered = bench.main.gradient(x, bench.y[rows])
    cosines = (unit(own.cpu().nan_to_num(0, 0, 0)) * unit(recovered)).flatten(1).sum(1)
    signs = {
        "the model is random": views.random,
        "its own gradients are zero or point elsewhere": not views.random and float(cosines.median()) < _ALIKE,
        "they do not predict its scores": not agree,
    }
    if causes := [cause for cause, seen in signs.items() if seen]:
        bench.warnings.append(
            f"The gradients are masked: {', and '.join(causes)}. CLEVER used what feint could recover of them, and "
            "may be far too high."
        )
    if refuted.any():
        bench.warnings.append(
            f"CLEVER is too high on {refuted.sum()} of {len(rows)} samples: they have an example that is nearer."
        )
    if capped := int((estimates >= threat.radius).sum()):
        bench.notes.append(f"{capped} of {len(rows)} estimates stop at {threat}, the ball that was sampled.")
    bench.notes += views.notes
