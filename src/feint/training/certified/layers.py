"""Layers that stretch no distance in L2. Stored models name these classes, so they must stay here."""

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.training.methods.anatomy import CONVOLUTIONS, WEIGHTED


class MaxMin(nn.Module):
    """GroupSort in pairs (Anil et al. 2019): each channel of the first half is sorted with one of the second.

    Unlike a ReLU it keeps the length of the gradient. An odd channel passes through.
    """

    def forward(self, x: Tensor) -> Tensor:
        half, odd = divmod(x.shape[1], 2)
        first, second, rest = x.split([half, half, odd], 1)
        return torch.cat([first.maximum(second), first.minimum(second), rest], 1) if half else x


class TwoSidedReLU(nn.Module):
    """Both signs of each channel, and so twice as many channels (Qian and Wegman 2019)."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x.relu(), (-x).relu()], 1)


class Rescaled(nn.Module):
    """A linear layer or a convolution whose constant is at most 1, whatever its weights (Qian and Wegman 2019).

    The paper divides all weights by the root of the largest row sum of |W W'|. Here each row is divided by its
    own (Prach and Lampert 2022), which is as safe and shrinks them less.
    """

    def __init__(self, layer: nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        if not isinstance(layer, WEIGHTED) or getattr(layer, "padding_mode", "zeros") != "zeros":
            raise InputError(f"Only a linear layer, or a convolution that pads with zeros, can be rescaled: {layer}.")
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        weight = self.layer.weight
        with torch.autocast(weight.device.type, enabled=False):
            sums = self._overlaps().abs().flatten(1).sum(1).clamp_min(1e-12)
        scaled = weight * sums.rsqrt().view(-1, *[1] * (weight.ndim - 1))
        return torch.func.functional_call(self.layer, {"weight": scaled}, (x,))

    def _overlaps(self) -> Tensor:
        """The products of each row of the operator with the others: of each kernel with the shifts of all."""
        layer, weight = self.layer, self.layer.weight
        if not isinstance(layer, CONVOLUTIONS):
            return weight @ weight.T
        ones = [1] * len(layer.stride)
        stride = layer.stride if set(layer.dilation) == {1} else ones
        reach = [(size - 1) // step * step for size, step in zip(layer.kernel_size, stride, strict=True)]
        overlaps = [
            torch.convolution(group, group, None, stride, reach, ones, False, [0] * len(ones), 1)
            for group in weight.chunk(layer.groups)
        ]
        return torch.cat(overlaps)
