"""What every attack owes, in each of its norms, targeted and not."""

from dataclasses import dataclass, fields

import numpy as np
import pytest
import torch
from attacks.bench import Linear, attacked, solve, solver_for
from torch import nn

import feint
from feint.attacks import METHODS, Attack
from feint.core.kinds import OTHERS
from feint.core.norms import THREATS

SHORT = {"steps": 40, "queries": 600, "rounds": 4}
BRIEF = {"steps": 14, "queries": 200, "rounds": 2}
"""For what must hold whether or not an attack succeeds."""
EASY = {"Linf": 0.3, "L2": 0.9, "L1": 2.5, "L0": 12, "Pixels": 12}


def short(method, lengths=SHORT):
    return method(**{f.name: lengths[f.name] for f in fields(method) if f.name in lengths})


def thrifty(attack):
    """For tight budgets: by default RFGSM spends half of its own on noise, which may point the wrong way."""
    return type(attack)(fraction=0.01) if attack.name == "RFGSM" else attack


@pytest.fixture(
    params=[(name, norm) for name, method in METHODS.items() for norm in method.norms if norm in EASY], ids="-".join
)
def case(request):
    name, norm = request.param
    return short(METHODS[name]), THREATS[norm.lower()]


@pytest.fixture
def brief(case):
    return short(type(case[0]), BRIEF), case[1]


@pytest.fixture(params=["untargeted", "targeted"])
def aim(request):
    """Turns labels into targets."""
    return lambda y, classes=3: (y + 1) % classes if request.param == "targeted" else None


def assert_breaks_all(attack, threat, aim):
    net = Linear()
    x, y = net.samples()
    targets = aim(y)
    shard = attacked(net, x, y, threat, attack, targets)
    answers = net(shard.adversarial).argmax(1)
    assert (answers != y).all() if targets is None else (answers == targets).all()
    assert (shard.rows.status == "broken").all()
    assert threat.contains(shard.adversarial, x, (0, 1)).all()
    return shard


def test_it_succeeds_where_that_is_easy_and_stays_feasible(case, aim):
    attack, ball = case
    assert_breaks_all(attack, ball(EASY[ball.norm]), aim)


def test_an_attack_that_does_nothing_breaks_the_contract(aim):
    @dataclass(frozen=True)
    class Idle(Attack):
        def search(self, run):
            run.score(run.x)
            yield

    with pytest.raises(AssertionError):
        assert_breaks_all(Idle(), THREATS["linf"](EASY["Linf"]), aim)


@pytest.mark.parametrize("name", [name for name, way in METHODS.items() if way.__module__.split(".")[2] in OTHERS])
def test_an_attack_for_another_kind_of_model_refuses_a_classifier_of_images(name):
    net = Linear()
    with pytest.raises(feint.InputError):
        feint.attack(net, net.samples(), feint.Linf(0.1), METHODS[name]())


def test_examples_on_the_8_bit_grid_fool_the_model(case, aim):
    attack, ball = case
    for eps in [EASY[ball.norm], None][: 1 + attack.minimal]:
        x = assert_breaks_all(attack, ball(eps, levels=256), aim).adversarial
        assert torch.equal((x * 255).round() / 255, x)


def test_it_comes_near_the_optimum_on_a_linear_model(case, aim):
    attack, ball = case
    attack = thrifty(attack)
    net = Linear(classes=2)
    x, y = net.samples(24)
    nearest = net.nearest(x, y, ball.norm).numpy()
    slack = {"gradients": 1.03, "scores": 1.5, "labels": 1.2}[attack.access]
    threat = ball(None if attack.minimal else float(np.median(nearest)))
    rows = attacked(net, x, y, threat, attack, aim(y, 2)).rows
    assert (rows.distance >= nearest * (1 - 1e-4)).all()
    if attack.minimal:
        assert np.median(rows.distance / nearest) < slack
    else:
        assert (rows.status[nearest * slack < threat.eps] == "broken").all()


def test_the_counts_are_what_the_model_saw(brief, aim):
    attack, ball = brief
    net = Linear()
    x, y = net.samples()
    solver = solver_for(lambda x: net(x), x, ball(1 if ball.norm in ("L0", "Pixels") else EASY[ball.norm] / 8), attack)
    solve(solver, x, y, aim(y))  # twins are tried out on first use, at a cost that belongs to no row
    net.seen, net.backward = [], 0
    shard = solve(solver, x, y, aim(y))
    assert (shard.cost.forward, shard.cost.backward) == (sum(map(len, net.seen)), net.backward)
    assert shard.rows.backward.sum() == net.backward
    assert (net.backward > 0) == (attack.access == "gradients")
    checks = shard.cost.forward - shard.rows.forward.sum()
    assert len(x) <= checks <= (7 if attack.minimal else 3) * len(x)
    assert shard.rows.forward.max() <= getattr(attack, "queries", np.inf)


def test_batch_size_and_order_change_nothing(brief, aim):
    attack, ball = brief
    net = Linear()
    x, y = net.samples()
    threat = ball(None if attack.minimal else EASY[ball.norm] / 6)
    order = np.random.default_rng(0).permutation(len(x))
    whole = solve(solver_for(lambda x: net(x), x, threat, attack), x, y, aim(y))
    mixed = solve(solver_for(lambda x: net(x), x, threat, attack, 5), x[order], y[order], aim(y[order]), order)
    assert torch.equal(whole.adversarial[order], mixed.adversarial)
    assert (whole.rows.forward[order] == mixed.rows.forward).all()


def test_it_leaves_the_model_the_data_and_the_generators_alone(brief, aim):
    attack, ball = brief
    net = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), Linear()).train()
    net[2].weight.grad = torch.ones_like(net[2].weight)
    x, y = net[2].samples()
    before = [t.clone() for t in (*net.state_dict().values(), x, torch.get_rng_state())]
    numpy_before = np.random.get_state()
    attacked(net, x, y, ball(EASY[ball.norm]), attack, aim(y))
    assert all(map(torch.equal, before, (*net.state_dict().values(), x, torch.get_rng_state()), strict=True))
    assert all(map(np.array_equal, numpy_before, np.random.get_state(), strict=True))
    assert all(m.training for m in net.modules()) and all(p.requires_grad for p in net.parameters())
    assert net[0].weight.grad is None and (net[2].weight.grad == 1).all()


@pytest.mark.parametrize("shape", [(2,), (9,), (2, 7), (3, 5, 6), (2, 3, 4, 3)], ids=str)
def test_it_takes_any_input_shape(case, shape):
    attack, ball = case
    net = Linear(shape, classes=2)
    x, y = net.samples(5)
    attack = thrifty(attack)
    shard = attacked(net, x, y, ball(2 * float(net.nearest(x, y, ball.norm).max())), attack)
    assert (net(shard.adversarial).argmax(1) != y).all()
