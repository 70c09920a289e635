"""A step with a gradient of the user's choosing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.twin.unmasked import through


class BPDA(nn.Module):
    """Computes `step`, and takes its gradient from `surrogate`: by default, as if it changed nothing.

    Backward pass differentiable approximation (Athalye et al. 2018). Put it in a model in place of a step that
    has no useful gradient. `step` may use NumPy or anything else, and returns a tensor or an array.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], surrogate: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.step, self.surrogate = step, surrogate

    def forward(self, x: Tensor) -> Tensor:
        value = torch.as_tensor(self.step(x.detach().clone())).to(x)
        smooth = x if self.surrogate is None else self.surrogate(x)
        if smooth.shape != value.shape:
            raise InputError(
                f"The step returns shape {tuple(value.shape)} and its surrogate {tuple(smooth.shape)}. "
                "Give BPDA a surrogate that returns the same shape."
            )
        return through(value, smooth)
