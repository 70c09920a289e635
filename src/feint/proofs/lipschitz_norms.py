"""The operator norms of layers: true upper bounds for certificates, and quick estimates from below."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from feint.proofs.graph import Graph
from feint.proofs.linear import Convolution, Dense, Weighted

_LAPACK = 1e-9
"""A share far above the error of a largest eigenvalue in float64."""
_ENTRIES = 1 << 21
_FIRST_STEPS = 4


def spectral_bound(graph: Graph, at: int) -> Tensor:
    """At least the largest singular value of a node's linear map."""
    rule = graph.nodes[at].rule
    assert isinstance(rule, Weighted)
    weight, norm = rule.weight.detach().cpu().double(), math.inf
    if weight.isfinite().all() and isinstance(rule, Dense | Convolution):
        norm = _largest(weight) if isinstance(rule, Dense) else _on_torus(rule, weight)
    return rule.weight.new_tensor(norm * (1 + _LAPACK + graph.precision))


def _largest(matrices: Tensor) -> float:
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    return math.sqrt(torch.linalg.eigvalsh(wide @ wide.mH).max().clamp_min(0))


def _on_torus(rule: Convolution, weight: Tensor) -> float:
    """A convolution is a part of the one that wraps around its padded input, and so has no larger norm.

    That one is a small matrix for each frequency (Sedghi et al. 2019), once the phases of a stride count as channels.
    A transposed convolution has the norm of the one that it transposes.
    """
    *geometry, transposed, _, groups = rule.geometry
    sides = (rule.result if transposed else rule.source).shape[2:]
    taps, frequencies = [], []
    for axis, side in enumerate(sides):
        stride, padding, dilation = (option[axis % len(option)] for option in geometry)
        # The axis to deal with is always the third: the others have moved to the end.
        weight = weight.movedim(2, -1)
        places = torch.arange(weight.shape[-1], device="cpu") * dilation
        taps.append(torch.arange(int(places[-1]) // stride + 1, device="cpu", dtype=torch.float64))
        spaced = weight.new_zeros(*weight.shape[:-1], len(taps[-1]) * stride).index_copy(-1, places, weight)
        weight = spaced.unflatten(-1, (-1, stride)).movedim(-1, 2).flatten(1, 2)
        period = math.ceil((side + 2 * padding) / stride)
        # Opposite frequencies give conjugate matrices, so half of one axis is enough.
        frequencies.append(torch.arange(period if axis else period // 2 + 1).to(weight) / period)
    places, waves = (torch.cartesian_prod(*axes).view(-1, len(sides)) for axes in (taps, frequencies))
    kernels = weight.flatten(2).unflatten(0, (groups, -1)).to(torch.complex128)
    phases = (2j * math.pi * waves @ places.T.to(torch.complex128)).exp()
    parts = phases.split(max(1, _ENTRIES // kernels[..., 0].numel()))
    return max(_largest(torch.einsum("goit,ft->fgoi", kernels, part)) for part in parts)


@dataclass
class PowerIteration:
    """Estimates that are never too high, and so prove nothing. They are differentiable in the weights.

    Each call goes on from the last one's vectors, so one step keeps up with weights that are being trained.
    """

    steps: int = 1
    vectors: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, graph: Graph, at: int) -> Tensor:
        node, steps = graph.nodes[at], self.steps
        assert isinstance(node.rule, Weighted)
        vector, size = self.vectors.get(at), graph.nodes[node.inputs[0]].size
        if vector is None or vector.numel() != size or not vector.norm() > 0:
            vector = torch.randn(1, size, generator=torch.Generator().manual_seed(at), device="cpu")
            steps = max(steps, _FIRST_STEPS)
        vector = vector.to(node.rule.weight)
        with torch.no_grad():
            for _ in range(steps):
                (pulled,) = node.rule.pull(functional.normalize(node.rule.push(vector)))
                assert pulled is not None
                vector = functional.normalize(pulled)
        self.vectors[at] = vector
        return node.rule.push(vector).norm()
