"""The kernels behind the rules, and the regions, against plain arithmetic in float64."""

import random

import numpy as np
import pytest
import torch
from proofs import zoo
from scipy.optimize import linprog
from torch import nn

import feint
from feint.core.seeding import seeded
from feint.proofs import Bounds, margins, region_of, trace
from feint.proofs.layout import Strip


def convolution(seed):
    """Thin, strided and narrow layers are where the libraries' kernels have failed."""
    pick, axes = random.Random(seed).choice, (2, 2, 2, 2, 1, 3)[seed % 6]
    sides = [[pick(values) for _ in range(axes)] for values in ([1, 2, 3, 5], [1, 1, 2, 4], [0, 1, 2], [1, 1, 1, 2])]
    groups = pick([1, 1, 1, 2])
    layer = getattr(nn, f"Conv{axes}d")(groups * pick([1, 1, 3, 16]), groups * pick([1, 1, 2, 8]), *sides, groups)
    size = [
        max(1, dilation * (kernel - 1) + 1 - 2 * padding) for kernel, _, padding, dilation in zip(*sides, strict=True)
    ]
    return layer, [layer.in_channels, size[0] + pick([0, 3, 8]), *(side + pick([0, 1, 5]) for side in size[1:])]


@torch.no_grad()
def check_convolution(seed):
    with seeded(seed=seed):
        layer, shape = convolution(seed)
    graph = trace(lambda x: layer(x).movedim(1, -1).flatten(1), torch.zeros(1, *shape))
    rule, size, x = graph.nodes[1].rule, graph.nodes[1].size, zoo.inputs(8, *shape)
    rows, start = zoo.inputs(8, size) - 0.5, seed * 7 % size
    rows[:, :start], rows[:, start + size // 3 + 1 :] = 0, 0
    with torch.enable_grad():
        value = layer.double()(wide := x.double().requires_grad_()).movedim(1, -1).flatten(1)
        pulled = graph.flatten(torch.autograd.grad(value, wide, rows.double())[0])
    (strip,) = rule.pull_strip(Strip(rows[:, start : start + size // 3 + 1], start), size)
    torch.testing.assert_close(rule(graph.flatten(x)), value.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(rule.pull(rows)[0], pulled, atol=1e-5, rtol=0)
    torch.testing.assert_close(strip.over(0, x[0].numel()), pulled, atol=1e-5, rtol=0)


def test_convolutions_of_any_shape_push_and_pull_truly():
    for seed in range(100):
        check_convolution(seed)


@pytest.mark.parametrize("layer", [(1, 1, 1), (3, 1, 1), (1, 8, (3, 5), (1, 2))], ids=str)
@torch.no_grad()
def test_one_channel_and_one_column_get_the_closed_form(layer):
    """oneDNN's channels-last kernel gives garbage on these."""
    with seeded(seed=0):
        conv, x = nn.Conv2d(*layer), zoo.inputs(8, layer[0], 6, 6) / 2 + 0.25
        net = nn.Sequential(conv, nn.Flatten(), nn.Linear(conv(x[:1]).numel(), 2))
    slopes = torch.func.grad(lambda x: net(x).diff().sum())(x[:1])
    graph = trace(net, x)
    found = margins(graph, region_of(graph, feint.Linf(0.1), x), torch.ones(8, dtype=torch.long))[:, :1]
    torch.testing.assert_close(found, net(x).diff() - 0.1 * slopes.abs().sum(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("entries", [6, 60])
def test_the_l1_ball_is_as_tight_as_a_linear_program(entries):
    x, slopes = (zoo.inputs(4, entries) * 1.4 - 0.2).clamp(0, 1), (zoo.inputs(4, 3, entries, seed=1) * 8 - 4).round()
    radii = torch.tensor([0, 0.3, 2.5, 100])
    region = region_of(trace(nn.Linear(entries, 2), x), feint.L1(), x, radii=radii)
    least, steps = region.least(slopes), region.lowest(slopes)
    for row, at in np.ndindex(4, 3):
        cost, rooms = torch.cat([slopes[row, at], -slopes[row, at]]), torch.cat([1 - x[row], x[row]])
        best = linprog(cost.numpy(), np.ones((1, len(cost))), [radii[row].item()], bounds=np.c_[0 * rooms, rooms]).fun
        assert least[row, at].item() == pytest.approx(best, abs=1e-4)
        assert (steps[row, at] @ slopes[row, at]).item() == pytest.approx(best, abs=1e-4)


def _in_turn(x):
    """A sum from left to right, as a kernel may take it."""
    return torch.tensor(np.add.accumulate(x.numpy(), 1)[:, -1:])


@pytest.mark.parametrize("kind", ["dense", "convolution", "pool"])
@torch.no_grad()
def test_equal_terms_that_all_round_one_way_are_allowed_for(kind):
    layer = {
        "dense": nn.Linear(4096, 1),
        "convolution": nn.Conv2d(1, 1, 64),
        "pool": nn.AvgPool2d(64, 1, 0, False, True, 1),
    }
    layer, shape = layer[kind], (4096,) if kind == "dense" else (1, 64, 64)
    for parameter, value in zip(layer.parameters(), (1, 0), strict=False):
        parameter.fill_(value)
    x = torch.linspace(0.55, 0.95, 64)[:, None].expand(-1, 4096).contiguous()
    graph = trace(layer, x.view(-1, *shape))
    bounds = Bounds(graph, region_of(graph, feint.Linf(0), x.view(-1, *shape)), "ibp")
    assert (_in_turn(x).double() / (4096 * x[:, :1].double()) - 1).abs().max() > 2e-5
    assert ((bounds.low[-1] <= _in_turn(x)) & (_in_turn(x) <= bounds.high[-1])).all()


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_underflow_is_allowed_for(method):
    """In exact arithmetic the lead is the input. In float32 it is lost on the way."""
    net = zoo.Lambda(lambda x: torch.cat([0 * x + 0.5, 1 - x * 1e-30 * 1e-15 * 1e30 * 1e15], 1))
    x = torch.full((1, 1), 0.3)
    graph = trace(net, x)
    assert net(x).argmax() == 1
    assert net(x + 0.45).argmax() == 0
    assert not margins(graph, region_of(graph, feint.Linf(0.45), x), torch.tensor([1]), method)[0, 0] > 0
