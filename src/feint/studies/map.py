"""The classes on a plane through an input, and the input's gradient."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor

from feint.core.errors import InputError
from feint.core.precision import to_widest_float, widened
from feint.core.rows import spread, unit
from feint.core.threat import Threat
from feint.evaluation.job import shards
from feint.report.drawing import COLOURS, FAINT, INK, RULE
from feint.report.findings import Findings
from feint.report.panels import pictures
from feint.report.plots import Tiles
from feint.report.tables import Cell, Share, Table, shown
from feint.studies.base import Study
from feint.studies.bench import Bench
from feint.studies.specimen import Specimen

_SHOWN, _DEVIATIONS = 8, 3


@dataclass(frozen=True)
class Map(Study):
    """Draw each model's answers around a few samples, and its input gradients.

    After Goodfellow et al. 2015, Tsipras et al. 2019 and Kim et al. 2019. A map has `cells` steps from its centre to
    each edge, which is the budget of `threat` away. To the right it leads to the model's nearest example, and not
    along one gradient, so it needs none. Upwards is a random direction at right angles to that.
    """

    title = "decision maps and gradients"
    norms = ("Linf", "L2")
    samples = 6
    comparative = True

    cells: int = 20

    def run(self, bench: Bench) -> Findings:
        models, ball = bench.specimens, replace(self.threat, eps=None)
        parts = bench.stages(range(2))
        next(parts)
        results = [bench.evaluate(ball, model) for model in bench.stages(models)]
        distances = np.concatenate([result.rows.distance for result in results])
        farthest = distances[np.isfinite(distances)].max(initial=0)
        if self.threat.eps is None and farthest == 0:
            raise InputError("No example was found to size the maps by. Give a budget with --eps, or raise --limit.")
        threat = replace(ball, eps=self.threat.eps or float(f"{1.5 * farthest:.2g}"))
        next(parts)
        rows, maps, gradients = list[list[Cell]](), [], []
        for model, result in bench.stages(list(zip(models, results, strict=True))):
            across, up = _axes(bench, threat, widened(result.adversarial) - widened(bench.x))
            planes = [self._plane(bench, model, row, across[row], up[row]) for row in bench.stages(range(len(up)))]
            maps.append(torch.stack(planes))
            gradients.append(-model.gradient(bench.x, bench.y) if model.has_gradients else None)
            kept, clean = to_widest_float(maps[-1] == bench.y[:, None, None]), Share(bench.clean(model).mean())
            shares = [Share(part.mean()) for part in (kept[:, self.cells, self.cells :], kept[:, :, self.cells], kept)]
            rows.append([model.name, clean, result.median_distance, *shares, _alignment(bench, gradients[-1])])
        headings = [
            "Model",
            "Clean",
            "Median distance",
            "Right: to the example",
            "at random",
            "on the map",
            "Alignment",
        ]
        return Findings(
            f"Within {threat}, the label holds on {shown(rows[0][3])} of the way towards the nearest example, and on "
            f"{shown(rows[0][4])} of the way in a random direction.",
            "The share of right answers on two axes and on the whole map. Alignment is the mean cosine between the "
            "margin's gradient and the input, each less its mean.",
            Table(headings, rows),
            [_tiles(bench, threat, maps, gradients)],
        )

    def _plane(self, bench: Bench, model: Specimen, row: int, across: Tensor, up: Tensor) -> Tensor:
        """The answers as they are drawn, from the top left."""
        steps = torch.linspace(-1, 1, 2 * self.cells + 1, dtype=across.dtype)
        places, answers = torch.cartesian_prod(steps.flip(0), steps), []
        for span in shards(len(places), across.numel()):
            x = widened(bench.x[row]) + torch.tensordot(places[span], torch.stack([up, across]), 1)
            ledger = model.judge(x.clamp_(*model.model.bounds))
            bench.note_errors(model, bool(ledger.error.any()))
            answers.append(ledger.prediction.cpu())
        return torch.cat(answers).view(len(steps), len(steps))


def _axes(bench: Bench, threat: Threat, change: Tensor) -> tuple[Tensor, Tensor]:
    """Two directions for each sample, as long as the budget. Where there is no `change`, both are random."""
    random = bench.random("map")
    first, up = (threat.steepest(random.normal(*change.shape[1:])) for _ in range(2))
    across = unit(change.where(spread(change.flatten(1).any(1), change), first))
    up = up - spread((up * across).flatten(1).sum(1), up) * across
    across, up = (way * spread((threat.radius / threat.size(way)).nan_to_num(0, 0, 0), way) for way in (across, up))
    return across, up


def _alignment(bench: Bench, gradient: Tensor | None) -> float:
    if gradient is None:
        return math.nan
    first, second = (unit(x - x.mean(1, keepdim=True)) for x in (widened(bench.x).flatten(1), gradient.flatten(1)))
    return float((first * second).sum(1).mean())


def _tiles(bench: Bench, threat: Threat, maps: list[Tensor], gradients: list[Tensor | None]) -> Tiles:
    labels, bounds = bench.y[:_SHOWN], bench.main.model.bounds
    answers = torch.stack(maps)[:, :_SHOWN]
    wrong, areas = answers[answers != labels[:, None, None]].unique(return_counts=True)
    colours = dict(zip(wrong[areas.argsort(descending=True, stable=True)].tolist(), COLOURS, strict=False))
    rows = []
    for row, label in enumerate(labels.tolist()):
        x = widened(bench.x[row])
        rows.append([(pictures(x, x, bounds)[0][0], bench.class_name(label))])
        for model, plane, gradient in zip(bench.specimens, answers[:, row], gradients, strict=True):
            rows[-1].append((_painted(plane, colours | {label: RULE}), model.name))
            if gradient is not None:
                # A few large entries would leave the rest grey.
                limit = _DEVIATIONS * float(gradient[row].square().mean().sqrt()) or 1.0
                change = gradient[row].clamp(-limit, limit) / limit
                rows[-1].append((pictures(x, x + change, bounds)[0][1], "its gradient"))
    key = [("The label", RULE), *((bench.class_name(number), colour) for number, colour in sorted(colours.items()))]
    key += [("Other classes", FAINT)] * (len(wrong) > len(colours))
    return Tiles(f"Answers up to {threat} away: right to the nearest example, and up at random", rows, key)


def _painted(plane: Tensor, colours: dict[int, str]) -> Image.Image:
    pixels = np.array([[ImageColor.getrgb(colours.get(n, FAINT)) for n in line] for line in plane.tolist()], np.uint8)
    pixels[len(plane) // 2, len(plane) // 2] = ImageColor.getrgb(INK)
    return Image.fromarray(pixels)
