"""A classifier as a graph, threats as regions, and its margins as claims."""

import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import brief
from feint.core.model import Model
from feint.core.norms import L1, L2, Linf
from feint.core.rows import spread
from feint.core.threat import Bounds as Range
from feint.core.threat import Threat
from feint.io.card import card_of
from feint.io.onnx.module import list_conversion_errors
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.proofs.bends import Sigmoid
from feint.proofs.bounds import Bounds, Method, room
from feint.proofs.claim import Claim
from feint.proofs.graph import Graph, Unsupported
from feint.proofs.linear import Dense
from feint.proofs.region import Ball, Box, Diamond
from feint.proofs.tracing import trace
from feint.proofs.tracing.recorder import REMEDY

_RIVALS = 1024
_PROBES = 3
_WALKS = 40


def graph_of(model: Model, x: Tensor) -> Graph:
    """The graph of a bound model's scores, checked against the model. Call it while the model is `borrowed`."""
    if model.output == "labels":
        raise refusal("it gives labels, and no scores")
    if model.reject is not None:
        raise refusal("it can reject inputs")
    given = torch.promote_types(x.dtype, torch.float32)
    x = x[:_PROBES].to(model.device, torch.promote_types(given, model.dtype or given))
    remedy = " ".join([*(note for note in card_of(model).notes if "onnxruntime" in note), REMEDY])
    with torch.no_grad(), use_ieee_arithmetic():
        draws = _draws()
        try:
            graph = trace_scores(model, x, remedy)
            if model.random or _draws() != draws:
                raise refusal("it is random")
            _check(graph, model, x)
        except Unsupported:
            if errors := list_conversion_errors(model.net):
                raise refusal(f"its ONNX file could not be converted to PyTorch ({errors[-1]})") from None
            raise
        except Exception as error:
            raise refusal(f"it fails while it is traced ({brief(error)})") from error
    if model.mean is None and model.std is None:
        return graph
    # Inputs are normalised in their own type, which may be coarser than the one that was traced.
    return replace(graph, precision=max(graph.precision, torch.finfo(given).eps))


def supports(threat: Threat) -> bool:
    return all(type(member) in (Linf, L2, L1) for member in threat.members)


def region_of(graph: Graph, threat: Threat, x: Tensor, limits: Range = (0, 1), radii: Tensor | None = None) -> Box:
    """All that a ball in Linf, L2 or L1 allows around each of `x`, within its budget or each row's of `radii`."""
    x = x.to(graph.dtype)
    radii = x.new_full(x.shape[:1], threat.radius) if radii is None else radii.to(x)
    if threat.levels is not None:
        # On a grid, distances count from the nearest point of it.
        radii = radii + threat.size(threat.on_grid(x, x, limits) - x)
    low, high = (threat.confine(x.add(spread(radii, x), alpha=side).clamp_(*limits), x) for side in (-1, 1))
    # A sample may lie outside the limits by a rounding error.
    low, high = graph.flatten(low.minimum(x)), graph.flatten(high.maximum(x))
    if isinstance(threat, Linf):
        return Box(low, high)
    return (Ball if isinstance(threat, L2) else Diamond)(low, high, graph.flatten(x), radii[:, None])


def margins(graph: Graph, region: Box, labels: Tensor, method: Method = "crown", *, rounding: bool = True) -> Tensor:
    """Lower bounds on the lead of each row's label over each class, with 0 for the label itself.

    They are differentiable in the weights, as certified training needs. With `rounding` off they prove nothing.
    """
    classes, parts = torch.arange(graph.nodes[-1].size, device=labels.device), []
    for rivals in classes.split(_RIVALS):
        selected, matrix = _build_leads(graph, labels, rivals)
        parts.append(Bounds(selected, region, method, rounding=rounding).lower(matrix))
    leads = torch.cat(parts, 1)
    return (leads - rounding * graph.gap).masked_fill(classes == labels[:, None], 0)


def claims(graph: Graph, label: Tensor) -> Iterator[tuple[Graph, Claim]]:
    """Claims that together say that one sample keeps its label, each with the graph of the scores that it compares."""
    classes = torch.arange(graph.nodes[-1].size, device=label.device)
    for rivals in classes[classes != label].split(_RIVALS):
        selected, matrix = _build_leads(graph, label[None], rivals)
        yield selected, Claim(matrix[0, :, None], matrix.new_full((len(rivals), 1), -graph.gap))


def batch_of(graph: Graph, x: Tensor, method: Method) -> int:
    """How many samples to bound at once."""
    classes = min(graph.nodes[-1].size, _RIVALS)
    rows = {"ibp": max(1, classes // 8), "crown-ibp": classes}.get(method, max(classes, min(graph.widest // 2, _WALKS)))
    return max(1, 4 * room(x) // (rows * graph.widest))


def _build_leads(graph: Graph, labels: Tensor, rivals: Tensor) -> tuple[Graph, Tensor]:
    """A graph, and the matrix that gives each label's lead over `rivals` from its outputs.

    With many classes the graph has only those outputs, or the matrices would grow as the square of the class count.
    """
    if graph.nodes[-1].size > _RIVALS:
        index, positions = torch.cat([labels, rivals]).unique(return_inverse=True)
        graph, (labels, rivals) = graph.select_outputs(index), positions.split([len(labels), len(rivals)])
    own, others = (F.one_hot(classes, graph.nodes[-1].size).to(graph.dtype) for classes in (labels, rivals))
    return graph, own[:, None] - others


def trace_scores(model: Model, x: Tensor, remedy: str = REMEDY) -> Graph:
    """The graph of a bound model's scores, unchecked. With gradients on, it leads back to the model's weights."""
    graph = trace(model.raw, x, root=model.net, scores=model.output == "scores", remedy=remedy)
    if model.output == "scores":
        return graph
    if model.output == "probability":
        last = graph.nodes[-1]
        if not isinstance(last.rule, Sigmoid):
            return graph.then(Dense(x.new_tensor([[[-1, 1]]]), bias=x.new_tensor([1, 0])), 2)
        graph = replace(graph, nodes=graph.nodes[: last.inputs[0] + 1], squashed=True)
    return graph.then(Dense(x.new_tensor([[[0, 1]]])), 2)


def _check(graph: Graph, model: Model, x: Tensor) -> None:
    """A trace follows one sample. This catches what changes between calls, or with the batch."""
    low, high = model.bounds
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x) * (high - low) + low
    x = torch.cat([x.flip(0), x.lerp(noise, 0.1), noise[:1]])
    ours = graph(graph.flatten(x))
    size = ours.abs().amax(1, keepdim=True).clamp_min(graph.squashed)
    try:
        theirs = model(x)
    except Exception:  # it may take one sample at a time
        theirs = torch.cat([model(row) for row in x.split(1)])
    if graph.squashed:
        ours, theirs = ours.softmax(1), theirs if (theirs >= 0).all() and theirs.any() else theirs.exp()
    if not ((ours - theirs).abs() <= 1000 * graph.precision * (size + size.median()))[theirs.isfinite()].all():
        raise refusal("its scores change from call to call, or with the other samples in a batch")


def _draws() -> tuple[object, ...]:
    """The state of the generators that PyTorch's kernels do not see."""
    _, keys, position, *_ = np.random.get_state(legacy=True)
    return random.getstate(), np.asarray(keys).tobytes(), position


def refusal(reason: str) -> Unsupported:
    return Unsupported(f"The model cannot be certified by bounds: {reason}. {REMEDY}")
