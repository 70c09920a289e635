"""The output of a named layer of the user's module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from feint.core.errors import InputError


@contextmanager
def watching(net: Callable[..., Any], layer: str | None) -> Iterator[list[Tensor]]:
    """A list that holds the layer's output from the latest pass, one flat row a sample; empty with no layer."""
    latest: list[Tensor] = []
    if layer is None:
        yield latest
        return

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        # The copy outlasts a next layer that works in place. As a second reader of the output, it also keeps a
        # twin that is tuned under this hook from folding that layer into this one.
        latest[:] = [output.clone().flatten(1)] if isinstance(output, Tensor) and output.ndim > 1 else []

    with layer_named(net, layer).register_forward_hook(keep):
        yield latest


def layer_named(net: Callable[..., Any], layer: str) -> nn.Module:
    # Names are those of the user's module, not of what feint has put around it to rearrange or resize inputs.
    while type(net).__module__.startswith("feint.") and hasattr(net, "net"):
        net = net.net
    if not isinstance(net, nn.Module):
        raise InputError(f"Layer {layer!r} cannot be read: that needs a torch.nn.Module.")
    layers = dict(net.named_modules())
    if layer not in layers:
        last = ", ".join([name for name in layers if name][-12:]) or "none"
        raise InputError(f"The model has no layer {layer!r}. The last of its named_modules() are: {last}.")
    return layers[layer]
