import inspect
import math
import sys

import pytest
import torch
from proofs.zoo import MIDDLES, SHAPE, Lambda, inputs, network, perceptron, points
from torch import nn

import feint
from feint.core.seeding import seeded
from feint.proofs import lipschitz_constant, region_of, trace
from feint.proofs.lipschitz import Lipschitz
from feint.proofs.lipschitz_norms import PowerIteration
from feint.training import MaxMin, Rescaled, TwoSidedReLU


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(seed=0):
        yield


@torch.no_grad()
def constant(net, *shape):
    return float(Lipschitz(trace(net, inputs(1, *shape))).constant())


def slope(net, x):
    """Of an affine layer."""
    with torch.no_grad():
        columns = net(torch.eye(x.numel()).view(-1, *x.shape[1:])) - net(0 * x)
    return float(torch.linalg.matrix_norm(columns.flatten(1), 2))


@pytest.mark.parametrize("name", MIDDLES)
@torch.no_grad()
def test_every_rule_bounds_every_slope_and_every_lead(name):
    x = inputs(2, *SHAPE)
    graph = trace(network(name), x)
    lipschitz, flat = Lipschitz(graph), graph.flatten(x)
    # Node by node, since the slack of later layers would hide an error in an earlier one.
    entries = flat.shape[1]
    wide = trace(network(name).double(), x.double()) if name not in ("casts", "clamp") else None
    if wide is not None:
        moved = wide.values(flat[:1].double() + 1e-7 * torch.cat([torch.zeros(1, entries), torch.eye(entries)]))
        bounds = Lipschitz(wide)
        for at, values in enumerate(moved):
            assert torch.linalg.matrix_norm((values[1:] - values[0]) / 1e-7, 2) <= bounds.constant(at) * 1.001
    scores = graph(flat[:1])[0]
    label, (best, second) = scores.argmax()[None], scores.topk(2).values
    region = region_of(graph, feint.L2(float((best - second) / lipschitz.rates(label).max() / 2)), x[:1])
    sampled, leads = graph(points(region, 50)), lipschitz.margins(region, label)
    assert (sampled[:, label] - sampled >= leads).all()
    assert leads.isfinite().all() or name == "clamp"  # whose limit of 1e30 swamps the allowance for rounding


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 10, 10)),
        (lambda: nn.Conv2d(1, 6, 4, 2, 1), (1, 14, 14)),
        (lambda: nn.Conv2d(4, 6, (3, 2), (3, 1), (0, 2), (2, 3), groups=2), (4, 17, 11)),
        (lambda: nn.Conv2d(2, 3, 1, 2), (2, 5, 5)),
        (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), (4, 7, 7)),
        (lambda: nn.Conv1d(3, 2, 5, 2), (3, 41)),
        (lambda: nn.Conv3d(1, 2, 2, (1, 2, 1)), (1, 6, 8, 7)),
    ],
)
def test_a_convolution_has_a_true_and_close_bound_where_power_iteration_is_too_low(layer, shape):
    net, x = layer(), inputs(1, *shape)
    true = slope(net, x)
    assert true <= constant(net, *shape) <= 1.1 * true
    assert 0.7 * true < Lipschitz(trace(net, x), PowerIteration()).constant() < true * 1.0001


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (MaxMin(), 1),
        (nn.Sequential(MaxMin(), nn.Flatten(), MaxMin()), 1),
        (Lambda(lambda x: torch.cat([torch.min(x[:, :2], x[:, 2:4]), torch.max(x[:, :2], x[:, 2:4])], 1)), 1),
        (Lambda(lambda x: torch.cat([x[:, :2].maximum(x[:, 2:4])] * 2, 1)), math.sqrt(2)),
        (Lambda(lambda x: torch.cat([x[:, :1].maximum(x[:, 1:2]), x[:, :1].minimum(x[:, 2:3])], 1)), math.sqrt(2)),
        (TwoSidedReLU(), 1),
        (Lambda(lambda x: torch.cat([x.relu(), (2 - x).relu()], 1)), math.sqrt(2)),
        (nn.MaxPool2d(2), 1),
        (nn.MaxPool2d(2, 1), 2),
        (nn.AvgPool2d(2), 0.5),
        (nn.LeakyReLU(0.1), 1),
        (nn.Sigmoid(), 0.25),
        (Lambda(lambda x: x + (3 * x).relu()), 4),
    ],
)
def test_closed_forms(layer, expected):
    assert expected <= constant(layer, 5, 4, 4) <= expected * 1.001


@pytest.mark.parametrize("factor", [0.25, 0.3, 0.7, 1.3])
@pytest.mark.parametrize("copy", [lambda x: x.expand(-1, -1, 300, 300), nn.AdaptiveAvgPool2d(300)])
def test_many_equal_terms_are_not_rounded_down(copy, factor):
    assert 300 * factor <= constant(Lambda(lambda x: copy(x) * factor), 1, 1, 1) <= 1.05 * 300 * factor


@pytest.mark.parametrize("room", [1, 7, 1 << 22])
@torch.no_grad()
def test_the_rates_do_not_depend_on_how_much_of_the_head_is_merged(room, monkeypatch):
    monkeypatch.setattr("feint.proofs.lipschitz._HEAD_ENTRIES", room)
    net = nn.Sequential(nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(5, 3))
    lipschitz, weight = Lipschitz(trace(net, inputs(1, 5, 4, 4))), net[3].weight
    torch.testing.assert_close(lipschitz.rates(torch.arange(3)), torch.cdist(weight, weight) / 4, rtol=1e-4, atol=0)
    assert lipschitz._head[1].shape == (3, 80 if room > 240 else 5)


def test_the_stack_does_not_grow_with_the_residual_sums():
    graph = trace(nn.Sequential(*[Lambda(lambda x: x + x.relu())] * 40), inputs(1, 3))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        found = float(Lipschitz(graph).constant())
    finally:
        sys.setrecursionlimit(limit)
    assert 2**40 <= found <= 1.001 * 2**40


def test_an_underflow_hides_nothing():
    assert constant(Lambda(lambda x: (x * 1e12 * 1e12).relu() * 1e-12 * 1e-12), 3) >= 1


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(9, 4), (9,)),
        (lambda: nn.Linear(3, 8), (3,)),
        (lambda: nn.Conv2d(2, 4, 3, padding="same"), (2, 6, 6)),
        (lambda: nn.Conv2d(4, 4, (4, 3), (2, 2), 1, groups=2), (4, 8, 8)),
        (lambda: nn.Conv1d(2, 3, 3, 2, dilation=2), (2, 21)),
    ],
)
@pytest.mark.parametrize("positive", [False, True])
def test_rescaled_layers_stretch_nothing(layer, shape, positive):
    net = layer()
    net.weight.data = 50 * (net.weight.data.abs() if positive else net.weight.data)
    assert 0.6 < slope(Rescaled(net), inputs(1, *shape)) <= 1.00001


def test_the_certificate_of_a_linear_model_is_its_distance_to_the_boundary():
    net, x = nn.Linear(6, 2), 0.45 + 0.1 * inputs(1, 6)
    with torch.no_grad():
        normal = net.weight[0] - net.weight[1]
        net.bias[0] += 0.2 * normal.norm() - (net(x)[0, 0] - net(x)[0, 1])
    results = [feint.certify(net, (x, torch.tensor([0])), feint.L2(eps), method="lipschitz") for eps in (0.199, 0.201)]
    assert [result.certified_accuracy for result in results] == [1, 0]
    assert results[0].certified_by == {"lipschitz": 1}


def test_the_constant_counts_the_normalisation_and_not_the_softmax():
    net, x = perceptron(5, 7, 3), inputs(4, 5)
    product = math.prod(float(torch.linalg.matrix_norm(net[at].weight.detach(), 2)) for at in (0, 2))
    model = feint.Model(nn.Sequential(net, nn.Softmax(1)), mean=0.5, std=0.25)
    assert 4 * product <= lipschitz_constant(model, x) <= 4.001 * product
    net[0].weight.data[0, 0] = torch.nan
    assert not constant(net, 5) < math.inf
