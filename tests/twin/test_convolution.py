"""The blocked gradient equals PyTorch's own, for any geometry."""

import random

import pytest
import torch
from torch.nn import functional

from feint.twin.convolution import Convolution


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients_equal_conv2d(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    kernel, stride = ((draw.randint(1, top), draw.randint(1, top)) for top in (7, 4))
    padding = tuple(draw.randint(0, size) for size in kernel)
    size = tuple(draw.randint(size, 20) for size in kernel)
    channels = draw.choice([1, 2, 3, 4, 8, 16])
    weight, bias = torch.randn(5, channels, *kernel).double(), torch.randn(5).double()
    x = torch.randn(3, channels, *size).double()
    x = x.contiguous(memory_format=draw.choice([torch.channels_last, torch.contiguous_format])).requires_grad_()

    ours = Convolution(weight, bias, stride, padding, (1, 1), 1, size)(x)
    theirs = functional.conv2d(x, weight, bias, stride, padding)
    outer = torch.randn_like(theirs)
    assert torch.allclose(ours, theirs)
    assert torch.allclose(*(torch.autograd.grad(output, x, outer)[0] for output in (ours, theirs)))


@pytest.mark.parametrize("width", range(3, 12))
def test_a_layer_with_one_output_channel_in_float32(width):
    torch.manual_seed(width)
    weight, x = torch.randn(1, 3, 3, 3), torch.randn(8, 3, 6, width, requires_grad=True)
    ours, theirs = Convolution(weight, None, (1, 1), (0, 0), (1, 1), 1, (6, width))(x), functional.conv2d(x, weight)
    assert torch.allclose(*(torch.autograd.grad(output.square().sum(), x)[0] for output in (ours, theirs)), atol=1e-3)
