"""Frozen linear layers, through the quicker library."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_WEIGHTS = 1 << 15
ONEDNN_IS_QUICKER = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
"""PyTorch leaves float32 products to MKL, which does not use AVX-512 on AMD processors. Without that, MKL is ahead."""


class Dense:
    """`linear` with fixed weights in one type."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS
        self._onednn = large and weight.is_cpu and weight.dtype == torch.float32 and ONEDNN_IS_QUICKER

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if not self._onednn or x.ndim < 2:
            return functional.linear(x, self.weight, self.bias)
        return (_Product.apply if x.requires_grad else onednn_linear)(x, self.weight, self.bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        # Autograd forbids changing a function's output in place if it is a view, as this may be.
        return onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(outer, ctx.weight.T, None), None, None
