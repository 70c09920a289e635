import pytest
import torch
from torch.nn import functional

from feint.twin import dense
from feint.twin.dense import Dense


@pytest.mark.parametrize("shape", [(5, 300), (2, 3, 300), (300,)])
@pytest.mark.parametrize("biased", [False, True])
def test_values_and_gradients_are_those_of_linear(shape, biased, monkeypatch):
    monkeypatch.setattr(dense, "ONEDNN_IS_QUICKER", torch.backends.mkldnn.is_available())
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=draws, requires_grad=True)
    weight, bias = torch.randn(200, 300, generator=draws), torch.randn(200, generator=draws) if biased else None
    ours, theirs = Dense(weight, bias)(x).relu_(), functional.linear(x, weight, bias).relu_()
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)), atol=1e-3, rtol=0)
