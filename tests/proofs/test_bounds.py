"""Every rule is traced faithfully and bounded soundly, and the bounds equal closed forms."""

import pytest
import torch
from proofs import zoo
from torch import nn

import feint
from feint.proofs import Bounds, margins, region_of, trace
from feint.proofs import bounds as bounds_module
from feint.proofs.bends import Elu, Relu, Sigmoid, Softplus, Tanh

METHODS = ["ibp", "crown-ibp", "wong-kolter", "crown"]


@pytest.mark.parametrize("name", zoo.MIDDLES)
@torch.no_grad()
def test_every_rule_is_faithful_and_sound(name):
    net, x = zoo.network(name), zoo.inputs(2, *zoo.SHAPE)
    graph = trace(net, x)
    assert torch.allclose(graph(graph.flatten(x)), net(x), atol=1e-5, rtol=1e-5)
    matrix = torch.cat([torch.eye(3), -torch.eye(3)]).expand(2, -1, -1)
    for threat in (feint.Linf(0), feint.Linf(0.003), feint.Linf(0.1), feint.L2(0.3), feint.L1(0.7)):
        region = region_of(graph, threat, x)
        for method in METHODS:
            bounds = Bounds(graph, region, method)
            lower = bounds.lower(matrix)
            samples = zoo.points(region[1:], 64)
            if method != "ibp":  # where the linear bounds are least, they are nearest to being wrong
                worst = region.lowest(bounds.linear(matrix).slopes)[1] + region.centre[1]
                samples = torch.cat([samples, region[1:].project(worst)])
            outputs = net(graph.input.unfold(samples).contiguous()) @ matrix[0].T
            assert (lower[1] <= outputs).all()
            for value, low, high in zip(graph.values(samples), bounds.low, bounds.high, strict=True):
                assert ((low[1] <= value) & (value <= high[1])).all()
            if threat.eps == 0:
                assert (outputs - lower[1]).max() < 5e-3


@pytest.mark.parametrize(
    "bend", [Relu(), Sigmoid(), Tanh(), Softplus(), Elu(0.4), Elu(1.7)], ids=lambda b: type(b).__name__
)
@pytest.mark.parametrize("parallel", [False, True])
def test_lines_enclose_their_activation_and_touch_it(bend, parallel):
    ends = (zoo.inputs(2, 500).double() - 0.5) * torch.logspace(-3, 2, 500)
    low, high = ends.amin(0), ends.amax(0)
    lines, z = bend.lines(low, high, parallel), low.lerp(high, torch.linspace(0, 1, 401).double()[:, None])
    for gap in (bend(z) - lines.lower * z - lines.floor, lines.upper * z + lines.ceiling - bend(z)):
        assert gap.min() > -1e-12
        assert (gap.amin(0) <= (high - low) / 200).all()


def test_a_curve_gets_its_tangent_where_it_is_convex():
    lines = Sigmoid().lines(torch.tensor([-3.0]), torch.tensor([-1.0]))
    middle = torch.tensor([-2.0]).sigmoid()
    torch.testing.assert_close(lines.lower, middle * (1 - middle), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("threat", "dual"), [(feint.Linf(0.05), 1), (feint.L2(0.1), 2), (feint.L1(0.2), torch.inf)])
def test_a_linear_model_gets_its_closed_form(method, threat, dual):
    net, x, y = zoo.perceptron(20, 4), zoo.inputs(5, 20) / 2 + 0.25, torch.arange(5) % 4
    graph, weight, scores = trace(net, x), net[0].weight, net(x)
    exact = scores.gather(1, y[:, None]) - scores - threat.eps * (weight[y, None] - weight).norm(dual, 2)
    found = margins(graph, region_of(graph, threat, x), y, method)
    assert (found <= exact).all()
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)


def test_a_ball_is_cut_by_the_limits_of_the_inputs():
    net = nn.Linear(4, 2, bias=False)
    net.weight.data = torch.tensor([[1.0, 1, 1, -1], [0, 0, 0, 0]])
    x = torch.zeros(1, 4)
    graph = trace(net, x)
    # Only the last entry can move against the margin.
    assert margins(graph, region_of(graph, feint.L2(0.5), x), torch.tensor([0]))[0, 1].item() == pytest.approx(
        -0.5, abs=1e-4
    )


def test_crown_equals_the_textbook_on_one_hidden_layer():
    net, x, eps = zoo.perceptron(6, 30, 2), zoo.inputs(1, 6) / 2 + 0.25, 0.1
    first, last = net[0], net[2]
    centre, radius = first(x)[0], eps * first.weight.abs().sum(1)
    low, high, weights = centre - radius, centre + radius, last.weight[0] - last.weight[1]
    chord = high.relu() / (high.relu() - low.clamp_max(0))
    graph = trace(net, x)
    for method, lower in (("crown", chord.round()), ("wong-kolter", chord)):
        slopes = weights * lower.where(weights > 0, chord)
        exact = slopes @ centre + weights.clamp_max(0) @ (-chord * low.clamp_max(0)) + last.bias[0] - last.bias[1]
        exact = exact - eps * (slopes @ first.weight).abs().sum()
        bounds = Bounds(graph, region := region_of(graph, feint.Linf(eps), x), method)
        linear = bounds.linear(torch.tensor([[[1.0, -1]]]))
        assert (linear.offset + region.least(linear.slopes)).item() == pytest.approx(exact.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["residual", "strided", "grouped", "conv3d"])
@pytest.mark.parametrize("threat", [feint.Linf(0.1), feint.L2(0.5)], ids=str)
@torch.no_grad()
def test_strips_give_the_bounds_of_whole_maps(name, threat, monkeypatch):
    net, x = zoo.network(name), zoo.inputs(1, *zoo.SHAPE)
    graph, found = trace(net, x), []
    monkeypatch.setattr(bounds_module, "_STEP_ROWS", 1)
    for rows in (1, 10_000):
        monkeypatch.setattr(bounds_module, "_STRIP_ROWS", rows)
        found.append(margins(graph, region_of(graph, threat, x), torch.tensor([0])))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_rounding_in_the_model_is_allowed_for():
    """In exact arithmetic the lead is the input itself. In float32 the large shift swallows it."""
    net = zoo.Lambda(lambda x: torch.cat([torch.full_like(x, 0.1), (x + 1e8) - 1e8], 1))
    x = torch.full((1, 1), 0.5)
    graph = trace(net, x)
    assert net(x).argmax() == 0
    for method in METHODS:
        assert margins(graph, region_of(graph, feint.Linf(0.01), x), torch.tensor([1]), method)[0, 0] < 0


@pytest.mark.parametrize("method", ["ibp", "crown-ibp"])
@pytest.mark.parametrize("name", ["batch norm", "residual", "max pool", "average"])
@pytest.mark.parametrize("threat", [feint.Linf(0.02), feint.L2(0.1)], ids=str)
def test_bounds_have_true_gradients_in_the_weights(method, name, threat):
    net, x, y = zoo.network(name).double(), zoo.inputs(3, *zoo.SHAPE).double(), torch.arange(3)

    def total():
        graph = trace(net, x)
        return margins(graph, region_of(graph, threat, x), y, method, rounding=False).sum()

    parameters = list(net.parameters())
    gradients, before = torch.autograd.grad(total(), parameters), total().item()
    directions = [zoo.inputs(1, *parameter.shape)[0].double() - 0.5 for parameter in parameters]
    for parameter, direction in zip(parameters, directions, strict=True):
        parameter.data += 1e-7 * direction
    expected = sum((gradient * direction).sum() for gradient, direction in zip(gradients, directions, strict=True))
    assert (total().item() - before) / 1e-7 == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)
