"""A twin computes what the model does, or is not used."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from feint import Linf, Model
from feint.twin import Views
from feint.twin.soft import SoftActivation, Softness
from feint.twin.tape import Recording
from feint.twin.tuned import Tuned


class Branching(nn.Module):
    """A convolution that feeds batch norm and a skip, a shared layer, and a `view`."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
        self.last = nn.Linear(8 * 36, 5)

    def forward(self, x):
        x = self.first(x)
        x = self.norms[0](x).relu() + x
        x = self.shared(functional.relu(self.norms[1](self.shared(x)), inplace=True))
        return self.last(x.view(x.size(0), -1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.last = nn.Conv2d(3, 32, 4, 4), nn.Linear(32, 5)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.last(self.block(self.patches(x).flatten(2).mT).mean(1))


class Choosing(nn.Module):
    """Takes another layer for bright batches."""

    def __init__(self):
        super().__init__()
        self.dark, self.bright = nn.Linear(432, 5), nn.Linear(432, 5)

    def forward(self, x):
        return (self.bright if x.mean() > 0.8 else self.dark)(x.flatten(1))


def stack():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU6(True), nn.MaxPool2d(2)),
        *(
            nn.Conv2d(8, 8, 3, padding="same", groups=8),
            nn.PReLU(),
            nn.Conv2d(8, 8, 2, dilation=2),
            nn.SiLU(),
        ),
        *(
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(72, 256),
            nn.BatchNorm1d(256),
            nn.LeakyReLU(),
            nn.Linear(256, 5),
        ),
    )


def made(build):
    torch.manual_seed(0)
    net = build()
    net(torch.rand(32, 3, 12, 12) * 3)  # so that the batch norms hold more than their defaults
    return net.eval(), torch.rand(6, 3, 12, 12)


def value_and_gradient(forward, x):
    x = x.clone().requires_grad_()
    scores = forward(x)
    return scores.detach(), torch.autograd.grad(scores[:, 0].sum(), x)[0]


@pytest.mark.parametrize("build", [stack, Branching, Attention])
def test_the_twin_agrees_with_the_model(build):
    net, x = made(build)
    expected = value_and_gradient(net, x)
    for dtype, error in ((torch.float32, 1e-4), (torch.bfloat16, 0.15)):
        answers = value_and_gradient(Tuned(net, Recording(net, x[:2]), dtype, {}), x)
        for answer, truth in zip(answers, expected, strict=True):
            assert answer.dtype == torch.float32 and (answer - truth).norm() < error * truth.norm()


@pytest.mark.parametrize("build", [stack, Branching, Attention])
def test_views_keep_a_twin_that_agrees(build):
    net, x = made(build)
    views = Views(Model(net).bind(x), x, Linf(0.1))
    assert isinstance(views.precise.forward, Tuned) and views.access == "gradients" and not views.notes
    views.softness.value = 1
    assert torch.allclose(value_and_gradient(views.precise.forward, x)[0], net(x), atol=1e-5)


def test_a_pass_that_takes_another_path_is_still_right():
    net, x = made(Choosing)
    twin = Tuned(net, Recording(net, x), torch.float32, {})
    assert torch.allclose(twin(x * 0.1 + 0.9), net(x * 0.1 + 0.9))


def test_a_budget_below_what_bfloat16_resolves_rules_it_out():
    net, x = made(stack)
    views = Views(Model(net).bind(x), x, Linf(1e-4))
    assert views.fast is views.precise is not views.plain


def test_stored_choices_are_made_again():
    net, x = made(stack)
    tuning = {"batch": 16, "bfloat16": False}
    assert Views(Model(net).bind(x), x, Linf(0.1), tuning).tuning == tuning


@pytest.mark.parametrize(
    ("func", "slope"),
    [
        (functional.relu, lambda z: (z / 0.5).sigmoid()),
        (functional.relu6, lambda z: (z / 2 + 0.5).clamp(0, 1)),
    ],
)
def test_a_soft_activation_has_true_values_and_an_averaged_slope(func, slope):
    softness, z = Softness(), torch.linspace(-3, 3, 25).requires_grad_()
    step = SoftActivation(func, func.__name__, softness)
    softness.measuring = True
    step(z), step(z + 0.25 * 3**0.5)
    softness.measuring, softness.value = False, 2
    assert torch.equal(step(z), func(z))
    assert torch.allclose(torch.autograd.grad(step(z).sum(), z)[0], slope(z), atol=1e-6)
