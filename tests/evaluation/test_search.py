"""`evaluate` against closed forms and brute force, and what it promises about its effort."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from masks import Wrapped
from sklearn.svm import SVC
from torch import nn

import feint
from feint import demo
from feint.evaluation.evaluator import Evaluator
from feint.evaluation.search.efforts import EFFORTS

pytestmark = pytest.mark.usefixtures("search_alone")


def linear(classes, shape=(20,), count=60):
    """A linear model, inputs that the bounds do not hinder, and their classes."""
    torch.manual_seed(classes)
    net = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes))
    net[1].bias.data = -0.5 * net[1].weight.data.sum(1)
    x = 0.25 + 0.5 * torch.rand(count, *shape)
    return net, x, net(x).argmax(1)


def distances(net, x, y, ball):
    weight, scores = net[1].weight.detach(), net(x).detach()
    lengths = torch.cdist(
        weight[y], weight, p=1 if ball is feint.Linf else 2, compute_mode="donot_use_mm_for_euclid_dist"
    )
    return ((scores.gather(1, y[:, None]) - scores) / lengths).nan_to_num(torch.inf).amin(1).numpy()


def between(values, share):
    """A budget in the gap after this share of the sorted values."""
    at = int(share * len(values))
    return float(np.sort(values)[at : at + 2].mean())


@pytest.mark.parametrize("ball", [feint.Linf, feint.L2])
@pytest.mark.parametrize("classes", [2, 3, 8, 100, 21_000])
def test_it_is_exact_on_linear_models(classes, ball):
    net, x, y = linear(classes, count=60 if classes < 1000 else 12)
    nearest = distances(net, x, y, ball)
    result = feint.evaluate(net, (x, y), ball(between(nearest, 0.5)))
    assert np.array_equal(result.status == "unbroken", nearest > between(nearest, 0.5))


@pytest.mark.parametrize("shape", [(3, 7), (2, 4, 5), (1, 3, 4, 2)], ids=str)
def test_it_is_exact_on_inputs_of_any_shape(shape):
    net, x, y = linear(4, shape)
    nearest = distances(net, x, y, feint.Linf)
    result = feint.evaluate(net, (x, y), feint.Linf(between(nearest, 0.5)))
    assert np.array_equal(result.status == "unbroken", nearest > between(nearest, 0.5))
    assert result.adversarial.shape == x.shape


@pytest.mark.parametrize("squeeze", [False, True])
@pytest.mark.parametrize(
    "after", [lambda z: z, lambda z: z / 100 + 0.001, torch.sigmoid, lambda z: (500 * z).sigmoid()]
)
def test_one_logit_or_one_probability_is_two_classes(after, squeeze):
    net, x, _ = linear(1)
    model = Wrapped(net, after=lambda z: after(z).squeeze(1) if squeeze else after(z))
    threshold = -0.1 if 0 < float(after(torch.zeros(1))) < 0.5 else 0
    logits = net(x).detach()[:, 0] - threshold
    nearest = (logits.abs() / net[1].weight.detach().abs().sum()).numpy()
    result = feint.evaluate(model, (x, (logits > 0).long()), feint.Linf(between(nearest, 0.5)))
    assert result.clean_accuracy == 1
    assert np.array_equal(result.status == "unbroken", nearest > between(nearest, 0.5))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("seed", range(3))
def test_it_breaks_all_that_a_fine_grid_breaks(seed, activation):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(2, 48), activation(), nn.Linear(48, 48), activation(), nn.Linear(48, 4))
    for layer in net[::2]:
        nn.init.normal_(layer.weight, std=3 / layer.in_features**0.5)
    net[0].bias.data = -(net[0].weight.data * torch.rand(48, 2)).sum(1)
    x = torch.rand(100, 2)
    grid = torch.cartesian_prod(*[torch.linspace(-0.06, 0.06, 41)] * 2)
    with torch.no_grad():
        net[4].bias -= net(x).mean(0)
        y = net(x).argmax(1)
        holds = (net((x[:, None] + grid).clamp(0, 1)).argmax(2) == y[:, None]).all(1).numpy()
    unbroken = feint.evaluate(net, (x, y), feint.Linf(0.06)).status == "unbroken"
    assert 0 < holds.sum() < 100 and not (unbroken & ~holds).any()


def test_several_budgets_give_the_true_curve_for_less_than_their_sum():
    net, x, y = linear(5, count=300)
    nearest = distances(net, x, y, feint.Linf)
    threats = [feint.Linf(between(nearest, share)) for share in (0.1, 0.2, 0.3)]
    result = feint.evaluate(net, (x, y), threats)
    assert np.array_equal(result.rows.robust, nearest[:, None] > [threat.eps for threat in threats])
    assert result.cost.backward < 0.7 * sum(feint.evaluate(net, (x, y), t).cost.backward for t in threats)


@pytest.fixture(scope="module")
def digits():
    x, y = demo.digits()
    return demo.robust_model(), (x[:100], y[:100]), feint.Linf(0.22)


def test_it_breaks_all_that_strong_attacks_break(digits):
    unbroken = feint.evaluate(*digits).status == "unbroken"
    for attack in (feint.attacks.APGD(restarts=2), feint.attacks.APGD(loss="dlr"), feint.attacks.Square(500)):
        assert not (unbroken & (feint.attack(*digits, attack).status == "broken")).any()


def test_the_examples_score_exactly_the_figure(digits):
    net, (x, y), threat = digits
    result = feint.evaluate(*digits)
    for batch in (1, 7, 100):
        right = torch.cat([net(part).argmax(1) for part in result.adversarial.split(batch)]) == y
        assert np.array_equal(right, result.status == "unbroken")
    assert (result.adversarial - x).abs().max() <= threat.eps
    assert torch.equal(result.adversarial[result.status != "broken"], x[result.status != "broken"])


def test_a_seed_repeats_a_run(digits):
    first, again, other = (feint.evaluate(*digits, effort="quick", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.adversarial, again.adversarial)
    assert np.array_equal(first.rows.margin, again.rows.margin)
    assert not np.array_equal(first.rows.margin, other.rows.margin)


def test_every_survivor_gets_the_stated_minimum_and_more_effort_is_no_weaker():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10, bias=False))
    x = torch.rand(40, 8)

    def wavy(x):
        return net((8 * x).sin())  # no bound can follow it, so none cuts a search short

    results = [feint.evaluate(wavy, (x, wavy(x).argmax(1)), feint.Linf(0.02), effort=effort) for effort in EFFORTS]
    assert all(result.counts["broken"] and result.counts["unbroken"] for result in results)
    least = [result.least_effort.backward for result in results]
    assert all(spent >= stated for spent, stated in zip(least, (16, 21, 47), strict=True))
    assert results[0].robust_accuracy >= results[1].robust_accuracy >= results[2].robust_accuracy


def test_the_checks_hold_on_an_ordinary_model(digits):
    checks = feint.evaluate(*digits).checks
    assert len(checks) == 4 and all(check.tried and not check.doubts for check in checks)


class Misleading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, outer):
        return outer.roll(1, 1)


def test_gradients_that_mislead_fail_a_check_and_queries_take_over():
    net, x, y = linear(3)
    nearest = distances(net, x, y, feint.Linf)
    identity = nn.Linear(20, 20)
    identity.weight.data, identity.bias.data = torch.eye(20), torch.zeros(20)
    result = feint.evaluate(
        Wrapped(net, lambda x: Misleading.apply(identity(x))), (x, y), feint.Linf(between(nearest, 0.5))
    )
    assert np.array_equal(result.status == "unbroken", nearest > between(nearest, 0.5))
    assert any("Black box" in doubt for doubt in result.summary.doubts)


def test_a_model_that_nothing_can_move_leaves_a_doubt():
    net, x, _ = linear(3)
    net[1].bias.data[0] += 100
    result = feint.evaluate(net, (x, torch.zeros(60).long()), feint.Linf(0.1))
    assert result.robust_accuracy == 1
    assert any("unbounded" in doubt for doubt in result.summary.doubts)


def test_a_planted_example_is_found_in_a_real_network():
    """Zimmermann et al. 2022: a new last layer gives one hidden point in each ball the other class."""
    net, (x, _), eps, found = demo.robust_model(), demo.digits(), 0.22, []
    generator, features = torch.Generator().manual_seed(0), demo.robust_model()[:-1].requires_grad_(False)
    for image in x[:40]:
        inner = (image + 0.95 * eps * (2 * torch.rand(300, 1, 28, 28, generator=generator) - 1)).clamp(0, 1)
        planted = (image + eps * torch.randn(1, 1, 28, 28, generator=generator).sign()).clamp(0, 1)
        hidden = features(torch.cat([planted, image[None], inner]))
        readout = SVC(kernel="linear", C=1e4).fit(hidden, [1] + [0] * 301)
        net[-1] = nn.Linear(hidden.shape[1], 2, bias=True).requires_grad_(False)
        net[-1].weight.zero_()[1] = torch.tensor(readout.coef_[0])
        # Put the boundary just short of the planted point, so that little else in the ball crosses it.
        sides = hidden @ net[-1].weight[1]
        net[-1].bias.zero_()[1] = -torch.lerp(sides[1:].max(), sides[0], 0.999)
        if net(planted).argmax() == 1 and not net(torch.cat([image[None], inner])).argmax(1).any():
            found.append(feint.evaluate(net, (image[None], [0]), feint.Linf(eps)).status[0] == "broken")
    assert len(found) >= 30 and np.mean(found) >= 0.95


def test_errors_of_low_precision_do_not_discredit_the_twins():
    net, x, y = linear(2)
    nearest = distances(net, x, y, feint.Linf)
    threat = feint.Linf(between(nearest, 0.5))
    solver = Evaluator(feint.Model(net).bind(x[:4]), [threat], "quick", x, 0)
    precise = solver._views.precise
    # This twin calls breaks that the final check refuses, by far more than it admits to.
    solver._views.fast = replace(precise, forward=lambda x: precise.forward(x) + torch.tensor([0.05, 0]))
    rows = solver.solve(x, y.numpy(), None, np.arange(len(x)), lambda *_: None).rows
    assert (rows.status[nearest > threat.eps] == "unbroken").all() and not solver.notes
