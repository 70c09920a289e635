"""An upper bound on a network's Lipschitz constant in L2, and the certificate that follows (Tsuzuku et al. 2018).

The walk goes backward with a weight for each entry, such that the square of the change where it started is at most
the weighted sum of the squared changes at the nodes that it has reached. Unlike a product of one constant a layer,
that sees that max pooling, sorted pairs and two-sided ReLUs stretch nothing.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from feint.core.model import Model
from feint.core.process_lock import lock_process_state
from feint.proofs.arithmetic import ELEMENTWISE_ERROR, bound_addition_error, bound_sum_error, use_ieee_arithmetic
from feint.proofs.bends import Curve, Relu
from feint.proofs.classifier import graph_of
from feint.proofs.graph import Graph, Node
from feint.proofs.linear import Affine, Averaging, Gather, Larger, Scale, Sum, Weighted
from feint.proofs.lipschitz_norms import PowerIteration, spectral_bound
from feint.proofs.region import Ball

Norm = Callable[[Graph, int], Tensor]
"""The operator norm of a node that has weights."""

_TINY = 1e-30
"""No weight falls below this, since one that underflowed to zero would hide all that lies before it."""
_SCREENING_STEPS = 4
_HEAD_ENTRIES = 1 << 22
_HEAD_CLASSES = 256


@lock_process_state()
def lipschitz_constant(model: Any, x: Tensor) -> float:
    """An upper bound on how far the scores move in L2 when the input moves by 1. `x` is a few inputs.

    A last softmax or sigmoid is left out, so the scores are logits.
    """
    bound = (model if isinstance(model, Model) else Model(model)).bind(x)
    with bound.borrowed(), torch.no_grad(), use_ieee_arithmetic():
        return float(Lipschitz(graph_of(bound, x)).constant().nan_to_num(torch.inf, torch.inf))


class Lipschitz:
    """The constants of a graph, each found once. Only training should give a `norm` that is no upper bound."""

    def __init__(self, graph: Graph, norm: Norm = spectral_bound) -> None:
        self.graph, self._norm = graph, norm
        self._norms: dict[int, Tensor] = {}
        self._constants: dict[int, Tensor] = {}
        held = (value for node in graph.nodes[1:] for value in vars(node.rule).values())
        self._device = next((value.device for value in held if isinstance(value, Tensor)), None)

    def constant(self, at: int = -1) -> Tensor:
        """From the input to a node, by default the output."""
        at %= len(self.graph.nodes)
        if at not in self._constants:
            # A walk needs the constants of the summands on its way. Found in order, none waits on another.
            for node in [*(summand for summand in self._summands if summand < at), at]:
                if node not in self._constants:
                    self._constants[node] = self._gains(node)[0]
        return self._constants[at]

    def rates(self, labels: Tensor) -> Tensor:
        """The constant of each label's lead over each class. The last affine layers are merged into that lead."""
        at, rows = self._head
        lengths = torch.cdist(rows[labels], rows, compute_mode="donot_use_mm_for_euclid_dist")
        return self.constant(at) * lengths * math.sqrt(self._shortfall(rows.shape[1]))

    def margins(self, region: Ball, labels: Tensor) -> Tensor:
        """Lower bounds on the lead of each row's label over each class, with 0 for the label itself.

        They are minus infinity if even constants that are too low prove nothing, which spares finding true ones.
        """
        values, own = self.graph.values(region.origin), labels[:, None]
        leads = values[-1].gather(1, own) - values[-1]
        hoped = (leads - region.radius * self._hopeful.rates(labels)).scatter(1, own, torch.inf)
        if not (hoped > 0).all(1).any():
            return torch.full_like(leads, -torch.inf).scatter(1, own, 0)
        # A lead is the difference of two scores, so it errs by at most sqrt(2) times their error in L2.
        allowance = 1.5 * self._noise(values, region) + self.graph.gap
        return (leads - region.radius * self.rates(labels) - allowance).scatter(1, own, 0)

    @cached_property
    def _summands(self) -> list[int]:
        return sorted({source for node in self.graph.nodes if type(node.rule) is Sum for source in node.inputs})

    @cached_property
    def _hopeful(self) -> Lipschitz:
        return Lipschitz(self.graph, PowerIteration(_SCREENING_STEPS))

    @cached_property
    def _head(self) -> tuple[int, Tensor]:
        """A node after which all is affine, and each score's coefficients on it. It is as early as memory allows."""
        nodes = self.graph.nodes
        at, classes = len(nodes) - 1, nodes[-1].size
        while isinstance(rule := nodes[at].rule, Affine) and len(inputs := nodes[at].inputs) == 1:
            held = rule.weight.numel() if isinstance(rule, Weighted) else 0
            if classes * nodes[inputs[0]].size > max(_HEAD_ENTRIES, held, classes * nodes[at].size):
                break
            at = inputs[0]
        parts = []
        for index in torch.arange(classes, device=self._device).split(_HEAD_CLASSES):
            graph = self.graph.select_outputs(index, at)
            rows, current = torch.eye(len(index), dtype=graph.dtype, device=self._device), len(graph.nodes) - 1
            while current != at:
                node = graph.nodes[current]
                assert isinstance(node.rule, Affine)
                (pulled,), (current,) = node.rule.pull(rows), node.inputs
                assert pulled is not None
                rows = pulled
            parts.append(rows)
        return at, torch.cat(parts)

    def _gains(self, start: int) -> dict[int, Tensor]:
        """For each node that leads to `start`, how far a change of length 1 there can move it."""
        pending, gains, lent = {start: self._ones(start)}, {}, dict[int, Tensor]()
        for at in range(start, -1, -1):
            if not (known := [table.pop(at) for table in (pending, lent) if at in table]):
                continue
            weights, node = known[0].maximum(known[-1]).clamp_min(_TINY), self.graph.nodes[at]
            gains[at] = weights.amax().sqrt()
            if at in self._mirrors:
                lent[self._mirrors[at]] = weights
            elif node.rule is not None:
                for source, part in zip(node.inputs, self._step(at, node, weights), strict=True):
                    if part is not None:
                        part = part * self._shortfall(ELEMENTWISE_ERROR + self.graph.consumer_counts[source])
                        pending[source] = pending[source] + part if source in pending else part
        return gains

    def _step(self, at: int, node: Node, weights: Tensor) -> Sequence[Tensor | None]:
        """From the weights of a node to those of its inputs."""
        match rule := node.rule:
            case Weighted():
                if at not in self._norms:
                    self._norms[at] = self._norm(self.graph, at)
                return [weights.amax() * self._norms[at] * self._norms[at] * self._ones(node.inputs[0])]
            case Larger():
                return weights, None, weights
            case Sum():
                # Any ratio is sound, and that of the two constants gives their sum.
                first, second = (self.constant(source).detach() for source in node.inputs)
                return weights * (1 + second / first), weights * (1 + first / second)
            case Scale() | Gather() | Averaging():  # Cauchy-Schwarz, for rows whose entries have one sign
                parts = rule.pull(weights * rule.push(*map(self._ones, node.inputs)))
                return [part * self._shortfall(self._count_step_terms(at, rule)) for part in parts]
            case Relu():
                return [weights]
            case Curve():
                return [weights * rule.steepest**2]
        return [torch.inf * self._ones(source) for source in node.inputs]

    def _count_step_terms(self, at: int, rule: Affine) -> int:
        return rule.term_count + self.graph.fan_outs[at] if self.graph.precision else 0

    def _shortfall(self, terms: int) -> float:
        """A factor that makes up for rounding in a positive sum. Equal terms all round the same way."""
        return math.exp(self.graph.precision * terms)

    @cached_property
    def _mirrors(self) -> dict[int, int]:
        """For `max(-a, -b)` an earlier `max(a, b)`, and for `relu(-a)` an earlier `relu(a)`.

        The two change by no more together than their operands do, so they count once.
        """
        single, mirrors = dict[Hashable, int](), {}
        for at, node in enumerate(self.graph.nodes):
            if isinstance(node.rule, Larger | Relu):
                operands = [self._operand(source) for source in node.inputs[::2]]
                negated = tuple((-sign, origin) for sign, origin in operands)
                if negated in single:
                    mirrors[at] = single.pop(negated)
                else:
                    single[tuple(operands)] = at
        return mirrors

    def _operand(self, at: int) -> tuple[int, Hashable]:
        """A sign, and a name that is the same for equal values however often they were sliced out."""
        node = self.graph.nodes[at]
        match rule := node.rule:
            case Scale(bias=None, factor=Tensor() as factor) if (factor == -1).all():
                sign, origin = self._operand(node.inputs[0])
                return -sign, origin
            case Gather(bias=None):
                return 1, (node.inputs, rule.index.cpu().numpy().tobytes())
        return 1, at

    def _noise(self, values: list[Tensor], region: Ball) -> Tensor:
        """How far rounding may move the scores in L2: each node's error in the ball, times its gain."""
        total = torch.zeros_like(values[0][:, :1])
        for at, gain in self._output_gains.items():
            if isinstance(rule := self.graph.nodes[at].rule, Affine):
                errors = self._bound_affine_errors(at, rule, values, region)
            else:
                sizes = values[at].abs() + region.radius * self.constant(at)
                errors = self.graph.precision * self._ones(at) * (sizes if rule is None else rule.error(sizes))
            total = total + gain * errors.norm(dim=1, keepdim=True)
        return total

    def _bound_affine_errors(self, at: int, rule: Affine, values: list[Tensor], region: Ball) -> Tensor:
        """The error of each entry in the model's pass anywhere in the ball, plus that in `values`, as in `Bounds`."""
        graph, inputs = self.graph, self.graph.nodes[at].inputs
        growth = (rule.lengths if isinstance(rule, Weighted) else rule.spread)(*map(self._ones, inputs))
        deviation = growth * region.radius * max(map(self.constant, inputs))
        term_count = rule.term_count if isinstance(rule, Weighted | Averaging) else 0
        sum_rate = term_count * bound_addition_error(graph.sum_precision + graph.precision, term_count) / 2
        input_rates, bias_rate = graph.add_fusion_errors(at, sum_rate + ELEMENTWISE_ERROR * graph.precision)
        errors = rule.spread(*(rate * values[source].abs() for rate, source in zip(input_rates, inputs, strict=True)))
        # `_head` rounds the coefficients of the layers that it merges.
        merge_rate = bound_sum_error(graph.precision, graph.fan_outs[at]) if at > self._head[0] else 0
        deviation_rate = max(input_rates) + sum_rate + merge_rate
        return errors + bias_rate * rule.least_size + sum_rate * values[at].abs() + deviation_rate * deviation

    @cached_property
    def _output_gains(self) -> dict[int, Tensor]:
        return self._gains(len(self.graph.nodes) - 1)

    def _ones(self, at: int) -> Tensor:
        return torch.ones(1, self.graph.nodes[at].size, dtype=self.graph.dtype, device=self._device)
