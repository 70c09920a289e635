"""From inputs to codes and back, through a VAE of feint's or the user's own networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.fitted.scope import Scope
from feint.core.errors import InputError, brief
from feint.core.model import Model
from feint.core.modes import evaluating
from feint.core.rows import unit

_STEPS, _MOMENTUM = 60, 0.7


@dataclass(frozen=True)
class Coder:
    """`code` is the shape of one code. With no `encoder`, codes are found by gradient descent."""

    decoder: Model
    encoder: Model | None
    code: tuple[int, ...]

    def decode(self, codes: Tensor, like: Tensor) -> Tensor:
        """In the shape and type of `like`, with a gradient to `codes`."""
        return _call(self.decoder, codes).to(like).reshape(like.shape)

    def encode(self, x: Tensor) -> Tensor:
        if self.encoder is None:
            return self._invert(x)
        with torch.no_grad():
            return _call(self.encoder, x).to(x)

    def check(self, scope: Scope) -> None:
        """Refuse networks that cannot draw the samples of `scope`."""
        low, high = scope.bounds
        blank = torch.full((2, *scope.shape), low)
        try:
            with torch.no_grad():
                drawn = self.decode(
                    blank.new_zeros(2, *self.code) if self.encoder is None else self.encode(blank), blank
                )
        except Exception as error:
            raise InputError(
                f"The decoder cannot draw samples shaped {scope.shape} ({brief(error)}).\n"
                "Set latent to the size or shape of its codes, or give an encoder that makes them."
            ) from error
        slack = (high - low) / 4
        if not low - slack <= drawn.min() <= drawn.max() <= high + slack:
            raise InputError(f"The decoder's outputs lie far outside the bounds {scope.bounds}. Scale them to fit.")

    def _invert(self, x: Tensor) -> Tensor:
        """Descent from the zero code, with steps that start at a quarter of a normal code's length."""
        codes = x.new_zeros(len(x), *self.code)
        velocity, size = torch.zeros_like(codes), codes[0].numel() ** 0.5 / 4
        for step in range(_STEPS):
            with torch.enable_grad():
                error = (self.decode(at := codes.detach().requires_grad_(), x) - x).square().sum()
                (slope,) = torch.autograd.grad(error, at)
            velocity.lerp_(unit(slope.nan_to_num(0, 0, 0)), 1 - _MOMENTUM)
            codes.sub_(velocity, alpha=size * (1 - step / _STEPS) ** 2)
        return codes


def _call(model: Model, values: Tensor) -> Tensor:
    home = next((tensor for tensor in model.tensors() if tensor.is_floating_point()), values)
    with evaluating(model.net):
        output = model.net(values.to(home))
    return output[0] if isinstance(output, tuple) else output  # such as an encoder's mean, beside its spread
