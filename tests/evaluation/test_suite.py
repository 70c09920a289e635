"""The AutoAttack suite: its verdicts, and the budgets that it spends."""

import numpy as np
import pytest
import torch
from attacks.bench import Linear, solve
from torch import nn

from feint import L1, L2, Linf
from feint.core.errors import InputError
from feint.core.model import Model
from feint.evaluation import suite
from feint.evaluation.suite import Suite

APGD, FAB, SQUARE = np.array([101, 100]), np.array([200, 100]), np.array([5000, 0])
"""Forward and backward passes of one run. APGD also scores its last iterate, and FAB each step's result."""


def suite_for(net, x, threat, version="autoattack", batch=256):
    return Suite(Model(net).bind(x[:4], 2), threat, version, x[:4], 0, {"batch": batch})


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(suite, "_STEPS", 20)
    monkeypatch.setattr(suite, "_QUERIES", 50)


@pytest.mark.parametrize(
    ("version", "threat", "names", "passes"),
    [
        ("autoattack", Linf(1e-5), "APGD-CE APGD-T FAB-T Square", 10 * APGD + 9 * FAB + SQUARE),
        ("autoattack", L1(1e-5), "APGD-CE APGD-T FAB-T Square", 10 * APGD + 9 * FAB + SQUARE),
        ("autoattack-rand", L2(1e-5), "APGD-CE APGD-DLR", 2 * APGD),
        (
            "autoattack-plus",
            Linf(1e-5),
            "APGD-CE APGD-DLR FAB Square APGD-T FAB-T",
            19 * APGD + 5 * FAB * (1, 9) + (10, 0) + SQUARE + 9 * FAB,  # untargeted FAB ranks classes and bisects
        ),
    ],
    ids=["standard", "L1", "rand", "plus"],
)
def test_a_survivor_gets_the_published_budgets(version, threat, names, passes, monkeypatch):
    if "Square" in names and (version, threat.norm) != ("autoattack", "Linf"):  # that one spends all of its queries
        monkeypatch.setattr(suite, "_QUERIES", 50)
        passes = passes - SQUARE + (50, 0)
    net, heard = Linear(classes=12), {}
    x, y = net.samples(2)
    rows = suite_for(net, x, threat, version).solve(x, y.numpy(), None, np.arange(2), heard.__setitem__).rows
    assert list(heard) == names.split() and (rows.status == "unbroken").all()
    assert (rows.forward == passes[0]).all() and (rows.backward == passes[1]).all()


@pytest.mark.parametrize("ball", [Linf, L2, L1])
@pytest.mark.parametrize("classes", [2, 3, 6])
def test_it_is_exact_on_linear_models(ball, classes, brief):
    net = Linear(classes=classes)
    x, y = net.samples(24)
    nearest = net.nearest(x, y, ball.norm)
    threat = ball(float(nearest.sort().values[11:13].mean()))
    shard = solve(suite_for(net, x, threat), x, y)
    broken = shard.rows.status == "broken"
    assert np.array_equal(broken, nearest < threat.eps)
    assert np.array_equal(net(shard.adversarial).argmax(1) != y, broken)
    assert threat.contains(shard.adversarial, x, (0, 1)).all()
    assert (shard.rows.forward[shard.rows.method == "APGD-CE"] <= 5 * 21).all()


class Decoy(nn.Module):
    """Class 0 leads. Class 1 is close behind and cannot catch up; class 4 can, from too far for cross-entropy."""

    def forward(self, x):
        change = x.flatten(1) - 0.5
        one, two = change[:, :20].mean(1), change[:, 20:].mean(1)
        return torch.stack([0 * one, one - 1, one - 2, one - 3, 3000 * two - 250], 1)


def test_lanes_side_by_side_give_the_examples_of_one_after_another(brief):
    x, y = 0.5 + torch.linspace(-0.01, 0.01, 240).view(6, 40), torch.zeros(6, dtype=torch.long)
    wide, narrow = (solve(suite_for(Decoy(), x, Linf(0.1), batch=batch), x, y) for batch in (256, 2))
    assert (wide.rows.method == "APGD-T").all() and (wide.rows.adversarial_prediction == 4).all()
    assert torch.equal(wide.adversarial, narrow.adversarial)


class Misleading(Linear):
    """Its gradients point the wrong way."""

    def forward(self, x):
        return super().forward(2 * x.detach() - x)


def test_square_breaks_what_gradients_miss(monkeypatch):
    monkeypatch.setattr(suite, "_STEPS", 5)
    net = Misleading((1, 8, 8), classes=2)
    x, y = net.samples()
    nearest = net.nearest(x, y, "Linf")
    rows = solve(suite_for(net, x, Linf(1.3 * float(nearest.max()))), x, y).rows
    assert (rows.status == "broken").all() and rows.method[nearest.argmax()] == "Square"


def test_rand_averages_twenty_draws_of_a_random_model(brief):
    class Noisy(Linear):
        def forward(self, x):
            return super().forward(x + 0.01 * torch.randn_like(x))

    x, y = Linear().samples(4)
    rows = solve(suite_for(Noisy(), x, Linf(1e-5), "autoattack-rand"), x, y).rows
    assert (rows.backward == 2 * 20 * 20).all()
    assert (solve(suite_for(Noisy(), x, Linf(0.3), "autoattack-rand"), x, y).rows.robust == 0).all()
    assert any("autoattack-rand" in note for note in suite_for(Noisy(), x, Linf(0.1)).notes)


def test_a_model_without_gradients_is_refused():
    net = Linear()
    x, _ = net.samples()
    with pytest.raises(InputError, match="needs gradients"):
        suite_for(net.labels, x, Linf(0.1))
