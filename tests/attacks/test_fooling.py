from dataclasses import replace

import pytest
import torch
from attacks.bench import Linear, solve, solver_for

import feint
from feint import demo
from feint.attacks import EvolvedFooling, Fooling
from feint.core.errors import InputError

NOISE = torch.rand(10, 1, 28, 28, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(10)


def confidence(net, attack, x=NOISE, target=TARGETS):
    examples = feint.attack(net, (x, net(x).argmax(1)), feint.Linf(1), attack, target=target).adversarial
    return net(examples).softmax(1)


@pytest.mark.parametrize("attack", [Fooling(), EvolvedFooling()], ids=lambda attack: attack.name)
def test_noise_becomes_every_class_at_99_percent(attack):
    net = demo.plain_model()
    assert (net(NOISE).argmax(1) == TARGETS).any()  # a sample that is in its class already has work to do too
    assert confidence(net, attack).diagonal().min() >= 0.99


def test_it_fools_a_robust_model_too():
    assert confidence(demo.robust_model(), Fooling()).diagonal().min() >= 0.99


def test_it_stops_at_the_probability_asked_for():
    net = demo.plain_model()
    reached = confidence(net, Fooling(0.8, step_size=0.002)).diagonal()
    assert reached.min() >= 0.8 and reached.median() < 0.9


def test_with_no_target_another_class_gets_the_confidence():
    net = demo.plain_model()
    top = confidence(net, Fooling(), target=None).max(1)
    assert top.values.min() >= 0.99 and (top.indices != net(NOISE).argmax(1)).all()


@pytest.mark.parametrize("probability", [0.0, 1.0, 99, "high"])
def test_the_probability_is_checked(probability):
    with pytest.raises(InputError, match="probability"):
        Fooling(probability)


def test_a_coarse_twin_does_not_stop_it_short():
    net = Linear(classes=2)
    x, y = net.samples()
    solver = solver_for(net, x, feint.Linf(1), Fooling(step_size=0.01))
    precise = solver._views.precise
    solver._views.fast = replace(precise, forward=lambda x: precise.forward(x) + torch.tensor([0.3, 0]), tolerance=0.31)
    assert net(solve(solver, x, y).adversarial).softmax(1).amax(1).min() >= 0.99
