"""Steps that a twin must take as they are."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda x, step: (x,))
def sealed(x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    """`step(x)` at full precision, as one operation whose insides no twin sees or swaps.

    A twin knows calls by their order, so a step whose layers vary in number from pass to pass must be sealed.
    """
    with torch.autocast(x.device.type, enabled=False):
        return step(x)
