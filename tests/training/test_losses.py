"""The core methods in a user's own loop, against closed forms."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import feint
from feint import demo, training
from feint.core.random import Random
from feint.training.ascent import Ascent
from feint.training.augment import augmented

EPS = 0.05


@pytest.fixture
def linear():
    """A binary linear model, samples away from the bounds, and each one's worst case."""
    torch.manual_seed(0)
    net, x, y = nn.Linear(12, 2), 0.2 + 0.6 * torch.rand(32, 12), torch.randint(2, (32,))
    return net, x, y, x + EPS * (net.weight[1 - y] - net.weight[y]).detach().sign()


@pytest.mark.parametrize("kind", [training.FGSM, training.PGD])
def test_the_loss_and_its_gradient_are_the_worst_case_of_a_linear_model(kind, linear):
    net, x, y, worst = linear
    loss, expected = kind(feint.Linf(EPS))(net, x, y), cross_entropy(net(worst), y)
    assert net.weight.grad is None and net.training
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, net.weight) for value in (loss, expected)))


def test_fast_starts_at_random_and_steps_most_of_the_way(linear):
    net, x, y, worst = linear
    method = training.Fast(feint.Linf(EPS))
    along = (method.transform(method.batch(net, x, y)).adversarial - x) / (worst - x)
    assert 0.249 < along.min() < 0.3 and along.max() < 1.001


@pytest.mark.parametrize("steps", [1, 2, 4, 7, 40])
def test_steps_shrink_and_can_cross_the_ball(steps):
    shares = Ascent(steps).shares(EPS)
    assert len(shares) == steps and shares == sorted(shares, reverse=True) and sum(shares) > 2.499
    assert Ascent(steps, EPS / 4).shares(EPS) == [0.25] * steps


def test_mixed_batches_attack_their_fraction(linear):
    net, x, y, worst = linear
    method = training.MPGD(feint.Linf(EPS), fraction=0.25)
    mixed = method.transform(method.batch(net, x, y)).adversarial
    assert (mixed == x).all(1).sum() == 24 and mixed.isclose(worst).all(1).sum() == 8


def test_trades_equals_its_formula_at_a_corner_of_the_ball(linear):
    net, x, y, worst = linear
    method = training.TRADES(feint.Linf(EPS), beta=3)
    torch.manual_seed(1)
    found = method.transform(method.batch(net, x, y)).adversarial
    assert (found.isclose(worst).all(1) | found.isclose(2 * x - worst).all(1)).all()
    p, q = net(x).softmax(1), net(found).softmax(1)
    torch.manual_seed(1)
    torch.testing.assert_close(method(net, x, y), cross_entropy(net(x), y) + 3 * (p * (p / q).log()).sum(1).mean())


def test_mean_std_softmax_and_the_ramp(linear):
    net, x, y, worst = linear
    model = feint.Model(nn.Sequential(net, nn.Softmax(1)), mean=0.5, std=0.25)
    loss = training.PGD(feint.Linf(2 * EPS))(model, x, y, ramp=0.5)
    torch.testing.assert_close(loss, cross_entropy(net((worst - 0.5) / 0.25), y))


def test_the_attack_follows_the_weights_and_leaves_batch_norm_alone():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 8, 4, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1352, 10))
    (x, y), method = (part[:32] for part in demo.digits()), training.FGSM(feint.Linf(0.1))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        method(net, x, y).backward()
        optimizer.step()
    found = method.transform(method.batch(net, x, y)).adversarial
    assert net[1].num_batches_tracked == 5
    (gradient,) = torch.autograd.grad(cross_entropy(net.eval()(x.requires_grad_()), y), x)
    assert found.isclose((x + 0.1 * gradient.sign()).clamp(0, 1)).float().mean() > 0.97


def test_it_works_where_lightning_validates_and_can_be_copied(linear):
    net, x, y, worst = linear
    method = training.PGD(feint.Linf(EPS))
    with torch.inference_mode():
        torch.testing.assert_close(method(net, x.clone(), y.clone()), cross_entropy(net(worst), y))
    assert pickle.loads(pickle.dumps(method)).steps == copy.deepcopy(method).steps


def test_methods_combine_in_the_order_of_their_stages(linear):
    @dataclass(eq=False)
    class Doubled(training.Method):
        def loss(self, batch, inner):
            return 2 * inner(batch)

    net, x, y, worst = linear
    torch.testing.assert_close((Doubled() + training.PGD(feint.Linf(EPS)))(net, x, y), 2 * cross_entropy(net(worst), y))
    named = training.by_name(["AWP"], {"pgd.steps": 3})
    assert named.name == "pgd+awp" and named.members[0].steps == 3


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda net, x, y: training.PGD()(net, x, y), "needs a threat"),
        (lambda net, x, y: training.PGD(0.1), "looks like"),
        (lambda net, x, y: training.PGD(steps=0), "steps must be"),
        (lambda net, x, y: training.PGD(feint.Linf(EPS))(net, 4 * x - 2, y), "outside the bounds"),
        (lambda net, x, y: training.PGD(feint.L0(2))(net, x, y), "not L0"),
        (lambda net, x, y: training.by_name("pgd+trades"), "Keep one"),
        (lambda net, x, y: training.by_name("pdg"), "Choose from"),
        (lambda net, x, y: training.by_name("pgd", {"beta": 1}), "no setting 'beta'"),
    ],
)
def test_refusals(act, words, linear):
    with pytest.raises(feint.InputError, match=words):
        act(*linear[:3])


def test_shifts_cover_their_range_and_never_mirror():
    x = torch.zeros(200, 1, 32, 32)
    x[:, :, 10, 5] = 1
    places = augmented(x, "shift", Random(torch.arange(200).numpy(), x.device)).nonzero()[:, 2:]
    assert len(places) == 200
    assert places.unique(dim=0).tolist() == [[row, column] for row in range(8, 13) for column in range(3, 8)]
