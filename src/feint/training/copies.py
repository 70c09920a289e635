"""Copies of the user's module."""

import copy

from torch import Tensor, nn

from feint.core.errors import InputError, brief


def copied(net: nn.Module) -> nn.Module:
    """Pruning and the older weight norms leave a computed weight on the layer, which deepcopy refuses."""
    held = [value for layer in net.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
    try:
        return copy.deepcopy(net, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The model cannot be copied ({brief(error)}). Keep only layers and settings in it.") from None
