"""How many orthogonal directions fool a model."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.norms import L2
from feint.core.rows import unit
from feint.core.threat import Threat
from feint.report.findings import Findings
from feint.report.plots import Curves, Series
from feint.report.tables import Cell, Share, Table
from feint.studies.base import Study
from feint.studies.bench import Bench

_RANDOM = "random directions"


@dataclass(frozen=True)
class Subspace(Study):
    """The gradient-aligned adversarial subspace, GAAS (Tramèr et al. 2017; in Linf, Tramèr et al. 2018).

    For several k up to `directions`, it steps the whole budget along each of k orthogonal directions that lean on the
    gradient equally. A sample's count is the most that fool the model in any one set, and another model's is the most
    that fool both. Unlike the papers, it takes the margin's gradient, without the entries that the bounds block.
    """

    title = "adversarial subspace"
    norms = ("L2", "Linf")
    samples = 100
    comparative = True

    threat: Threat = L2()  # noqa: RUF009
    directions: int = 128

    def run(self, bench: Bench) -> Findings:
        main, (low, high) = bench.main, bench.main.model.bounds
        if not main.has_gradients:
            raise InputError(f"The subspace needs gradients, and the model gives only {main.views.access}.")
        threat, rows, shape = bench.budget(self.threat, 2), bench.right(), bench.x.shape[1:]
        gradients = main.gradient(bench.x[rows], bench.y[rows])
        blocked = torch.where(gradients > 0, bench.x[rows] >= high, bench.x[rows] <= low)
        most = min(self.directions, shape.numel())
        control = f"{main.name}, {_RANDOM}"
        counts: dict[str, list[float]] = {name: [] for name in (*(m.name for m in bench.specimens), control)}
        for row, gradient in bench.stages(list(zip(rows.tolist(), gradients.masked_fill(blocked, 0), strict=True))):
            noise = bench.random("subspace", np.full(most + 1, row), np.arange(most + 1)).normal(shape.numel())
            spanned = aligned_in_l2 if isinstance(threat, L2) else aligned_in_linf
            sets = [*spanned(gradient.flatten(), noise[1:]), spanned(noise[0], noise[1:])[-1]]
            sizes, same = [len(part) for part in sets], np.full(sum(map(len, sets)), row)
            x = bench.moved(threat, threat.radius * torch.cat(sets).view(-1, *shape), same)
            labels = bench.y[row].expand(len(x))
            fooled = main.holds(x, labels) <= 0.5
            counts[control].append(int(fooled[-sizes[-1] :].sum()))
            for model in bench.specimens:
                both = fooled.clone()
                if model is not main and fooled.any():
                    both[fooled] = model.holds(x[fooled], labels[fooled]) <= 0.5
                count = max(int(part.sum()) for part in both.split(sizes)[:-1])
                counts[model.name].append(count if bench.clean(model)[row] > 0.5 else math.nan)
        bench.notes += main.views.notes
        known = {name: np.array(values)[np.isfinite(values)] for name, values in counts.items()}
        steps = np.arange(1, sizes[-1] + 1)
        series = [Series(name, steps, (v[:, None] >= steps).mean(0), "line") for name, v in known.items() if len(v)]
        mean = known[main.name].mean()
        moved = [f"{v.mean():.1f} also fool {name}" for name, v in list(known.items())[1:-1] if len(v)]
        return Findings(
            f"At {threat}, on average {mean:.1f} orthogonal directions fool the model"
            f"{'; of those, ' * bool(moved)}{', '.join(moved)}.",
            f"Directions that fool the model, of at most {sizes[-1]}, over the samples that it gets right. They are "
            "orthogonal before clipping to the bounds. A count is a lower bound, and 0 is no proof of robustness.",
            Table(["Model", "Samples", "With any", "Mean", "Median", "Most"], [_row(*pair) for pair in known.items()]),
            [
                Curves(
                    f"Adversarial directions at {threat}",
                    "Directions",
                    "Samples with so many",
                    series,
                    logarithmic=True,
                )
            ],
            {
                "samples": Table(
                    ["Index", *counts], list(zip(bench.data.index[rows].tolist(), *counts.values(), strict=True))
                )
            },
        )


def aligned_in_l2(gradient: Tensor, noise: Tensor) -> list[Tensor]:
    """Sets of k orthonormal rows, each at a cosine of 1 / sqrt(k) to `gradient`, for k up to the rows of `noise`."""
    basis = torch.linalg.qr(torch.cat([gradient[None], noise[1:]]).T).Q.T
    basis[0] = unit(gradient[None])[0]
    sets = []
    for k in sorted({min(round(2 ** (half / 2)), len(noise)) for half in range(2 * len(noise).bit_length() + 1)}):
        # The reflection that takes the first axis to the diagonal gives every row an equal part of the gradient.
        mirror = unit(torch.eye(k, dtype=basis.dtype)[:1] - k**-0.5)
        sets.append(basis[:k] - 2 * mirror.T @ (mirror @ basis[:k]))
    return sets


def aligned_in_linf(gradient: Tensor, noise: Tensor) -> list[Tensor]:
    """Sets of k orthogonal rows of signs, from regular Hadamard matrices: k is 1, 4, 16 and so on."""
    block = 1 - 2 * torch.eye(4, dtype=gradient.dtype)
    # With the entries in order of size, each run of k is about level, so that every row gains about as much.
    order, matrix, sets = gradient.abs().argsort(descending=True, stable=True), block.new_ones(1, 1), []
    signs = torch.where(gradient == 0, noise[0], gradient).sign()
    while (k := len(matrix)) <= len(noise):
        pattern = gradient.new_zeros(k, len(gradient))
        pattern[:, order[: len(order) // k * k]] = matrix.repeat(1, len(order) // k)
        sets.append(pattern * signs)
        matrix = torch.kron(matrix, block)
    return sets


def _row(name: str, counts: np.ndarray) -> list[Cell]:
    if len(counts) == 0:
        return [name, 0, *[math.nan] * 4]
    return [
        name,
        len(counts),
        Share((counts > 0).mean()),
        float(counts.mean()),
        float(np.median(counts)),
        int(counts.max()),
    ]
