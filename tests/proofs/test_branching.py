"""Optimised slopes and branching, against brute force and a linear program."""

import itertools
import time

import numpy as np
import pytest
import torch
from proofs import zoo
from scipy.optimize import linprog
from torch import nn

import feint
from feint.proofs import Bounds, Box, Claim, OutOfTime, Refuted, Task, ladder, prove, region_of, trace
from feint.proofs.branching import pool
from feint.proofs.dual import Dual
from feint.proofs.reduced import Reduced
from feint.proofs.slopes import Problem

pytestmark = pytest.mark.usefixtures("no_gradients")
LEAD = torch.tensor([[[1.0, -1]]])


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def above(level, matrix=LEAD):
    return Claim(matrix, torch.full(matrix.shape[:2], -float(level)))


def decide(graph, region, claim):
    def confirm(x):
        return bool(claim.slack(graph(x[None])).min() <= 0)

    try:
        return prove(Task(graph, region, claim, confirm, time.monotonic() + 120), branch=True)
    except Refuted:
        return "refuted"


def exact_least(net, region):
    """One linear program for each pattern of the ReLUs."""
    layers = [(layer.weight.double().numpy(), layer.bias.double().numpy()) for layer in net[::2]]
    limits, least = list(zip(region.low[0].tolist(), region.high[0].tolist(), strict=True)), np.inf
    for pattern in itertools.product(*(itertools.product((0, 1), repeat=len(bias)) for _, bias in layers[:-1])):
        (weight, bias), rows, ends = layers[0], [], []
        for active, (outer, shift) in zip(map(np.array, pattern), layers[1:], strict=True):
            rows.append((1 - 2 * active)[:, None] * weight)
            ends.append((2 * active - 1) * bias)
            weight, bias = outer * active @ weight, outer * active @ bias + shift
        found = linprog(weight[0] - weight[1], np.concatenate(rows), np.concatenate(ends), bounds=limits)
        least = min(least, found.fun + bias[0] - bias[1]) if found.success else least
    return least


@pytest.mark.parametrize("seed", range(4))
def test_both_branchings_find_the_exact_threshold(seed, monkeypatch):
    net = zoo.perceptron(5, 4, 3, 2, seed=seed)
    graph, region = trace(net, torch.zeros(1, 5)), Box(torch.zeros(1, 5), torch.ones(1, 5))
    least = exact_least(net, region)
    for few in (0, 12):
        monkeypatch.setattr(ladder, "FEW_INPUTS", few)
        assert decide(graph, region, above(least - 0.01)) in ("crown", "alpha-crown", "branching")
        assert decide(graph, region, above(least + 0.01)) == "refuted"


@pytest.mark.parametrize("threat", [feint.Linf(0.3), feint.L2(0.3)], ids=str)
@pytest.mark.parametrize(("activation", "few"), [(nn.ReLU, 0), (nn.ReLU, 12), (nn.Tanh, 12)])
@pytest.mark.parametrize("rows", [1, 2])
def test_branching_agrees_with_a_fine_grid(threat, activation, few, rows, monkeypatch):
    monkeypatch.setattr(ladder, "FEW_INPUTS", few)
    net, x = zoo.perceptron(2, 12, 12, 3, activation=activation), torch.full((1, 2), 0.5)
    graph, matrix = trace(net, x), torch.tensor([[[1.0, -1, 0], [-1, 0.5, 0.5]]])[:, :rows]
    region, steps = region_of(graph, threat, x), torch.linspace(0.2, 0.8, 301)
    least = above(0, matrix).slack(net(region.project(torch.cartesian_prod(steps, steps)))).min()
    assert decide(graph, region, above(least - 0.02, matrix)) in ("crown", "alpha-crown", "branching")
    assert decide(graph, region, above(least + 0.02, matrix)) == "refuted"


@pytest.mark.parametrize("name", ["residual", "max pool", "tanh", "clamp", "concatenation"])
@pytest.mark.parametrize("threat", [feint.Linf(0.1), feint.L2(0.5)], ids=str)
def test_any_parameters_and_splits_give_sound_bounds(name, threat):
    net, x = zoo.network(name), zoo.inputs(1, *zoo.SHAPE)
    graph = trace(net, x)
    bounds = Bounds(graph, region := region_of(graph, threat, x))
    reduced, values = Reduced.of(bounds, above(0, torch.tensor([[[1.0, -1, 0]]]))), graph.values(zoo.points(region, 40))
    sources = [(graph.nodes[at].inputs[0], bend) for at, bend in graph.bends.items()]
    z = [values[at][:, bend.unstable(bounds.low[at], bounds.high[at])[0]] for at, bend in sources]
    z = torch.cat([*z, values[-1][:, :1] - values[-1][:, 1:2]], 1).T
    # Each lane bounds a neuron of its own, under splits that its own sample meets.
    signs = z.sign() * reduced.relu * (zoo.inputs(*z.shape) < torch.linspace(0, 1, 40))
    aim = nn.functional.one_hot(len(z) - 1 - torch.arange(40) % 8, len(z)).T * torch.tensor([1.0, -1]).repeat(20)
    dual, parameters = Dual(reduced, aim, signs), zoo.inputs(*z.shape, seed=2)
    found = dual.ascend(parameters, 20, lambda: None).bound
    assert (found <= (aim * z).sum(0)).all()
    assert (found > dual.bound(parameters)).any()


@pytest.mark.parametrize("seed", range(6))
def test_a_claim_that_an_attack_refutes_is_never_proved(seed):
    net, x = zoo.perceptron(16, 16, 12, 2, seed=seed), zoo.inputs(1, 16, seed=seed)
    graph = trace(net, x)
    region = region_of(graph, feint.Linf(0.12), x)
    points = zoo.points(region, 64)
    for step in torch.logspace(-1, -3, 60):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad((net(points.requires_grad_()) @ LEAD[0].T).sum(), points)
        points = region.project(points - step * slope.sign())
    least = float((net(points) @ LEAD[0].T).min())
    # With every counterexample turned down, the bounds alone must hold out.
    assert prove(Task(graph, region, above(least + 1e-4)), branch=False) is None
    assert decide(graph, region, above(least + 1e-3)) == "refuted"
    assert decide(graph, region, above(least - 0.1)) in ("crown", "alpha-crown", "branching")


def test_optimised_slopes_reach_the_linear_program():
    net, x = zoo.perceptron(8, 20, 2), torch.full((1, 8), 0.5)
    graph = trace(net, x)
    bounds = Bounds(graph, region_of(graph, feint.Linf(0.3), x))
    weight, bias, low, high = (t.numpy() for t in (net[0].weight, net[0].bias, bounds.low[1][0], bounds.high[1][0]))
    chord, eye = high.clip(0) / (high.clip(0) - low.clip(None, 0)), np.eye(20)
    rows = np.block([[weight, -eye], [-chord[:, None] * weight, eye]])
    cost = np.r_[np.zeros(8), (net[2].weight[0] - net[2].weight[1]).numpy()]
    ends = np.r_[-bias, chord * (bias - low.clip(None, 0))]
    best = linprog(cost, rows, ends, bounds=[(0.2, 0.8)] * 8 + [(0, None)] * 20).fun + float(net[2].bias @ LEAD[0, 0])
    reduced = Reduced.of(bounds, above(0))
    found = Problem(reduced, slice(len(reduced) - 1, len(reduced)), lambda: None).bound
    assert bounds.lower(LEAD) < best - 0.1
    assert best - 0.03 < found <= best


def test_a_deadline_ends_the_work():
    graph = trace(zoo.perceptron(16, 8, 2), torch.zeros(1, 16))
    with pytest.raises(OutOfTime):
        prove(Task(graph, Box(torch.zeros(1, 16), torch.ones(1, 16)), above(0), deadline=0), branch=True)


def test_the_pool_loses_nothing_and_turns_to_the_newest_when_crowded(monkeypatch):
    parts = pool.Pool()
    parts.push(torch.tensor([3.0, 1, torch.nan]), torch.tensor([30, 10, 0]))
    parts.push(torch.tensor([torch.inf, 2]), torch.tensor([99, 20]))
    assert parts.pop(2)[1].tolist() == [0, 10]
    monkeypatch.setattr(pool, "_BYTES", 0)
    parts.push(torch.tensor([7.0]), torch.tensor([70]))
    assert parts.pop(1)[1].tolist() == [70]
    assert sorted(parts.pop(9)[1].tolist()) == [20, 30, 99]
    assert len(parts) == 0
