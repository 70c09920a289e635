"""The branches for a GPU, on a processor. tests/test_cuda.py runs them on one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import feint
from feint import demo
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.twin.soft import SoftActivation, Softness

THREAT = feint.Linf(0.22)
JOBS = {
    "evaluate": lambda *job: feint.evaluate(*job, THREAT, effort="quick"),
    "PGD": lambda *job: feint.attack(*job, THREAT, feint.attacks.PGD(steps=20)),
    "Square": lambda *job: feint.attack(*job, THREAT, feint.attacks.Square(queries=100)),
}


@pytest.fixture(params=JOBS.values(), ids=JOBS)
def job(request):
    return request.param


@pytest.fixture(scope="module")
def data():
    return tuple(part[:40] for part in demo.digits())


def assert_alike(result, reference, net, y):
    assert abs(result.counts["unbroken"] - reference.counts["unbroken"]) <= 2
    assert np.array_equal((net(result.adversarial).argmax(1) == y).cpu(), result.status == "unbroken")


def test_the_branches_for_a_gpu_give_the_same_answer_on_a_processor(job, data, monkeypatch):
    net = demo.robust_model()
    reference = job(net, data)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_alike(job(net, data), reference, net, data[1])


@pytest.mark.parametrize("rows", [1, 5, 16, 17, 40])
def test_filler_rows_change_no_answer(rows, data):
    x, sizes, net = data[0][:rows], [], demo.robust_model()
    plain = Oracle.exact(Model(net).bind(x))
    padded = replace(plain, padded=True, forward=lambda x: sizes.append(len(x)) or net(x))

    def answers(oracle):
        return *oracle.gradient(x, lambda s, _: s[:, 0]), *oracle.gradients(x, lambda s, _: s[:, :3], 3)

    torch.testing.assert_close(answers(padded), answers(plain), atol=1e-4, rtol=0)
    assert set(sizes) == {{1: 1, 5: 16, 16: 16, 17: 32, 40: 64}[rows]}


@pytest.mark.parametrize("function", [torch.relu, torch.tanh])
def test_a_softness_that_is_held_in_a_tensor_gives_the_same_gradient(function):
    softness, z = Softness(), torch.linspace(-3, 3, 25).requires_grad_()
    activation = SoftActivation(function, function.__name__, softness)
    softness.measuring = True
    activation(z.detach()), activation(z.detach() + 1)
    softness.measuring, softness.value = False, 2
    (expected,) = torch.autograd.grad(activation(z).sum(), z)
    with softness.held_in(torch.tensor(2.0)):
        (found,) = torch.autograd.grad(activation(z).sum(), z)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, torch.autograd.grad(function(z).sum(), z)[0])
