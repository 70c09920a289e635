"""The graph of a model that is being trained, through which gradients reach its weights."""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core.precision import widened
from feint.io.wrappers import with_net
from feint.proofs.classifier import trace_scores
from feint.proofs.graph import Graph, Node
from feint.proofs.linear import Affine, Convolution
from feint.training.batch import Batch


def live_graph(batch: Batch) -> Graph:
    """The model as it will be proved: in evaluation mode, and so without dropout.

    Batch norm uses the statistics of the batch's inputs, as in Shi et al. 2021. That costs a pass, which also keeps
    its running statistics up to date.
    """
    model, net, norms = batch.learner.model, batch.net, None
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in net.modules()):
        with (norms := _Statistics()):
            batch.forward(batch.inputs)
        norms.replaying = True
    if (weights := batch.weights) is not None:
        model = with_net(model, lambda x: torch.func.functional_call(net, dict(weights), (x,)))
    with batch.learner.model.borrowed(), norms or nullcontext():
        return trace_scores(model, batch.x)


def in_bfloat16(graph: Graph) -> Graph:
    """For bounds under autocast, where a bias or a factor in float32 would widen every value again.

    What comes before the first layer stays as it is, since a small budget would be rounded away there.
    """

    def lowered(node: Node, depth: int) -> Node:
        if not (depth and isinstance(node.rule, Affine)):
            return node
        held = {field.name: getattr(node.rule, field.name) for field in fields(node.rule)}
        held |= {name: held[name].bfloat16() for name in ("weight", "bias", "factor") if held.get(name) is not None}
        kind = _CastingConvolution if isinstance(node.rule, Convolution) else type(node.rule)
        return replace(node, rule=kind(**held))

    return replace(graph, nodes=tuple(map(lowered, graph.nodes, graph.depths, strict=True)))


class _CastingConvolution(Convolution):
    """Autocast passes over the kernels that the rule calls."""

    def _apply(self, value: Tensor, weight: Tensor) -> Tensor:
        return super()._apply(value.to(weight.dtype), weight)

    def pull(self, rows: Tensor) -> Sequence[Tensor]:
        return super().pull(rows.to(self.weight.dtype))


class _Statistics(TorchFunctionMode):
    """Notes what batch norm finds in one pass, gradients and all, and makes it a fixed affine map in the next."""

    def __init__(self) -> None:
        super().__init__()
        self.replaying = False
        self._seen: dict[int, deque[tuple[Tensor, Tensor]]] = defaultdict(deque)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and args[1] is not None:
            x, seen = args[0], self._seen[id(args[1])]
            if self.replaying and seen:
                (variance, mean), weight, bias = seen.popleft(), kwargs["weight"], kwargs["bias"]
                factor = (variance + kwargs["eps"]).rsqrt() * (1 if weight is None else weight)
                shift, shape = (0 if bias is None else bias) - mean * factor, (-1, *[1] * (x.ndim - 2))
                return x * factor.view(shape) + shift.view(shape)
            if kwargs["training"]:
                wide, axes = widened(x), [0, *range(2, x.ndim)]
                mean = wide.mean(axes, keepdim=True)
                seen.append(((wide - mean).square().mean(axes), mean.flatten()))
        return func(*args, **(kwargs or {}))
