"""Interval bounds are tight when each unit has a few large weights. These steps make that quick to reach.

A unit with n weights of one size passes on the root of n less signal than it does width. Adam's equal steps keep
weights that should be zero astir, and are too short for the few that should be large.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from feint.core.modes import evaluating
from feint.training.batch import Batch
from feint.training.methods.anatomy import WEIGHTED, Anatomy, hooked

_TAPS = 4
_FIRST_GAIN, _MIDDLE = 2.0, 0.4
_LEAST_STEP = 0.5


@torch.no_grad()
def start_sparse(net: nn.Module, x: Tensor) -> None:
    """If all hidden layers are as PyTorch made them, give each unit a few weights, and centre it on `x`.

    A unit of the first layer compares one input with a threshold near the middle of the range.
    """
    visits = Anatomy(net, lambda: net(x.clone())).hidden.values()
    layers = [visit.module for visit in visits if isinstance(visit.module, WEIGHTED)]
    if not all(map(_untrained, layers)):
        return

    def redraw(layer: nn.Linear | nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        rows, first = torch.zeros_like(layer.weight).flatten(1), layer is layers[0]
        taps = 1 if first else min(_TAPS, rows.shape[1])
        low, high = inputs[0].aminmax()
        size = _FIRST_GAIN / (high - low) if first and high > low else 1 / math.sqrt(taps)
        signs = 2 * torch.randint_like(rows[:, :taps], 2) - 1
        rows = rows.scatter(1, torch.rand_like(rows).topk(taps).indices, size * signs)
        layer.weight.copy_(rows.view(layer.weight.shape))
        if layer.bias is not None and first:
            layer.bias.copy_(-rows.sum(1) * low.lerp(high, 0.5 + _MIDDLE * (torch.rand_like(layer.bias) - 0.5)))
        elif layer.bias is not None:
            layer.bias.sub_(_by_unit(layer, layer.forward(*inputs)).mean(0))
        return layer.forward(*inputs)

    with hooked(layers, redraw), evaluating(net):
        net(x.clone())


def silence(batch: Batch) -> Tensor | int:
    """How far the hidden units are from firing on any of the batch's inputs.

    A unit that never fires has no width, so intervals reward that, and no gradient would bring it back.
    """
    gaps: list[Tensor] = []

    def note(layer: nn.Module, inputs: object, output: Tensor) -> None:
        # Unlike amax, max does not hold on to the output, which a ReLU may overwrite.
        gaps.append(_by_unit(layer, output).max(0).values.float().neg().relu().mean())

    with hooked((layer for layer in batch.net.modules() if isinstance(layer, WEIGHTED)), note):
        _ = batch.logits
    return sum(gaps[:-1])


def weights_of(net: nn.Module) -> dict[str, Tensor]:
    """Copies of the weights that `stretch_step` will need, by their names."""
    layers = ((name, layer) for name, layer in net.named_modules() if isinstance(layer, WEIGHTED))
    return {name: layer.weight.detach().clone() for name, layer in layers if _trainable(layer.weight)}


@torch.no_grad()
def stretch_step(net: nn.Module, before: Mapping[str, Tensor], growth: float) -> None:
    """Multiply each weight's last step by a half, plus `growth` times its size against that of its unit's weights."""
    for name, old in before.items():
        weight = net.get_submodule(name).get_parameter("weight")
        typical = old.square().mean(tuple(range(1, old.ndim)), keepdim=True).sqrt_().clamp_min_(1e-12)
        weight.copy_(old.lerp(weight, old.abs().mul_(growth / typical).add_(_LEAST_STEP)))


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    return output.movedim(-1 if isinstance(layer, nn.Linear) else 1, -1).flatten(0, -2)


def _trainable(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.requires_grad


def _untrained(layer: nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) -> bool:
    """PyTorch draws uniformly up to this limit. Training soon takes some weight past it."""
    limit = (1 + 1e-6) / math.sqrt(layer.weight[0].numel())
    return _trainable(layer.weight) and limit / 2 < float(layer.weight.abs().max()) <= limit
