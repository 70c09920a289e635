"""What a trace cannot vouch for is refused, and heads that keep the order of the scores are seen through."""

import random

import numpy as np
import pytest
import torch
from proofs import zoo
from torch import nn

import feint
from feint.proofs import Unsupported, graph_of, margins, region_of, trace

X = zoo.inputs(4, 6)


def graph(net, **options):
    model = feint.Model(net, **options).bind(X, 3)
    with model.borrowed():
        return graph_of(model, X)


def after(function):
    return nn.Sequential(nn.Linear(6, 6), zoo.Lambda(function), nn.Linear(6, 3))


def _caught(x):
    try:
        return x if x.max().item() < 1e9 else -x
    except Exception:
        return x


def _through_shared_memory(x):
    array = np.zeros(x.shape, np.float32)
    torch.from_numpy(array).copy_(x)
    return x if array.max() < 1e9 else -x


def _drifting():
    calls = iter(range(1000))
    return lambda x: x + next(calls)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (nn.functional.gelu, r"layer '1' \(Lambda\) uses the operation gelu.*smoothing"),
        (lambda x: nn.functional.layer_norm(x, [6]), "layer_norm"),
        (lambda x: x * x, "multiplies two values"),
        (lambda x: 1 / (x + 9), "reciprocal"),
        (lambda x: x.round(), "round"),
        (lambda x: x.div(0.1, rounding_mode="floor"), "rounds"),
        (lambda x: x.softmax(1), "softmax"),
        (lambda x: x if x.max() < 1e9 else -x, "lt|Python"),
        (lambda x: x if float(x.sum()) < 1e9 else -x, "path may depend on the input"),
        (lambda x: -x if "e+09" in repr(x) else x, "leaves PyTorch"),
        (lambda x: x if max(x[0].tolist()) < 1e9 else -x, "leaves PyTorch"),
        (lambda x: x if not torch.equal(x, 0 * x) else -x, "path may depend"),
        (lambda x: x * (1 + len(x[x > 1e9])), "gt"),
        (lambda x: x * (x.nonzero().numel() > 0), "nonzero"),
        (lambda x: x.where(x < 1e9, 0), "lt"),
        (lambda x: x.clone().masked_fill_(x > 1e9, 0), "gt"),
        (lambda x: x.gather(1, x.argsort(1)), "sort"),
        (lambda x: x + (torch.tensor([x.max()]) > 1e9), "path may depend"),
        (lambda x: x + (x.new_tensor([[x[0, 0]]]) > 1e9), "path may depend"),
        (lambda x: x + (torch.Tensor([x.max()]) > 1e9), "path may depend"),
        (lambda x: x + (torch.full((1,), x.max()) > 1e9), "path may depend"),
        (lambda x: nn.functional.avg_pool2d(x[:, None, None], 1, divisor_override=-1).flatten(1), "negative"),
        (lambda x: x.clone().apply_(lambda value: min(value, 1e9)), "leaves PyTorch"),
        (lambda x: x + torch.zeros(x.shape).map_(x, lambda _, value: value > 1e9), "leaves PyTorch"),
        (lambda x: x[:, [(x.max() > 1e9).long(), 1, 2, 3, 4, 5]], "gt"),
        (lambda x: x + x.tensor_split((x.max() > 1e9).long()[None] + 1, 1)[0].sum(1, True), "gt"),
        (lambda x: x + (torch.from_dlpack(torch.to_dlpack(x)) > 1e9), "left PyTorch"),
        (_caught, "path may depend"),
        (_through_shared_memory, "NumPy"),
        (lambda x: torch.from_numpy(x.numpy()), "leaves PyTorch"),
        (lambda x: torch.from_numpy(np.asarray(x).copy()) + x, "leaves PyTorch"),
        (lambda x: x + 1e-9 * torch.randn_like(x), "random"),
        (lambda x: x + 1e-9 * torch.rand(6), "random"),
        (lambda x: x if random.random() < 2 else -x, "random"),
        (lambda x: x if np.random.rand() < 2 else -x, "random"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: (255 * x).to(torch.uint8).float(), "uint8"),
        (lambda x: x.view(torch.int32).float(), "another type"),
        (lambda x: x - x.mean(0), "other samples"),
        (_drifting(), "from call to call"),
        (lambda x: nn.functional.batch_norm(x[:, None], None, None, training=True)[:, 0], "statistics"),
    ],
)
def test_refusals_name_their_cause(function, words):
    with pytest.raises(Unsupported, match=words):
        graph(after(function))


def test_half_precision_labels_and_rejection_are_refused():
    net = zoo.perceptron(6, 8, 3)
    with pytest.raises(Unsupported, match="bfloat16"):
        graph(zoo.perceptron(6, 8, 3).bfloat16())
    with pytest.raises(Unsupported, match="labels"):
        graph(lambda x: net(x).argmax(1))
    with pytest.raises(Unsupported, match="reject"):
        graph(net, reject=-1)


@pytest.mark.parametrize("size", [74, 82, 94])
def test_nearest_neighbours_are_those_that_float32_picks(size):
    net = zoo.Lambda(lambda x: nn.functional.interpolate(x[:, None, :, None], (size, 70))[:, 0, :, 0])
    assert torch.equal(graph(net)(X), net(X))


def leads(net, **options):
    found = graph(net, **options)
    return margins(found, region_of(found, feint.Linf(0.02), X), torch.zeros(4, dtype=torch.long))


@pytest.mark.parametrize("head", [nn.Softmax(1), nn.LogSoftmax(1), zoo.Lambda(lambda z: (z, z.softmax(1)))])
def test_a_head_changes_the_margins_only_by_its_allowance(head):
    net = zoo.perceptron(6, 8, 3)
    bare, headed = leads(net), leads(nn.Sequential(net, head))
    assert (headed <= bare).all()
    torch.testing.assert_close(headed, bare, atol=1e-4, rtol=0)


def test_one_output_is_two_classes():
    net = zoo.perceptron(6, 8, 1)
    two = leads(nn.Sequential(net, zoo.Lambda(lambda z: torch.cat([0 * z, z], 1))))
    torch.testing.assert_close(leads(net), two, atol=1e-4, rtol=0)
    torch.testing.assert_close(leads(nn.Sequential(net, nn.Sigmoid(), nn.Flatten(0))), two, atol=1e-4, rtol=0)


def test_saturated_sigmoids_that_tie_are_not_certified():
    net = zoo.Lambda(lambda x: (x[:, :2] + torch.tensor([50.0, 30.0])).sigmoid())
    assert (leads(net)[:, 1] <= 0).all()


def test_a_normalisation_in_a_coarser_type_is_allowed_for():
    net = zoo.perceptron(6, 8, 3).double()
    assert graph(net).precision == torch.finfo(torch.float64).eps
    assert graph(net, std=0.3).precision == torch.finfo(torch.float32).eps


def test_budgets_come_before_the_normalisation():
    net = zoo.perceptron(6, 8, 3)
    inside = nn.Sequential(zoo.Lambda(lambda x: (x - 0.4) / 0.2), net)
    torch.testing.assert_close(leads(net, mean=0.4, std=0.2), leads(inside))


def test_the_larger_of_two_is_no_reduction_in_inference_mode():
    net = zoo.Lambda(torch.inference_mode()(lambda x: torch.max(x[:, :1], torch.tensor(0.5))))
    assert (X[:, 0] < 0.5).any()
    torch.testing.assert_close(trace(net, X)(X), net(X))


@pytest.mark.parametrize("name", [name for name in dir(torch.Tensor) if name.endswith("data_ptr")])
def test_no_address_leaves_unnoticed(name):
    with pytest.raises(Unsupported, match="leaves PyTorch"):
        graph(after(lambda x: x if getattr(x, name)() else -x))
