"""The estimated cost of a forward pass, against PyTorch's own counter."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from feint.twin.flops import estimate_flops
from feint.twin.tape import Recording


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Conv2d(128, 64, 3, stride=2, groups=2), (128, 9, 9)),
        (nn.Linear(512, 64), (5, 512)),
        (nn.TransformerEncoderLayer(384, 2, 768, dropout=0, batch_first=True), (6, 384)),
    ],
    ids=["convolution", "linear", "transformer"],
)
def test_estimate_is_near_the_counted_flops(module, shape):
    x = torch.rand(2, *shape)
    with FlopCounterMode(display=False) as counter:
        module(x)
    assert 1 <= estimate_flops(Recording(module, x)) / (counter.get_total_flops() / len(x)) < 1.15
