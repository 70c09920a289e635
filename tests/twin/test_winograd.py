"""Winograd's convolution equals PyTorch's own, up to rounding."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import feint
from feint.twin import winograd
from feint.twin.convolution import Convolution


@pytest.fixture
def tiled(monkeypatch):
    """The inputs that were convolved in tiles, on any processor."""
    calls, convolve = [], winograd._convolve
    monkeypatch.setattr(winograd, "MKL_KEEPS_UP", True)
    monkeypatch.setattr(winograd, "_convolve", lambda x, *rest: calls.append(x) or convolve(x, *rest))
    return calls


@pytest.mark.parametrize("seed", range(10))
def test_values_and_gradients_equal_conv2d(tiled, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    size, channels = tuple(draw.choice([4, 7, 10, 16, 27]) for _ in range(2)), draw.randint(64, 70)
    weight, bias = torch.randn(65, channels, 3, 3) / 24, draw.choice([None, torch.randn(65)])
    x = torch.randn(17, channels, *size)
    x = x.contiguous(memory_format=draw.choice([torch.channels_last, torch.contiguous_format])).requires_grad_()
    ours = winograd.quickest(Convolution(weight, bias, (1, 1), (1, 1), (1, 1), 1, size))(x).mul_(2)
    theirs = functional.conv2d(x, weight, bias, 1, 1).mul_(2)
    outer = torch.randn_like(theirs)
    assert torch.allclose(ours, theirs, atol=1e-4)
    assert torch.allclose(*(torch.autograd.grad((y * outer).sum(), x)[0] for y in (ours, theirs)), atol=1e-4)
    assert len(tiled) == 2


def test_a_job_uses_it_and_breaks_the_same_samples(tiled, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU(inplace=True)
    net, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 64, 3)).eval(), torch.rand(24, 1, 8, 8)
    monkeypatch.setattr("feint.core.hardware.has_bfloat16", lambda device: False)
    found = feint.attack(net, x, feint.L2(), feint.attacks.FMN(10))
    assert len(tiled) > 20
    monkeypatch.setattr(winograd, "MKL_KEEPS_UP", False)
    expected = feint.attack(net, x, feint.L2(), feint.attacks.FMN(10))
    assert found.rows.distance == pytest.approx(expected.rows.distance, rel=0.01)
