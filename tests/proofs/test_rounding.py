"""Certificates against float32 sums whose roundings all go one way, and the flags that they run under."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from proofs import zoo
from torch import nn

import feint
from feint.evaluation import prover
from feint.evaluation.evaluator import Evaluator
from feint.proofs import Bounds, margins, region_of, trace
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.proofs.certifier import Certifier

ULP = torch.finfo(torch.float32).eps
METHODS = ["ibp", "crown-ibp", "wong-kolter", "crown"]
TERM_COUNT = 512


def sum_in_orders(x, weight, bias):
    """`weight @ x + bias` in float32, one term at a time, in several orders. Shaped (orders, outputs)."""
    terms = np.concatenate([bias.numpy()[:, None], (weight * x).numpy()], 1)
    by_magnitude = np.take_along_axis(terms, np.abs(terms).argsort(1), 1)
    orders = [terms, np.sort(terms, 1), by_magnitude]
    return torch.tensor(np.stack([np.add.accumulate(t[:, ::step], 1)[:, -1] for t in orders for step in (1, -1)]))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    layer=st.sampled_from(["dense", "convolution", "separate bias"]),
    term_count=st.integers(2, 700),
    product_ulps=st.sampled_from([-0.51, -0.49, 0.49, 0.51, 1e6]),
    zero_fraction=st.sampled_from([0, 0.7]),
    cancels=st.booleans(),
    threat=st.sampled_from([feint.Linf(0), feint.Linf(1e-3), feint.L2(1e-3), feint.L1(1e-3)]),
    seed=st.integers(0, 1000),
)
@torch.no_grad()
def test_bounds_hold_in_every_order(layer, term_count, product_ulps, zero_fraction, cancels, threat, seed):
    """Beside a partial sum near 1, a product of 0.49 ulp is lost and one of 0.51 ulp doubles."""
    x = (0.5 + zoo.inputs(1, term_count, seed=seed) / 1000) * (zoo.inputs(1, term_count, seed=seed + 1) > zero_fraction)
    weight, bias = 2 * product_ulps * ULP * (0.995 + zoo.inputs(2, term_count, seed=seed) / 100), torch.full((2,), 1.01)
    weight[1] *= (zoo.inputs(term_count, seed=seed + 2) - 0.5).sign()
    if cancels:
        x[0, -1], weight[:, -1] = 0.5, -2
    forward = {
        "dense": lambda x: nn.functional.linear(x, weight, bias),
        "convolution": lambda x: torch.conv1d(x[..., None], weight[..., None], bias).flatten(1),
        "separate bias": lambda x: x @ weight.T + bias,
    }[layer]
    graph = trace(lambda x: forward(x).relu(), x)
    region, matrix = region_of(graph, threat, x), torch.tensor([[[1.0, 0], [0, 1], [-1, 0], [0, -1], [1, -1]]])
    outputs = torch.cat([sum_in_orders(point, weight, bias) for point in zoo.points(region, 4)]).relu().double()
    for method in METHODS:
        bounds = Bounds(graph, region, method)
        assert ((bounds.low[-1] <= outputs) & (outputs <= bounds.high[-1])).all()
        assert (bounds.lower(matrix) <= outputs @ matrix[0].T.double()).all()


@torch.no_grad()
def test_allowance_is_nearly_attained_and_ignores_zero_terms():
    weight, bias = torch.full((1, 4096), 0.499 * ULP), torch.ones(1)
    graph = trace(lambda x: nn.functional.linear(x, weight, bias), torch.ones(1, 4096))
    for nonzero_count in (4096, 1024):
        x = (torch.arange(4096) < nonzero_count).float()[None]
        exact = 1 + 0.499 * ULP * nonzero_count
        attained = exact - sum_in_orders(x[0], weight, bias).min().item()
        allowance = exact - Bounds(graph, region_of(graph, feint.Linf(0), x)).low[-1].item()
        assert attained <= allowance <= 1.02 * attained


@torch.no_grad()
def build_biased_network(extra_lead):
    """With no `extra_lead`, class 0 leads in exact arithmetic, and loses when the first layer adds to its bias."""
    net = nn.Sequential(nn.Linear(TERM_COUNT, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    net[0].weight.copy_(2 * ULP * torch.tensor([[0.49], [0.51]]) * (0.995 + zoo.inputs(2, TERM_COUNT) / 100))
    net[0].bias.copy_(torch.tensor([1.01 + (0.8 + extra_lead) * TERM_COUNT * ULP, 1.01]))
    net[2].weight.copy_(torch.eye(2))
    net[2].bias.zero_()
    return net


@pytest.mark.parametrize("method", [*prover.LADDERS, "branching"])
def test_no_method_certifies_what_one_order_breaks(method, monkeypatch):
    monkeypatch.setattr(Evaluator, "_search", lambda *arguments: [])
    x, y = torch.full((1, TERM_COUNT), 0.5), torch.tensor([0])
    first = build_biased_network(0)[0]
    assert set(sum_in_orders(x[0], first.weight, first.bias).argmax(1).tolist()) == {0, 1}
    options = {"prove": 5} if method == "branching" else {"method": method}

    def certify(extra_lead):
        return feint.certify(build_biased_network(extra_lead), (x, y), feint.Linf(1e-3), effort="quick", **options)

    assert certify(0).certified_accuracy == 0
    assert certify(3).certified_accuracy == 1


def test_real_arithmetic_certifies_the_exact_network_and_says_so(monkeypatch):
    monkeypatch.setattr(Evaluator, "_search", lambda *arguments: [])
    net, x = build_biased_network(0), torch.full((1, TERM_COUNT), 0.5)
    graph = replace(trace(net, x), real_arithmetic=True)
    assert Certifier(graph, (0, 1)).holds(feint.Linf(1e-3), x, torch.tensor([0]), "crown").all()
    result = feint.certify(net, x, feint.Linf(1e-3), effort="quick", real_arithmetic=True)
    assert graph.arithmetic == "real" and any("real arithmetic" in note for note in result.notes)


@pytest.mark.parametrize(("extra_lead", "is_proved"), [(0, False), (3, True)])
def test_verify_covers_every_order(tmp_path, extra_lead, is_proved):
    network, path = (
        zoo.export(build_biased_network(extra_lead), tmp_path / "net.onnx", TERM_COUNT),
        tmp_path / "p.vnnlib",
    )
    inputs = (
        f"(declare-const X_{i} Real)(assert (<= 0.499 X_{i}))(assert (<= X_{i} 0.501))" for i in range(TERM_COUNT)
    )
    path.write_text("".join(inputs) + "(declare-const Y_0 Real)(declare-const Y_1 Real)(assert (<= Y_0 Y_1))")
    assert (feint.verify(network, path, timeout=30).answer == "unsat") == is_proved


@pytest.mark.parametrize("head", ["linear", "batch norm", "convolution", "pooling"])
@torch.no_grad()
def test_slicing_many_classes_gives_the_same_bounds(head, monkeypatch):
    torch.manual_seed(0)
    layers = {
        "linear": [nn.Flatten(), nn.Linear(16, 30)],
        "batch norm": [nn.Flatten(), nn.Linear(16, 30), nn.ReLU(), nn.BatchNorm1d(30)],
        "convolution": [nn.Conv2d(4, 30, 2), nn.Flatten()],
        "pooling": [nn.Conv2d(4, 30, 1), nn.AvgPool2d(2), nn.Flatten()],
    }[head]
    net, x, y = (
        nn.Sequential(nn.Conv2d(1, 4, 2), nn.ReLU(), *layers).eval(),
        zoo.inputs(3, 1, 3, 3),
        torch.tensor([29, 0, 0]),
    )
    graph = trace(net, x)
    region = region_of(graph, feint.Linf(0.05), x)
    expected = margins(graph, region, y)
    monkeypatch.setattr("feint.proofs.classifier._RIVALS", 8)
    torch.testing.assert_close(margins(graph, region, y), expected, atol=1e-5, rtol=0)
    assert (graph.select_outputs(y).widest < 30) == (head != "pooling")
    tasks = Certifier(graph, (0, 1)).tasks(feint.Linf(0.05), x[:1], y[:1], lambda x: False)
    leads = torch.cat([task.claim.slack(task.graph(graph.flatten(x[:1]))) for task in tasks], 1)
    torch.testing.assert_close(leads, net(x)[:1, 29:] - net(x)[:1, :29])


def test_flags_keep_their_values_and_their_inheritance():
    """In a new process, since PyTorch has no way to restore a flag's initial state."""
    code = """
import torch
from feint.proofs.arithmetic import use_ieee_arithmetic
backends = torch.backends
flags = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv]

def read_flags():
    values = [flag.fp32_precision for flag in flags]
    with backends.flags(fp32_precision="ieee"):
        return values, [flag.fp32_precision for flag in flags]

for precision in (None, "medium"):
    if precision:
        torch.set_float32_matmul_precision(precision)
    expected = read_flags()
    first, second = use_ieee_arithmetic(), use_ieee_arithmetic()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads may overlap
    assert read_flags()[0] == ["ieee"] * 5
    second.__exit__(None, None, None)
    assert read_flags() == expected and backends.cudnn.allow_tf32
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_autocast_is_off_during_proofs():
    with torch.autocast("cpu"), use_ieee_arithmetic():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@pytest.fixture
def bfloat16_products():
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    yield
    torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(("eps", "has_proofs"), [(1e-3, True), (0.5, False)])
def test_evaluate_runs_in_ieee_where_it_certifies(eps, has_proofs, monkeypatch, bfloat16_products):
    net, x, seen = zoo.perceptron(6, 2), zoo.inputs(8, 6) / 4 + 0.375, set()
    net.register_forward_pre_hook(lambda *_: seen.add(torch.backends.mkldnn.matmul.fp32_precision))
    initialize = Evaluator.__init__
    monkeypatch.setattr(Evaluator, "__init__", lambda *arguments: seen.clear() or initialize(*arguments))
    result = feint.evaluate(net, x, feint.Linf(eps), effort="quick")
    assert (result.certified_accuracy > 0) == any("IEEE" in note for note in result.notes) == has_proofs
    assert seen == {"ieee" if has_proofs else "bf16"} and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
