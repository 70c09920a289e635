"""A policy's action with a slope where it saturates.

A trained policy spends much of its time at the ends of a tanh or a clamp. There the action shows an attack neither a
gradient nor a change, however near the other end is.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.twin.tape import name_of
from feint.twin.unmasked import CLAMPS

_SLOPE = 0.03
_KNEES = {"tanh": 3, "sigmoid": 6}
"""Where each is within a quarter of a percent of its range from an end."""
_SQUASHES = {*_KNEES, *CLAMPS, "hardtanh", "relu"}


class Leaky(TorchFunctionMode):
    """While open, whatever squashes a tensor of `entries` numbers rises a little past its ends."""

    def __init__(self, entries: int) -> None:
        super().__init__()
        self._entries = entries
        self.used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, z = name_of(func).removesuffix("_"), kwargs or {}, args[0] if args else None
        if not (name in _SQUASHES and isinstance(z, Tensor) and z.is_floating_point() and z.numel() == self._entries):
            return func(*args, **kwargs)
        self.used, z = True, z.clone()  # the call may work in place
        output = func(*args, **kwargs)
        excess = z - (z.clamp(-_KNEES[name], _KNEES[name]) if name in _KNEES else output)
        # Compressed, so that going further into saturation does not outweigh a real change of another entry.
        return output + _SLOPE * excess.asinh()
