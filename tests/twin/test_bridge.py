"""A bridge finds the linear part of a step, and BPDA takes the user's word for it."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import feint
from feint.twin.bridge import fit_bridge

SCALE = torch.tensor([2.0, -1.0, 0.5]).view(3, 1, 1)
STEPS = {
    "normalise": lambda x: x * SCALE - 1,
    "BGR": lambda x: x.flip(1),
    "grey": lambda x: x.mean(1, keepdim=True),
    "mirror": lambda x: x.flip(-1),
    "resize": lambda x: functional.interpolate(x, 20, mode="bilinear"),
    "crop": lambda x: x[..., 2:-2, 2:-2],
    "flatten": lambda x: 1 - 3 * x.flatten(1),
    "flatten, channels last": lambda x: x.movedim(1, -1).flatten(1),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_bridge_has_the_gradient_of_a_linear_step(step):
    torch.manual_seed(0)
    x = torch.rand(8, 3, 12, 12, requires_grad=True)
    bridge, outer = fit_bridge(x.detach(), step(x).detach()), torch.randn_like(step(x))
    assert torch.allclose(*(torch.autograd.grad(f(x), x, outer)[0] for f in (bridge, step)), atol=1e-3)


def test_no_bridge_is_fitted_to_noise():
    torch.manual_seed(0)
    assert fit_bridge(torch.rand(8, 3, 12, 12), torch.rand(8, 3, 12, 12)) is None


def test_bpda_has_the_value_of_the_step_and_the_gradient_of_the_surrogate():
    x = torch.linspace(0, 1, 7, requires_grad=True)
    z = feint.BPDA(lambda x: np.round(x.numpy() ** 2, 1), torch.square)(x)
    assert torch.equal(z, x.square().round(decimals=1))
    assert torch.equal(torch.autograd.grad(z.sum(), x)[0], 2 * x)


def test_bpda_refuses_a_surrogate_of_another_shape():
    with pytest.raises(feint.InputError, match="same shape"):
        feint.BPDA(lambda x: x[:, :2])(torch.rand(2, 4))
