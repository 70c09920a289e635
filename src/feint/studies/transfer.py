"""Which model's examples fool which."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint import attacks
from feint.core.attack import Attack
from feint.core.precision import to_widest_float, widened
from feint.report.findings import Findings
from feint.report.plots import Curves, Series, Shaded
from feint.report.tables import Cell, Share, Table
from feint.studies.base import Study
from feint.studies.bench import Bench
from feint.studies.specimen import Specimen

_CLEAN, _WORST, _TOGETHER = "No attack", "Itself, by evaluate", "The others together"
_ENSEMBLE = ["Ensemble", "When clean"]
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Transfer(Study):
    """Make examples on each model with `attack`, and score them on every model (Liu et al. 2017; Su et al. 2018).

    From three models up, examples are also made on all models but the one attacked, and scored on an ensemble of all
    but their source. A model on its own is attacked through a substitute that is learned from its labels.
    """

    title = "transfer"
    norms = ("Linf", "L2")
    comparative = True

    attack: Attack = attacks.Transfer(steps=20)  # noqa: RUF009

    def run(self, bench: Bench) -> Findings:
        threat, models = bench.budget(self.threat, 2), bench.specimens
        sources, several = [model for model in models if model.has_gradients], len(models) > 2
        bench.notes += [
            f"{m.name} gives no gradients, so no examples were made on it." for m in models if m not in sources
        ]
        clean = [float(bench.clean(model).mean()) for model in models]
        together, rows, moved = [], list[list[Cell]](), list[tuple[float, str, str]]()
        searched, held = dict[Specimen, Tensor](), {model: list[Tensor]() for model in models}

        def accuracy(x: Tensor, model: Specimen) -> float:
            held[model].append(bench.held(x, model))
            return float(held[model][-1].mean())

        def scored(name: str, x: Tensor, source: Specimen | None) -> list[Cell]:
            shares = [accuracy(x, model) for model in models]
            harms = zip(models, clean, shares, strict=True)
            moved.extend((before - after, name, m.name) for m, before, after in harms if m is not source)
            if several:
                shares += _ensemble_accuracies(bench, [model for model in models if model is not source], x)
            return [name, *map(Share, shares)]

        for model in bench.stages(models):
            others = [source.model for source in sources if source is not model]
            for stage in bench.stages(range(3)):
                if stage == 0:
                    searched[model] = torch.tensor(bench.evaluate(threat, model).rows.robust[:, -1])
                elif stage == 1 and model in sources:
                    rows.append(scored(model.name, bench.examples(threat, self.attack, [model.model]), model))
                elif stage == 2 and several:
                    x = bench.examples(threat, self.attack, others) if len(others) > 1 else None
                    together.append(math.nan if x is None else accuracy(x, model))
        if len(models) == 1 or not sources:
            rows.append(scored("A substitute", bench.examples(threat, self.attack, [attacks.Substitute()]), None))
            bench.notes.append("To compare models, give some that have gradients with --other.")
        robust = [_worst(bench, model, searched[model], held[model]) for model in models]

        def line(name: str, shares: list[float]) -> list[Cell]:
            return [name, *map(Share, [*shares, *[math.nan] * len(_ENSEMBLE) * several])]

        rows = [line(_CLEAN, clean), *rows, *[line(_TOGETHER, together)] * several, line(_WORST, robust)]
        table = Table(["Examples made on", *(model.name for model in models), *_ENSEMBLE * several], rows)
        points = [Series(m.name, [a], [b], "dots") for m, a, b in zip(models, clean, robust, strict=True)]
        most, source, victim = max(moved)
        return Findings(
            f"Within {threat}, the examples that transfer best are from {source} to {victim}: they cost it "
            f"{100 * most:.1f} points of accuracy.",
            f"Each model's accuracy on the examples of {self.attack.name}. Only the last row measures robustness."
            + " The ensemble has every model but the row's, and its clean accuracy beside it." * several,
            table,
            [
                Shaded(f"Accuracy on examples within {threat}", table),
                Curves("Robustness against accuracy", "Clean accuracy", "Robust accuracy", points, shares=(True, True)),
            ],
        )


def _worst(bench: Bench, model: Specimen, searched: Tensor, held: list[Tensor]) -> float:
    """The accuracy under `evaluate`, less what the other rows broke: transfer can pass masking that a search cannot."""
    shares = torch.stack([to_widest_float(part) for part in (searched, *held)])
    # Sample by sample, a random model would be charged with its unluckiest draws.
    worst = float(shares.mean(1).min() if model.views.random else shares.amin(0).mean())
    if worst < (own := float(shares[0].mean())) - _ROUNDING:
        bench.notes.append(f"The last row counts examples that evaluate missed on {model.name}. It left {own:.1%}.")
    return worst


def _ensemble_accuracies(bench: Bench, members: list[Specimen], x: Tensor) -> list[float]:
    """Of the members' mean probabilities: on `x` as well as on the clean samples, and on those alone."""

    def right(x: Tensor) -> Tensor:
        total = torch.stack([_probabilities(member, x, bench.main.model.classes) for member in members]).sum(0)
        return (total.argmax(1) == bench.y) & total.isfinite().all(1)

    clean = right(bench.x)
    return [float(to_widest_float(mask).mean()) for mask in (clean & right(x), clean)]


def _probabilities(member: Specimen, x: Tensor, classes: int) -> Tensor:
    views, model = member.views, member.model
    with model.borrowed(member.seed):
        scores = views.plain.scores(widened(x).to(model.device)).cpu().float()
    scores = scores if model.output == "labels" else scores.softmax(1)
    return torch.nn.functional.pad(scores, (0, classes - scores.shape[1]))
