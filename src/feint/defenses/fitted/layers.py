"""Which layers of a classifier to read, and their outputs as rows of a modest width."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError
from feint.core.layers import layer_named
from feint.defenses.stack import Classifier

_WIDEST = 1024


def hidden_layers(model: Classifier, x: Tensor) -> list[str]:
    """The modules that finish just before a layer with weights begins, in order. The last is the last hidden layer.

    A function and an ONNX file show none.
    """
    try:
        root = layer_named(model.net, "")
    except InputError:
        return []
    finished: list[tuple[str, torch.Size]] = []
    feeding: list[int] = []

    def finish(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1 and len(output) == len(x):
            finished.append((name, output.shape))

    def begin(module: nn.Module, inputs: Any) -> None:
        at = len(finished) - 1
        # Before it is flattened, an output still has its places to pool over.
        while at > 0 and finished[at - 1][1].numel() == finished[at][1].numel() and len(finished[at][1]) == 2:
            if len(finished[at - 1][1]) == 2:
                break
            at -= 1
        feeding.append(at)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in root.named_modules():
            if name:
                hooks.enter_context(module.register_forward_hook(partial(finish, name)))
                if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(begin))
        model(x)
    # A module that runs several times shows only its last output.
    last = {name: at for at, (name, _) in enumerate(finished)}
    return sorted({finished[at][0] for at in feeding if at >= 0}, key=last.__getitem__)


def spaced(layers: list[str], count: int) -> list[str]:
    """At most `count` of the layers, evenly spread from the first to the last."""
    if len(layers) <= count:
        return layers
    return [layers[round(at * (len(layers) - 1) / (count - 1))] for at in range(count)]


def pooled(output: Tensor) -> Tensor:
    """A layer's output as one row a sample, averaged over its places as far as a width of about 1,024 needs."""
    if output.ndim == 2 or output.shape[1:].numel() <= _WIDEST:
        return output.flatten(1)
    if output.ndim == 3:  # either axis may be the tokens or the time
        return torch.cat([output.mean(1), output.mean(2)], 1)
    image = output.flatten(1, -3)
    side = max(math.isqrt(_WIDEST // image.shape[1]), 1)
    window = [math.ceil(length / side) for length in image.shape[2:]]
    return functional.avg_pool2d(image, window, ceil_mode=True).flatten(1)
