"""A network as a list of nodes, each one rule applied to earlier values."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.proofs.arithmetic import FLOAT64_PRECISION, bound_addition_error
from feint.proofs.bends import Bend
from feint.proofs.layout import Maps
from feint.proofs.linear import Affine, Averaging, Convolution, Gather, Larger, Scale, Sum, Weighted

_HEAD_GAP = 64
"""Scores this many units of precision apart are still apart after a softmax or a sigmoid."""


class Unsupported(InputError):
    """The model does something that no rule covers."""


@dataclass(frozen=True)
class Node:
    rule: Affine | Bend | None
    """None for the input, which is the first node."""
    inputs: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Graph:
    """The pass of one sample, in which every value is flat. The last node is the output."""

    nodes: tuple[Node, ...]
    input: Maps
    dtype: torch.dtype
    precision: float
    """The spacing at 1 of the coarsest type that the pass uses."""
    squashed: bool = False
    """Whether the model ends in a softmax or a sigmoid that is left out here, since it keeps the scores' order."""
    real_arithmetic: bool = False
    """Whether the model's sums are assumed to be exact. The rounding of the bounds themselves is still covered."""

    @property
    def sum_precision(self) -> float:
        """The precision with which the model sums."""
        return 0 if self.real_arithmetic else self.precision

    @property
    def gap(self) -> float:
        """The lead that a score needs to be sure of winning."""
        return self.squashed * _HEAD_GAP * self.precision

    @property
    def arithmetic(self) -> Literal["float32", "float64", "real"]:
        """The arithmetic of the model that certificates on this graph cover."""
        if self.real_arithmetic:
            return "real"
        return "float32" if self.precision > FLOAT64_PRECISION else "float64"

    def flatten(self, x: Tensor) -> Tensor:
        """A batch of the model's inputs as values of the first node."""
        return Maps.fold(x, len(x)).to(self.dtype)

    def values(self, x: Tensor) -> list[Tensor]:
        """The value of each node, for flat inputs."""
        values = [x]
        for node in self.nodes[1:]:
            assert node.rule is not None
            values.append(node.rule(*(values[source] for source in node.inputs)))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x)[-1]

    def then(self, rule: Affine, size: int) -> Self:
        return replace(self, nodes=(*self.nodes, Node(rule, (len(self.nodes) - 1,), size)))

    def select_outputs(self, index: Tensor, last_kept_node: int = 0) -> Self:
        """The graph of the outputs at `index`, with the nodes up to `last_kept_node` unchanged.

        Where possible the last layer is sliced, so that the other outputs cost nothing.
        """
        nodes, selected = list(self.nodes), index
        for at in range(len(nodes) - 1, last_kept_node, -1):
            node = nodes[at]
            selection = node.rule.select(selected) if isinstance(node.rule, Affine) else (node.rule, selected)
            if selection is None or node.inputs != (at - 1,):
                break
            rule, input_index = selection
            nodes[at] = Node(rule, node.inputs, len(index))
            if input_index is None:
                return replace(self, nodes=tuple(nodes))
            selected = input_index
        return self.then(Gather(index, [self.nodes[-1].size]), len(index))

    def add_fusion_errors[Rate: (Tensor | float, float)](self, at: int, rate: Rate) -> tuple[list[Rate], Rate]:
        """The relative errors of an affine node's inputs and of its bias: `rate`, plus that of a fused sum.

        A term that a runtime adds to the accumulator of an earlier sum takes part in all of that sum's additions.
        """
        node = self.nodes[at]
        counts = [self.fused_term_counts[source] for source in node.inputs]
        fused = [count * bound_addition_error(self.sum_precision, count) for count in counts]
        if type(node.rule) is Sum:
            return [rate + fused[1], rate + fused[0]], rate
        return [rate] * len(counts), rate + fused[0] if isinstance(node.rule, Scale) else rate

    @cached_property
    def fused_term_counts(self) -> list[int]:
        """For each node, the length of the longest sum that a runtime may fuse with an addition to that node.

        Runtimes fold biases, batch norms and residual connections into the accumulator of the preceding layer.
        """
        counts: list[int] = []
        for node in self.nodes:
            if isinstance(node.rule, Weighted):
                counts.append(node.rule.term_count)
            elif isinstance(node.rule, Scale | Sum | Gather) and not isinstance(node.rule, Larger):
                counts.append(max(counts[source] for source in node.inputs))
            else:
                counts.append(0)
        return counts

    @cached_property
    def fan_outs(self) -> list[int]:
        """For each affine node, an upper bound on the number of its entries that depend on one input entry."""
        counts = [1] * len(self.nodes)
        for at, node in enumerate(self.nodes):
            if isinstance(rule := node.rule, Weighted):
                counts[at] = rule.fan_out
            elif isinstance(rule, Gather):
                counts[at] = int(rule.index.bincount()[: sum(rule.sizes)].max())
            elif isinstance(rule, Averaging):
                counts[at] = 2 * rule.window * math.ceil(node.size / self.nodes[node.inputs[0]].size)
        return counts

    @cached_property
    def consumer_counts(self) -> Counter[int]:
        return Counter(source for node in self.nodes for source in node.inputs)

    @cached_property
    def bends(self) -> dict[int, Bend]:
        """The activations, by their node."""
        return {at: node.rule for at, node in enumerate(self.nodes) if isinstance(node.rule, Bend)}

    @cached_property
    def depths(self) -> list[int]:
        """For each node, the most operations that mix entries on a path from the input."""
        depths = [0]
        for node in self.nodes[1:]:
            mixes = isinstance(node.rule, Affine) and node.rule.mixes
            depths.append(max(depths[source] for source in node.inputs) + mixes)
        return depths

    @cached_property
    def lines(self) -> list[int]:
        """For each node, how many entries side by side depend on the same part of the input."""
        lines: list[int] = []
        for node in self.nodes:
            if isinstance(node.rule, Convolution):
                lines.append(node.rule.result.line)
            else:
                lines.append(lines[node.inputs[0]] if isinstance(node.rule, Bend | Scale | Sum) else node.size)
        return lines

    @cached_property
    def widest(self) -> int:
        return max(node.size for node in self.nodes)

    @cached_property
    def entries(self) -> int:
        return sum(node.size for node in self.nodes)
