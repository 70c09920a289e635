"""The type to compute in."""

import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """`values` in float32, unless their own type is finer."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def supports_float64(device: torch.device) -> bool:
    return device.type != "mps"


def to_float64(tensor: Tensor) -> Tensor:
    """`tensor` in float64: on the CPU, if its device has no such type."""
    return (tensor if supports_float64(tensor.device) else tensor.cpu()).double()


def to_widest_float(tensor: Tensor) -> Tensor:
    """`tensor` on its device, in float64 where the device has that type and otherwise in float32."""
    return tensor.double() if supports_float64(tensor.device) else tensor.float()


def move_float64(tensor: Tensor, device: torch.device) -> Tensor:
    """A non-negative float64 `tensor` on `device`. A cast to float32 rounds down, so upper bounds on it still hold."""
    if supports_float64(device):
        return tensor.to(device)
    rounded = tensor.float()
    return rounded.where(rounded <= tensor, rounded.nextafter(torch.zeros_like(rounded))).to(device)
