"""`feint verify` against a fine grid, and properties as people write and spoil them."""

import gzip
import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from proofs import zoo
from torch import nn

import feint
from feint.cli import main
from feint.io import load_model
from feint.io.card import card_of
from feint.io.onnx.rules import RULES
from feint.proofs import Task, graph_of
from feint.proofs.vnnlib import Property

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (and (>= X_0 0.1) (<= X_0 0.9)))\n(assert (and (<= 0.1 X_1) (<= X_1 0.9)))\n"
NET = zoo.perceptron(2, 12, 12, 2)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return zoo.export(NET, tmp_path_factory.mktemp("verify") / "net.onnx", 2)


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "p.vnnlib").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "p.vnnlib"

    return write


@torch.no_grad()
def outputs():
    return NET(torch.cartesian_prod(*[torch.linspace(0.1, 0.9, 301)] * 2))


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("(<= Y_0 {0})", lambda y: y[:, 0]),
        ("(not (> (- Y_0 (* 2 Y_1)) {0}))", lambda y: y[:, 0] - 2 * y[:, 1]),
        ("(and (<= Y_0 {0}) (>= {0} (- Y_1)))", lambda y: y[:, 0].maximum(-y[:, 1])),
        ("(or (and (< Y_0 {0})) (<= (+ Y_1 Y_0) {0}))", lambda y: y[:, 0].minimum(y.sum(1))),
    ],
)
def test_the_answer_turns_where_a_grid_says(formula, value, network, written):
    least = float(value(outputs()).min())
    safe, unsafe = (f"{DECLARED}{BOX}(assert {formula.format(least + step)})" for step in (-0.02, 0.002))
    assert feint.verify(network, written(safe)).answer == "unsat"
    verdict = feint.verify(network, written(unsafe))
    session = onnxruntime.InferenceSession(network)
    (found,) = session.run(None, {session.get_inputs()[0].name: np.float32([verdict.inputs])})
    assert verdict.answer == "sat" and found[0].tolist() == verdict.outputs
    assert all(Fraction("0.1") <= Fraction(x) <= Fraction("0.9") for x in verdict.inputs)
    assert value(torch.tensor(found)) <= least + 0.002


def test_any_of_several_boxes_may_hold_the_counterexample(network, written):
    corners = torch.tensor([[0.25, 0.25], [0.75, 0.75]])
    values = NET(corners)[:, 0].tolist()
    boxes = " ".join(f"(and (= X_0 {x}) (= X_1 {x}))" for x in (0.25, 0.75))
    for side, pick in (("<=", min), (">=", max)):
        text = f"{DECLARED}(assert (or {boxes}))\n(assert ({side} Y_0 {sum(values) / 2}))"
        assert feint.verify(network, written(text)).inputs == corners[values.index(pick(values))].tolist()


def test_many_clauses_are_decided_a_few_at_a_time(network, written, monkeypatch):
    rows, attack = [], Task.attack
    monkeypatch.setattr(Task, "attack", lambda task, seed: rows.append(task.claim.offset.numel()) or attack(task, seed))
    safe, least = "(and (< Y_0 -99) (< Y_1 0))" * 600, float(outputs()[:, 0].min())
    texts = (f"{DECLARED}{BOX}(assert (or {safe} (< Y_0 {least + step})))" for step in (-0.02, 0.002))
    assert [feint.verify(network, written(text)).answer for text in texts] == ["unsat", "sat"]
    assert max(rows) <= 1024


def test_a_box_with_nothing_in_it_is_safe(network, written):
    assert feint.verify(network, written(f"{DECLARED}{BOX}(assert (> X_0 0.9))(assert (< Y_0 99))")).answer == "unsat"


def test_many_inputs_are_decided_by_splitting_relus(tmp_path, written):
    net, x = zoo.network("residual"), zoo.inputs(1, *zoo.SHAPE)
    file, first = zoo.export(net, tmp_path / "net.onnx", *zoo.SHAPE), net(x)[0, 0].item()
    text = "(declare-const Y_0 Real)" + "".join(
        f"(declare-const X_{at} Real)(assert (>= X_{at} {value - 0.02}))(assert (<= X_{at} {value + 0.02}))\n"
        for at, value in enumerate(x.flatten().tolist())
    )
    assert feint.verify(file, written(f"{text}(assert (<= Y_0 {first - 0.1}))")).answer == "unsat"
    verdict = feint.verify(file, written(f"{text}(assert (<= Y_0 {first - 0.001}))"))
    assert net(torch.tensor(verdict.inputs).view_as(x))[0, 0] < first - 0.00099


def test_the_command_prints_the_answer_first(network, written, capsys):
    page = (Path(__file__).parents[2] / "docs/verify.md").read_text(encoding="utf-8")
    words = ["verify", str(network), str(written(re.search(r"```lisp\n(.*?)```", page, re.DOTALL)[1]))]
    assert not main(words)
    assert re.fullmatch(r"sat\n\(\(X_0 \S+\)\n \(X_1 \S+\)\n \(Y_0 \S+\)\n \(Y_1 \S+\)\)\n", capsys.readouterr().out)
    assert not main([*words, "--json"])
    assert json.loads(capsys.readouterr().out)["answer"] == "sat"
    assert feint.verify(*words[1:], timeout=1e-9).answer == "unknown"
    assert main([*words[:2], str(written("(assert"))]) == 2


def test_an_unknown_node_is_named(tmp_path, written):
    file = zoo.export(nn.Sequential(NET, nn.Softmax(1)), tmp_path / "net.onnx", 2)
    with pytest.raises(feint.InputError, match=r"\(Softmax\) uses the operation softmax"):
        feint.verify(file, written(f"{DECLARED}{BOX}(assert (<= Y_0 0))"))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("\n(assert (<= Y_0 0)\n(assert (<= Y_1 0))", 8, "never closed"),
        ("(assert (<= Y_0 0)))", 7, "closes nothing"),
        ("(assert\n  (<= Y_2 0))", 8, "'Y_2' is neither a number nor a declared"),
        ("(assert (<= Y_0 0,5))", 7, "'0,5' is neither"),
        ("(assert (<= Y_0 nan))", 7, "'nan' is neither"),
        ("(assert (<= Y_0 1e99))", 7, "too large"),
        ("(assert (<= Y_0))", 7, "takes 2 terms"),
        ("(assert (xor (<= Y_0 0) (<= Y_1 0)))", 7, "xor"),
        ("(assert (<= (* Y_0 Y_1) 0))", 7, "not linear"),
        ("(assert (<= X_0 Y_0))", 7, "only be compared with a number"),
        ("(declare-const Y_2 Real)", 7, "the network has 2 outputs"),
        ("(declare-const Z Int)", 7, "a declaration looks like"),
        ("assert", 7, "expected '\\('"),
        ("; and here the file was cut", 7, "no constraint on an output"),
        ("(" * 200, 7, "nested"),
        ("(assert (or (<= Y_0 0) (<= Y_1 0)))" * 40, 7, "multiply out"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_line(text, line, words, written):
    with pytest.raises(feint.InputError, match=rf"p\.vnnlib, line {line}: .*{words}"):
        Property(written(DECLARED + BOX + text), 2, 2)


def test_inputs_need_declarations_and_limits(written):
    with pytest.raises(feint.InputError, match="line 2: X_1 needs both a lower and an upper limit"):
        Property(written(DECLARED + BOX.replace("(<= X_1 0.9)", "") + "(assert (<= Y_0 0))"), 2, 2)
    with pytest.raises(feint.InputError, match="3 inputs, but X_2 is not declared"):
        Property(written(DECLARED + BOX), 3, 2)


def test_files_as_people_save_them(written):
    text = f"; a comment (with brackets, and é\n{DECLARED}{BOX}(assert (<= Y_0 0.5))\n"
    cases = Property(written(text), 2, 2).cases
    for variant in ("\ufeff" + text, text.replace("\n", "\r\n"), text.replace("\n", "\r"), text.encode("latin-1")):
        assert Property(written(variant), 2, 2).cases == cases
    for variant in (text.encode("utf-16"), gzip.compress(text.encode())):
        with pytest.raises(feint.InputError, match="not UTF-8 text"):
            Property(written(variant), 2, 2)


def test_a_network_with_no_activation_is_decided(written, tmp_path):
    network = zoo.export(zoo.Lambda(lambda x: 2 * x), tmp_path / "linear.onnx", 2)
    answers = [feint.verify(network, written(f"{DECLARED}{BOX}(assert (> Y_0 {top}))")).answer for top in (1.79, 1.81)]
    assert answers == ["sat", "unsat"]


@pytest.mark.filterwarnings("ignore")
def test_a_network_needs_no_batch_axis(written, tmp_path):
    torch.onnx.export(zoo.Lambda(lambda x: x.relu().sum()[None]), (torch.zeros(2),), tmp_path / "n.onnx", dynamo=False)
    texts = (f"{DECLARED.replace('Y_1', 'Y_0')}{BOX}(assert (> Y_0 {top}))" for top in (1.79, 1.81))
    assert [feint.verify(tmp_path / "n.onnx", written(text)).answer for text in texts] == ["sat", "unsat"]


@pytest.mark.filterwarnings("ignore")
def test_a_property_is_never_read_as_being_about_a_later_output(written, tmp_path):
    net, path = zoo.Lambda(lambda x: (x + 200, 2 * x)), tmp_path / "n.onnx"
    torch.onnx.export(net, (torch.zeros(1, 2),), path, output_names=["first", "logits"], dynamo=False)
    with pytest.raises(feint.InputError, match="after another output"):
        feint.verify(path, written(f"{DECLARED}{BOX}(assert (> Y_0 100))"))


def test_a_long_product_is_refused_or_exact(written):
    with pytest.raises(feint.InputError, match="line 7: a product needs more than 8,192 bits"):
        Property(written(f"{DECLARED}{BOX}(assert (<= Y_0 (* {'1e999 ' * 20_000})))"), 2, 2)
    (case,) = Property(written(f"{DECLARED}{BOX}(assert (<= Y_0 (* 3 {'1e999 1e-999 ' * 500})))"), 2, 2).cases
    assert case.clauses[0][0].sum == {"Y_0": 1, "": -3}


def test_the_timeout_ends_parsing(network, written):
    """The syntax error on the last line is never reached."""
    assert feint.verify(network, written(f"{DECLARED}{BOX}(assert (> Y_0 0)))"), timeout=1e-9).answer == "unknown"


def test_a_factor_that_would_underflow_is_refused(network, written):
    with pytest.raises(feint.InputError, match="line 7: a factor is too small"):
        feint.verify(network, written(f"{DECLARED}{BOX}(assert (<= (* 1e-46 Y_0) -1e-44))"))


def test_a_node_behind_a_relu_is_read_as_onnxruntime_does_or_refused(written, tmp_path, monkeypatch):
    """Here onnxruntime keeps X_0, and PyTorch would keep X_1. Only the last 1% of X_0's range passes the ReLU."""
    steps = [("Resize", ["x", "", "scales"], "kept"), ("Sub", ["kept", "limit"], "over"), ("Relu", ["over"], "y")]
    constants = {"scales": np.float32([1, 1, 1, 0.5]), "limit": np.float32(9.9)}
    ends = (("x", [1, 1, 1, 2]), ("y", None))
    graph = helper.make_graph(
        [helper.make_node(op, given, [result]) for op, given, result in steps],
        "net",
        *([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name, shape in ends),
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), tmp_path / "n.onnx")
    box = "(assert (and (>= X_0 0) (<= X_0 10) (>= X_1 0) (<= X_1 1)))"
    paths = tmp_path / "n.onnx", written(f"{DECLARED.replace('Y_1', 'Y_0')}{box}(assert (> Y_0 0.05))")
    assert feint.verify(*paths).inputs[0] > 9.95
    monkeypatch.setitem(RULES, "Resize", lambda x, roi=(), scales=(): x[..., 1:])
    with pytest.raises(feint.InputError, match="Resize differs from onnxruntime at the node 'kept'"):
        feint.verify(*paths)
    assert "Resize" in card_of(load_model(tmp_path / "n.onnx")).notes[0]


@pytest.mark.parametrize("name", ["transposed", "max pool", "resize"])
def test_an_exported_network_has_the_graph_of_its_module(name, tmp_path):
    net, x = zoo.network(name), zoo.inputs(3, *zoo.SHAPE)
    model = load_model(zoo.export(net, tmp_path / "n.onnx", *zoo.SHAPE)).bind(x)
    with model.borrowed():
        graph = graph_of(model, x)
    torch.testing.assert_close(graph(graph.flatten(x)), net(x))
