"""A network over one region, with everything but its unstable neurons multiplied out.

What is left is the same for every architecture: `z = offset + inputs @ (x - centre) + weights @ h ± noise`, where
`h` is the activation of `z`, and each neuron depends only on those of earlier layers. The last layer is the rows
of the claim. Slopes are optimised and ReLUs are split on this form, whose size falls as the region shrinks.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.precision import to_float64
from feint.proofs.arithmetic import ELEMENTWISE_ERROR, FLOAT64_PRECISION, bound_sum_error
from feint.proofs.bends import Lines, Relu
from feint.proofs.bounds import Band, Bounds
from feint.proofs.claim import Claim
from feint.proofs.linear import product
from feint.proofs.region import Box

_MOST_ENTRIES = 1 << 26
_SPARSE = 0.25


class Matrix:
    """Products with a matrix and its transpose. Rows that come from convolutions are mostly zeros."""

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense
        self._lists = None
        if dense.is_cpu and 0 < dense.count_nonzero() < _SPARSE * dense.numel():
            self._lists = [_listed(dense), _listed(dense.T)]

    @cached_property
    def in_float64(self) -> Matrix:
        return self if self.dense.dtype == torch.float64 else Matrix(to_float64(self.dense))

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        if self._lists is None:
            return product(self.dense.T if transposed else self.dense, columns)
        index, starts, weights = self._lists[transposed]
        return F.embedding_bag(index, columns.contiguous(), starts, mode="sum", per_sample_weights=weights)


@dataclass(frozen=True)
class Reduced:
    """Tensors have a row for each neuron, and one column."""

    region: Box
    inputs: Matrix
    layers: list[tuple[slice, Matrix]]
    """The neurons of each layer, and their weights on all the neurons before them."""
    offset: Tensor
    noise: Tensor
    low: Tensor
    high: Tensor
    relu: Tensor
    """A mask. The other activations keep the lines `curves`, which are zero elsewhere."""
    curves: Lines
    precision: float

    def __len__(self) -> int:
        return len(self.offset)

    @cached_property
    def in_float64(self) -> Self:
        """The same network in the type whose rounding `noise` covers. Only bounds computed on it are proofs."""
        return replace(
            self,
            region=self.region.to_float64(),
            inputs=self.inputs.in_float64,
            layers=[(rows, matrix.in_float64) for rows, matrix in self.layers],
            offset=to_float64(self.offset),
            noise=to_float64(self.noise),
            low=to_float64(self.low),
            high=to_float64(self.high),
            relu=to_float64(self.relu).bool(),
            curves=Lines(*map(to_float64, self.curves)),
        )

    @classmethod
    def of(cls, bounds: Bounds, claim: Claim) -> Self | None:
        """For bounds over one row. None if too many neurons are unstable to fit in memory."""
        graph, region = bounds.graph, bounds.region
        sources = {at: graph.nodes[at].inputs[0] for at in graph.bends}
        masks = {
            at: bend.unstable(bounds.low[sources[at]], bounds.high[sources[at]]) for at, bend in graph.bends.items()
        }
        kept = {at: mask[0].nonzero()[:, 0] for at, mask in masks.items() if mask.any()}
        count = sum(map(len, kept.values()))
        if count * (count + graph.nodes[0].size) > _MOST_ENTRIES:
            return None
        bands = {at: Band(*(part.masked_fill(masks[at], 0) for part in band)) for at, band in bounds.bands.items()}
        matrix = claim.matrix.flatten(0, 1)

        def gathered(values: list[Tensor], of: dict[int, int] | None = None) -> Tensor:
            return torch.cat([matrix.new_empty(0), *(values[of[at] if of else at][0, kept[at]] for at in kept)])

        def layer(start: int, rows: Tensor, before: list[int]) -> tuple[Tensor, ...]:
            slopes, blur, seen = bounds.substitute(start, rows[None], bands)
            weights = [
                seen[at][0][:, kept[at]] if at in seen else rows.new_zeros(len(rows), len(kept[at])) for at in before
            ]
            value, noise = rows @ bounds.reference[start][0], rows.abs() @ bounds.noise[start][0] - blur[0]
            return slopes[0], torch.cat([rows[:, :0], *weights], 1), value, noise

        parts = []
        for place, (at, index) in enumerate(kept.items()):
            chunks = (F.one_hot(part, graph.nodes[at].size).to(matrix) for part in index.split(bounds.chunk))
            parts.append(
                [*map(torch.cat, zip(*(layer(sources[at], rows, [*kept][:place]) for rows in chunks), strict=True))]
            )
        parts.append([*layer(len(graph.nodes) - 1, matrix, [*kept])])
        parts[-1][2] = parts[-1][2] + claim.offset.flatten()
        parts[-1][3] = parts[-1][3] + bounds.bound_product_error(matrix[None], bounds.reference[-1].abs())[0]

        reference, largest = gathered(bounds.reference), gathered(bounds.high).maximum(-gathered(bounds.low))
        inputs = torch.cat([slopes for slopes, *_ in parts])
        layers = [(slice(w.shape[1], w.shape[1] + len(w)), Matrix(w)) for _, w, *_ in parts]
        largest = largest.maximum(reference.abs())
        shifts = [weights.in_float64.dense @ to_float64(reference[: rows.start]) for rows, weights in layers]
        offset = torch.cat([value for _, _, value, _ in parts]) - torch.cat(shifts).to(matrix.dtype).to(matrix.device)
        sizes = torch.cat([weights.abs() @ largest[: weights.shape[1]] for _, weights, *_ in parts])
        sizes += offset.abs() - region.least(inputs[None])[0].minimum(region.least(-inputs[None])[0])
        # A bound takes at most 4 nested sums over the neurons or the inputs, in float64.
        dual_error = 4 * bound_sum_error(FLOAT64_PRECISION, len(offset) + graph.nodes[0].size)
        noise = torch.cat([noise for *_, noise in parts]) + (ELEMENTWISE_ERROR * graph.precision + dual_error) * sizes

        def column(values: Tensor, last: Tensor | None = None) -> Tensor:
            return torch.cat([values, values.new_zeros(len(matrix)) if last is None else last])[:, None]

        relu = [torch.full((len(kept[at]),), isinstance(graph.bends[at], Relu)) for at in kept]
        is_relu = column(torch.cat([torch.zeros(0, dtype=torch.bool), *relu]).to(matrix.device))
        lines = [torch.cat([matrix.new_empty(0), *(bounds.lines[at][k][0, kept[at]] for at in kept)]) for k in range(4)]
        low, high = (bounds.lower(sign * matrix[None])[0] * sign + claim.offset.flatten() for sign in (1, -1))
        return cls(
            region,
            Matrix(inputs),
            layers,
            offset[:, None],
            noise[:, None],
            column(gathered(bounds.low, sources), low),
            column(gathered(bounds.high, sources), high),
            is_relu,
            Lines(*(column(part).masked_fill(is_relu, 0) for part in lines)),
            graph.precision,
        )


def _listed(dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = dense.nonzero().T
    counts = rows.bincount(minlength=len(dense))
    return columns.contiguous(), counts.cumsum(0) - counts, dense[rows, columns]
