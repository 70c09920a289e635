"""L-BFGS, DeepFool, Carlini-Wagner, EAD and JSMA, and what all minimal attacks share."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from attacks.bench import Linear, attacked, searched

import feint
from feint import demo
from feint.attacks import EAD, JSMA, LBFGS, CarliniWagner, DeepFool, HopSkipJump
from feint.core.norms import L0, L1, L2, Linf, Pixels

BOTH = pytest.mark.parametrize(
    "attack", [CarliniWagner(steps=100, rounds=3), HopSkipJump(queries=2000)], ids=lambda a: a.name
)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, -100), (1000, 0)])
@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        (LBFGS(), L2()),
        (DeepFool(), L2()),
        (DeepFool(), Linf()),
        (CarliniWagner(), L2()),
        (CarliniWagner(30), Linf()),
        (CarliniWagner(30), L0()),
        (EAD(), L1()),
        (JSMA(), L0()),
    ],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_the_closed_form_is_found_whatever_the_scale_of_the_scores(attack, threat, scale, shift):
    net = Linear((1, 8, 8), 2, scale, shift)
    x, y = net.samples()
    ratios = attacked(net, x, y, threat, attack).rows.distance / net.nearest(x, y, threat.norm).numpy()
    assert ratios == pytest.approx(1.024, abs=0.025) and np.median(ratios) < 1.02


@pytest.mark.parametrize("threat", [L2(), Linf()], ids=str)
def test_deepfool_takes_the_nearest_boundary_and_not_the_likeliest_class(threat):
    net = Linear(classes=10)
    net.weight.data *= torch.linspace(0.5, 2, 10)[:, None]
    x, y = net.samples(64)
    nearest = net.nearest(x, y, threat.norm).numpy()
    every, one = (attacked(net, x, y, threat, DeepFool(candidates=count)).rows.distance for count in (9, 1))
    assert every == pytest.approx(nearest, rel=0.01) and (one > 1.1 * nearest).any()


def test_deepfool_costs_the_same_with_1000_classes():
    costs = []
    for classes in (10, 1000):
        net = Linear(classes=classes)
        found = searched(net, *net.samples(), L2(), DeepFool())
        assert found.distance.isfinite().all()
        costs.append(found.backward.tolist())
    assert costs[0] == costs[1] == [10] * 12


def test_ead_is_nearer_in_l1_than_carlini_wagner():
    net, (x, y) = demo.plain_model(), (part[:8] for part in demo.digits())
    ead, dense = searched(net, x, y, L1(), EAD(60, rounds=4)), searched(net, x, y, L2(), CarliniWagner(60, rounds=4))
    assert dense.distance.isfinite().all()
    assert ead.distance.median() < 0.6 * L1().size(dense.x - x).median()


def test_pixels_count_once_for_all_their_channels():
    net = Linear((3, 6, 6), classes=2)
    x, y = net.samples()
    for attack in (JSMA(), CarliniWagner(30)):
        assert attacked(net, x, y, Pixels(), attack).rows.distance.tolist() == net.nearest(x, y, "Pixels").tolist()


@pytest.mark.parametrize(("direction", "sign"), [("up", 1), ("down", -1)])
def test_jsma_moves_entries_one_way_in_steps_of_theta(direction, sign):
    net = Linear()
    x, y = net.samples()
    found = searched(net, x, y, L0(), JSMA(step_size=0.125, direction=direction))
    steps = ((found.x - x) * sign / 0.125)[(found.x > 1e-6) & (found.x < 1 - 1e-6)]
    assert found.distance.isfinite().all() and steps.min() == 0 and steps.max() > 0.9
    assert torch.allclose(steps, steps.round(), atol=1e-4)


def test_jsma_stops_at_its_budget():
    net = Linear((1, 8, 8), classes=2)
    x, y = net.samples()
    x = x - 0.3 * (net.weight[1 - y] - net.weight[y]).detach().sign().view_as(x)
    found = searched(net, x, y, L0(4), JSMA())
    assert (found.gain < 0).all() and (found.backward == 3).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_jsma_runs_on_large_images_with_1000_classes_in_little_memory():
    script = """
import resource, torch, feint
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 1000))
x = torch.rand(2, 3, 224, 224)
result = feint.attack(net, (x, net(x).argmax(1)), feint.L0(), feint.attacks.JSMA(), target=7, device="cpu")
assert (net(result.adversarial).argmax(1) == 7).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 2 << 20


def test_carlini_wagner_takes_its_steps_in_each_round():
    net = Linear()
    x, y = net.samples()
    assert (searched(net, x, y, L2(), CarliniWagner(steps=7, rounds=2)).backward == 1 + 14).all()


def test_carlini_wagner_reaches_the_confidence_asked():
    net = Linear()
    x, y = net.samples()
    found = searched(net, x, y, L2(), CarliniWagner(steps=100, rounds=3, confidence=1))
    assert found.gain.numpy() == pytest.approx(1.02, abs=0.02)


@BOTH
def test_with_a_budget_only_examples_within_it_count_and_rows_stop_at_the_first(attack):
    net = Linear(classes=2)
    x, y = net.samples(16)
    nearest = net.nearest(x, y, "L2").numpy()
    eps = float(np.median(nearest))
    free, bound = (attacked(net, x, y, threat, attack) for threat in (L2(), L2(eps)))
    easy, hopeless = nearest < 0.8 * eps, nearest > eps
    assert (bound.rows.status[easy] == "broken").all()
    assert (bound.rows.forward[easy] < free.rows.forward[easy] / 2).all()
    assert (bound.rows.status[hopeless] == "unbroken").all() and (bound.rows.margin[hopeless] > 0).all()
    assert torch.equal(bound.adversarial[hopeless], x[hopeless])


@BOTH
def test_the_grid_costs_little_distance(attack):
    net = Linear((1, 6, 6), classes=2)
    x, y = net.samples()
    distance = attacked(net, x, y, L2(levels=256), attack).rows.distance
    assert (distance < 1.1 * net.nearest(x, y, "L2").numpy() + 2 / 255).all()


@BOTH
def test_examples_lie_a_hair_past_the_boundary(attack):
    net = Linear(classes=2)
    x, y = net.samples()
    model = net if attack.access == "gradients" else net.labels
    adversarial = attacked(model, x, y, L2(), attack).adversarial
    assert (net.nearest(adversarial, 1 - y, "L2") > 5e-7).all()


def test_ead_is_as_strong_on_inputs_up_to_255():
    net, (x, y), attack = demo.plain_model(), (part[:4] for part in demo.digits()), EAD(30, rounds=2)
    unit = feint.attack(net, (x, y), L1(), attack).rows.distance
    wide = feint.attack(lambda x: net(x / 255), (255 * x, y), L1(), attack, bounds=(0, 255)).rows.distance
    assert wide.sum() / 255 == pytest.approx(unit.sum(), rel=0.1)
