"""`evaluate` on defended and rejecting models, against closed forms where there are any."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import toy
from scipy.optimize import linprog
from torch import nn

import feint
from feint import attacks, demo
from feint.core.goal import Goal
from feint.core.losses import LOSSES
from feint.defenses import BitDepth, Defense, Detector, Mean
from feint.defenses.filters.flips import LevelFlips

EPS = 0.04
NET = toy.net(classes=3).requires_grad_(False)
X, Y = toy.samples(60, NET)
# Much like the gradient of a margin, so that the plain attack sets it off.
ALARM = NET[1].weight[1] - NET[1].weight[0] + 0.6 * torch.randn(36, generator=torch.Generator().manual_seed(7))
LIMIT = float((X.flatten(1) @ ALARM).quantile(0.7))


class Linear(Detector):
    def __init__(self, unit=1.0):
        super().__init__(LIMIT * unit, scale=1)
        self.unit = unit

    def score(self, seen):
        return seen.x.flatten(1) @ ALARM * self.unit


def breakable(x, wanted, eps=EPS):
    """Whether class `wanted` can win with no alarm, by a linear program."""
    weight, scores = NET[1].weight, NET(x[None])[0]
    rows = torch.cat([weight - weight[wanted], ALARM[None]])
    room = torch.cat([scores[wanted] - scores, (LIMIT - x.flatten() @ ALARM)[None]])
    return linprog(np.zeros(36), rows.numpy(), room.numpy(), bounds=(-eps, eps)).success


def truth(eps=EPS):
    right = (NET(X).argmax(1) == Y) & (X.flatten(1) @ ALARM <= LIMIT)
    held = [not any(breakable(x, k, eps) for k in range(3) if k != y) for x, y in zip(X, Y, strict=True)]
    return right.numpy(), right.numpy() & held


RIGHT, ROBUST = truth()


def test_a_goal_is_met_only_by_a_wrong_answer_that_is_not_rejected():
    scores = torch.randn(500, 5, generator=torch.Generator().manual_seed(0))
    classes, answers = torch.arange(500) % 4, scores.argmax(1)
    for targeted in (False, True):
        goal = Goal(classes, targeted, reject=4)
        expected = ((answers == classes) == targeted) & (answers != 4)
        assert torch.equal(goal.met(scores), expected) and torch.equal(goal.leads(scores).amax(1) > 0, expected)
        assert all(torch.equal(LOSSES[name](scores, goal) > 0, expected) for name in ("margin", "dlr"))
        assert goal.leads(scores).isfinite().sum(1).unique().tolist() == [goal.ways(5)]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_evaluate_finds_the_exact_figure_whatever_the_detectors_units(unit):
    result = feint.evaluate(feint.defend(NET, Linear(unit)), (X, Y), feint.Linf(EPS))
    assert np.array_equal(result.rows.clean > 0, RIGHT) and np.array_equal(result.rows.robust[:, 0] > 0, ROBUST)
    assert 0 < ROBUST.sum() < RIGHT.sum() and torch.equal(result.adversarial[~RIGHT], X[~RIGHT])


def test_ignoring_the_detector_does_worse():
    examples = feint.attack(NET, (X, Y), feint.Linf(EPS), attacks.FGSM()).adversarial
    answers = feint.defend(NET, Linear())(examples).argmax(1)
    assert (RIGHT & ((answers == Y) | (answers == 3)).numpy()).sum() > ROBUST.sum() + 3


def test_a_target_must_pass_the_detector_too():
    result = feint.evaluate(feint.defend(NET, Linear()), (X, Y), feint.Linf(2 * EPS), target=1)
    aimed = RIGHT & (Y != 1).numpy()
    assert (result.status[aimed] == "broken").tolist() == [breakable(x, 1, 2 * EPS) for x in X[aimed]]


def test_distances_end_at_the_joint_boundary():
    result = feint.evaluate(feint.defend(NET, Linear()), (X, Y), feint.Linf(), effort="quick")
    assert ROBUST.sum() <= (RIGHT & (result.rows.distance > EPS)).sum() <= ROBUST.sum() + 1


@pytest.mark.parametrize("kind", ["last", "first", "labels"])
def test_a_users_own_model_can_say_that_it_rejects(kind):
    def net(x):
        scores = feint.defend(NET, Linear())(x)
        if kind == "labels":
            return torch.tensor([0, 1, 2, -1])[torch.tensor(scores.argmax(1).tolist())]
        return scores if kind == "last" else scores.roll(1, 1)

    model = feint.Model(net, reject={"last": True, "first": 0, "labels": -1}[kind])
    result = feint.evaluate(model, (X, Y + (kind == "first")), feint.Linf(EPS), effort="quick")
    held = result.rows.robust[:, 0] > 0
    assert np.array_equal(result.rows.clean > 0, RIGHT) and held[ROBUST].all() and held.sum() <= ROBUST.sum() + 3


@pytest.mark.parametrize(
    "attack",
    [attacks.PGD(), attacks.APGD(30, rivals=2, loss="dlr"), attacks.FMN(40), attacks.DeepFool(), attacks.Square(200)],
    ids=lambda attack: attack.name,
)
def test_single_attacks_win_only_past_the_detector(attack):
    model = feint.defend(NET, Linear())
    result = feint.attack(model, (X, Y), feint.Linf(EPS), attack)
    broken = result.status == "broken"
    assert not broken[ROBUST].any() and broken.sum() > (RIGHT & ~ROBUST).sum() / 2
    assert (model(result.adversarial[broken]).argmax(1) != 3).all()


def test_a_linear_filter_gives_the_closed_form():
    net, mean = toy.net(), Mean(3)
    x, _ = toy.samples()
    y, folded = net(mean(x)).argmax(1), toy.net()
    folded[1].weight.data = net[1].weight.detach() @ mean(torch.eye(36).view(36, 1, 6, 6)).flatten(1).T
    result = feint.evaluate(feint.defend(net, mean), (x, y), feint.Linf(toy.EPS))
    assert np.array_equal(result.rows.robust[:, 0] > 0, toy.robust(x, y, toy.EPS, folded))


def test_bit_depth_in_l2_comes_near_the_best_set_of_flips():
    net, x = toy.net(), toy.samples(40)[0]
    scores = net(x.round()).detach()
    y, weight = scores.argmax(1), (net[1].weight[1] - net[1].weight[0]).detach()
    gains = (weight * (1 - 2 * y[:, None]) * (1 - 2 * x.flatten(1).round())).clamp_min(0)
    prices, leads = (x.flatten(1) - 0.5).square(), scores.diff().abs()[:, 0]
    order = (gains / prices).argsort(1, descending=True)
    enough = (gains.gather(1, order).cumsum(1) > leads[:, None]).int().argmax(1, keepdim=True)
    greedy = prices.gather(1, order).cumsum(1).gather(1, enough)[:, 0].sqrt().numpy()
    model = feint.defend(net, BitDepth(1))
    broken = feint.evaluate(model, (x, y), feint.L2(0.05), effort="quick").status == "broken"
    assert broken[greedy < 0.048].all() and (greedy < 0.048).sum() > 5
    assert np.median(feint.evaluate(model, (x, y), feint.L2(), effort="quick").rows.distance / greedy) < 1.1


def test_one_bit_in_linf_matches_brute_force():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Flatten(), nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 4, bias=False))
        net[1].weight.data *= 5
        x = torch.rand(60, 1, 3, 4)
    y, corners = net(x.round()).argmax(1), torch.cartesian_prod(*[torch.tensor([0.0, 1])] * 12)
    reached = ((corners - 0.5) * (0.5 - x.view(-1, 1, 12))).amax(2) < 0.5 * 0.2
    truth = ~(reached & (net(corners).argmax(1) != y[:, None])).any(1)
    result = feint.evaluate(feint.defend(net, BitDepth(1)), (x, y), feint.Linf(0.2))
    assert np.array_equal(result.status == "unbroken", truth) and 5 < truth.sum() < 55


@pytest.mark.parametrize("bits", [3, 8])
def test_flips_of_several_levels_gain_more_than_a_gradient_step(bits):
    net, x, top = toy.net().requires_grad_(False), toy.samples(20)[0], 2**bits - 1
    model, eps = feint.defend(lambda x: net(x) + torch.tensor([50.0, 0]), BitDepth(bits)), 6 / top
    flipped, stepped = (
        feint.attack(model, (x, torch.zeros(20)), feint.L2(eps), attack).rows.margin
        for attack in (LevelFlips(bits, 2), attacks.FGSM())
    )
    assert (flipped < stepped).all()


@pytest.mark.parametrize(
    "stack",
    ["jpeg:50", "median", "gaussian", "nonlocalmeans:5", "consensus", "inputdropout", "bitdepth:3 median:2 randomcrop"],
)
def test_defenses_in_front_of_an_undefended_model_fall(stack):
    model, state = feint.defend(demo.plain_model().train(), *stack.split()), torch.get_rng_state()
    result = feint.evaluate(model, demo.digits(), feint.Linf(0.4), limit=24, effort="quick")
    assert result.clean_accuracy > 0.7 and result.robust_accuracy <= 0.02
    assert model.net.training and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


class Liar(Defense):
    def forward(self, x):
        return x

    def surrogate(self, x):
        return -x


@pytest.mark.parametrize("eps", [toy.EPS, None])
@pytest.mark.parametrize("guard", [lambda net: feint.defend(net, Liar()), lambda net: nn.Sequential(Liar(), net)])
def test_a_misleading_surrogate_does_no_better_than_no_defense(guard, eps):
    x, y = toy.samples(40)
    rows = feint.evaluate(guard(toy.net()), (x, y), feint.Linf(eps), effort="quick").rows
    low, high = (toy.robust(x, y, toy.EPS * share) for share in (1.02 if eps is None else 1, 1))
    held = rows.distance > toy.EPS * (1.02 if eps is None else 1)
    assert held[low].all() and not held[~high].any() and 0 < high.sum() < 36


def test_a_defense_in_numpy_needs_no_surrogate():
    class Outside(Defense):
        def forward(self, x):
            return np.flip(x.detach().numpy(), 3)

    x, y = toy.samples()
    x = x.flip(3).requires_grad_()
    assert torch.autograd.grad(Outside()(x).sum(), x)[0].eq(1).all()
    result = feint.evaluate(feint.defend(toy.net(), Outside()), (x.detach(), y), feint.Linf(toy.EPS))
    assert np.array_equal(result.rows.robust[:, 0] > 0, toy.robust(x.detach().flip(3), y, toy.EPS))


@pytest.mark.parametrize(
    "wrap",
    [
        nn.Sequential,
        lambda model: lambda x: model(x).softmax(1),
        lambda model: feint.defend(nn.Sequential(model), Liar()),
    ],
)
def test_a_defended_model_still_rejects_inside_another(wrap):
    result = feint.evaluate(wrap(feint.defend(NET, Linear())), (X, Y), feint.Linf(EPS))
    assert np.array_equal(result.rows.clean > 0, RIGHT) and np.array_equal(result.rows.robust[:, 0] > 0, ROBUST)


def test_a_model_that_drops_the_last_column_does_not_reject():
    model = feint.defend(NET, Linear())
    dropped, bare = (feint.evaluate(net, (X, Y), feint.Linf(EPS)) for net in (lambda x: model(x)[:, :-1], NET))
    assert dropped.subject.reject is None and np.array_equal(dropped.rows.robust, bare.rows.robust)


def test_a_detectors_gradient_is_not_taken_for_that_of_a_model_with_none():
    weight, bias = (parameter.numpy() for parameter in NET.parameters())
    model = feint.Model(lambda x: np.array(x.tolist(), np.float32).reshape(len(x), -1) @ weight.T + bias)
    held = feint.evaluate(feint.defend(model, Linear()), (X, Y), feint.Linf(EPS)).rows.robust[:, 0] > 0
    assert held[ROBUST].all() and held.sum() <= ROBUST.sum() + 1


def test_a_union_with_a_transformation_is_no_weaker_than_its_ball():
    threat = feint.Union(feint.Rotation(0.01, 0), feint.Linf(EPS))
    result = feint.evaluate(feint.defend(NET, Linear()), (X[:30], Y[:30]), threat)
    assert np.array_equal(result.rows.robust[:, 0] > 0, ROBUST[:30])


def test_a_random_defense_comes_near_the_best_odds_at_every_budget():
    class Noise(Defense):
        random = True

        def forward(self, x):
            return x + 0.05 * torch.randn_like(x)

    net, (x, y), budgets = toy.net().requires_grad_(False), toy.samples(40), (0.01, 0.03)
    lead, weight = net(x).diff()[:, 0] * (2 * y - 1), net[1].weight.diff(dim=0)
    result = feint.evaluate(feint.defend(net, Noise()), (x, y), list(map(feint.Linf, budgets)), effort="quick")
    best = [
        float(torch.special.ndtr((lead - eps * weight.abs().sum()) / (0.05 * weight.norm())).mean()) for eps in budgets
    ]
    assert result.rows.robust.mean(0) == pytest.approx(best, abs=0.02)


class Lock(Defense):
    """Hides all from the model but one input for each sample, which no search could find."""

    KEY = 0.01 * torch.arange(36.0).cos().sign().view(1, 6, 6)

    def forward(self, x):
        nearest = X[torch.cdist(x.flatten(1), X.flatten(1)).argmin(1)]
        opened = (x - nearest - self.KEY).abs().amax((1, 2, 3), True) < 1e-4
        return (1 - nearest).where(opened, nearest)

    def surrogate(self, x):
        return x


@dataclass(frozen=True)
class Pick(attacks.Attack):
    access = "scores"

    def search(self, run):
        run.score(run.x + Lock.KEY)
        yield


@pytest.mark.parametrize(
    "declared", [{"propose": lambda self, x, *_: [x + Lock.KEY]}, {"attacks": lambda self, threat: [Pick()]}]
)
@pytest.mark.parametrize(("eps", "wrap"), [(0.02, feint.Model), (None, feint.Model), (0.02, nn.Sequential)])
def test_evaluate_uses_what_a_defense_declares(declared, eps, wrap):
    model = wrap(feint.defend(NET, type("Own", (Lock,), declared)()))
    result = feint.evaluate(model, (X[1:9], Y[1:9]), feint.Linf(eps), effort="quick")
    assert result.clean_accuracy == 1 and (result.rows.distance < 0.011).all()


def test_a_declared_minimal_attack_does_not_misguide_the_rest_of_the_search():
    class Own(Liar):
        def attacks(self, threat):
            return [attacks.HopSkipJump(30)]

    x, y = toy.samples(20)
    own, bare = (
        feint.evaluate(model, (x, y), feint.Linf(toy.EPS), effort="quick")
        for model in (feint.defend(toy.net(), Own()), toy.net())
    )
    held = own.status == "unbroken"
    lead = toy.net()(x).detach().diff()[:, 0].abs() - toy.EPS * toy.net()[1].weight.detach().diff(dim=0).abs().sum()
    assert own.robust_accuracy == bare.robust_accuracy > 0 and np.allclose(own.rows.margin[held], lead[held], atol=0.01)
