from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from feint.core.errors import InputError
from feint.io import prepare


@dataclass
class Task:
    """A small network, and 8-bit images that it classifies correctly."""

    net: nn.Module
    pixels: torch.Tensor
    y: torch.Tensor

    @property
    def x(self):
        return self.pixels.float() / 255

    def assert_read(self, data, model=None, **options):
        """`data` must come out as exactly `x` and `y`, and the model must get them all right."""
        model, data = prepare(self.net if model is None else model, data, **options)
        x = data.read(data.index)
        assert torch.equal(x, self.x[data.index])
        assert data.labels.tolist() == self.y[data.index].tolist()
        assert data.labels.dtype == np.int64
        assert model(x).argmax(1).tolist() == data.labels.tolist()
        return data


@pytest.fixture
def task():
    """The class is the brightest channel."""
    y = torch.arange(12) // 4
    pixels = torch.randint(100, (12, 3, 8, 6), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels[torch.arange(12), y] += 150
    net = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    nn.init.dirac_(net[0].weight)
    return Task(net, pixels, y)


@pytest.fixture
def refused():
    def check(pattern, model, data, **options):
        with pytest.raises(InputError, match=pattern) as caught:
            prepare(model, data, **options)
        assert len(str(caught.value).splitlines()) <= 2

    return check
