"""Random ONNX graphs against onnxruntime: the conversion is either faithful or not used."""

import copy
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import feint
from feint.io import load_model
from feint.io.onnx.rules import RULES
from feint.proofs import Bounds, Unsupported, region_of, trace
from feint.twin import Views

CHANNEL_COUNT = 3


def draw_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def build_model(layers, shape, outputs=None):
    """A chain of (operation, constant inputs, attributes). Layer i gives the value `v{i + 1}`."""
    nodes, initializers = [], []
    for index, (operation, constants, attributes) in enumerate(layers):
        names = ["" if value is None else f"c{index}_{position}" for position, value in enumerate(constants)]
        initializers += [numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, constants, strict=True) if n]
        nodes.append(helper.make_node(operation, [f"v{index}", *names], [f"v{index + 1}"], **attributes))
    declared = outputs or {f"v{len(layers)}": TensorProto.FLOAT}
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("v0", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in declared.items()],
        initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def save_model(model, directory):
    onnx.save(model, directory / "net.onnx")
    return directory / "net.onnx"


def run_reference(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return torch.cat([torch.from_numpy(session.run(None, {"v0": row[None].numpy()})[0]).reshape(1, -1) for row in x])


def draw_pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@st.composite
def draw_window_layer(draw):
    operation = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
    kernel, constants = draw(draw_pairs(1, 3)), []
    attributes = {"kernel_shape": kernel, "strides": draw(draw_pairs(1, 4))}
    attributes["auto_pad"] = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, side - 1)) for side in kernel * 2]
    if draw(st.booleans()):
        attributes["dilations"] = draw(draw_pairs(1, 2))
    if "Conv" in operation:
        attributes["group"] = draw(st.sampled_from([1, CHANNEL_COUNT]))
        constants = [
            draw_noise(CHANNEL_COUNT, CHANNEL_COUNT // attributes["group"], *kernel),
            draw_noise(CHANNEL_COUNT),
        ]
    else:
        attributes["ceil_mode"] = draw(st.integers(0, 1))
    if operation == "AveragePool":
        attributes["count_include_pad"] = draw(st.integers(0, 1))
    return operation, constants, attributes


@st.composite
def draw_resize_layer(draw):
    modes = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": draw(st.sampled_from(["nearest", "linear", "cubic"])),
        "coordinate_transformation_mode": draw(st.sampled_from(modes)),
        "nearest_mode": draw(st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
    }
    if draw(st.booleans()):
        return "Resize", [None, None, [1, CHANNEL_COUNT, *draw(draw_pairs(1, 12))]], attributes
    return "Resize", [None, np.float32([1, 1, *(side / 5 for side in draw(draw_pairs(3, 11)))])], attributes


per_channel = [draw_noise(CHANNEL_COUNT, seed=seed) for seed in range(3)]
SIMPLE_LAYERS = [
    *((operation, [], {}) for operation in ("Relu", "Sigmoid", "Tanh", "Softplus", "Selu", "Abs", "HardSigmoid")),
    *((operation, [], {"alpha": 0.3}) for operation in ("LeakyRelu", "Elu", "Celu")),
    *((operation, [draw_noise(CHANNEL_COUNT, 1, 1)], {}) for operation in ("PRelu", "Add", "Div", "Max")),
    *(("Pad", [[0, 0, 1, 0, 0, 0, -1, 2]], {"mode": mode}) for mode in ("constant", "reflect", "edge", "wrap")),
    *((operation, [], {"noop_with_empty_axes": 1}) for operation in RULES if operation.startswith("Reduce")),
    ("BatchNormalization", [*per_channel, np.abs(per_channel[0])], {}),
    ("Clip", [np.float32(-0.2), np.float32(0.6)], {}),
    ("Slice", [[-1], [-99], [3], [-2]], {}),
    ("Softmax", [], {"axis": 1}),
    ("LRN", [], {"size": 3, "alpha": 0.5}),
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    layers=st.lists(draw_window_layer() | draw_resize_layer() | st.sampled_from(SIMPLE_LAYERS), min_size=1, max_size=3),
    sides=draw_pairs(5, 11),
    has_open_axes=st.booleans(),
)
def test_random_graphs_agree_with_onnxruntime(tmp_path_factory, layers, sides, has_open_axes):
    shape = [1, CHANNEL_COUNT, *(["height", "width"] if has_open_axes else sides)]
    path = save_model(build_model(layers, shape), tmp_path_factory.mktemp("graph"))
    x = torch.from_numpy(draw_noise(3, CHANNEL_COUNT, *sides, seed=1))
    try:
        expected = run_reference(path, x)
    except Exception:  # onnxruntime rejects some combinations of attributes and shapes
        assume(False)
    assume(expected.numel() > 0 and expected.abs().max() < 1e30)
    net = load_model(path).net
    assert torch.equal(net(x), expected)
    assert torch.equal(net(x.clone().requires_grad_()), expected)
    try:
        graph = trace(net, x)
    except Unsupported:
        return
    torch.testing.assert_close(graph(graph.flatten(x)), expected, rtol=0, atol=1e-5 * (1 + expected.abs().max().item()))
    bounds = Bounds(graph, region_of(graph, feint.Linf(0), x, (-9, 9)))
    assert ((bounds.low[-1] <= expected) & (expected <= bounds.high[-1])).all()


def test_a_difference_at_the_datas_shape_behind_a_dead_relu_is_found(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Neg", lambda x: -x if x.shape[-1] == 64 else x)
    layers = [("Sub", [np.float32(9)], {}), ("Relu", [], {}), ("Neg", [], {}), ("GlobalAveragePool", [], {})]
    path = save_model(build_model([*layers, ("Add", [draw_noise(3, 1, 1)], {})], [1, 3, "height", "width"]), tmp_path)
    assert feint.certify(path, torch.rand(2, 3, 64, 64), feint.Linf(0.01), effort="quick").certified_accuracy == 1
    with pytest.raises(feint.InputError, match=r"Neg differs from onnxruntime.*\(3, 8, 8\)"):
        feint.certify(path, torch.rand(2, 3, 8, 8), feint.Linf(0.01))


def test_the_final_check_gives_the_bits_of_onnxruntime(tmp_path):
    layers = [("MatMul", [draw_noise(600, 40)], {}), ("Tanh", [], {}), ("MatMul", [draw_noise(40, 4)], {})]
    path, x = save_model(build_model([*layers, ("Softmax", [], {})], [1, 600]), tmp_path), torch.rand(6, 600)
    model = load_model(path).bind(x)
    with model.borrowed():
        views = Views(model, x, feint.Linf(0.1))
    assert views.access == "gradients" and not views.random
    assert torch.equal(views.exact.scores(x), run_reference(path, x))
    for clone in (copy.deepcopy(model.net), pickle.loads(pickle.dumps(model.net))):
        assert torch.equal(clone(x), run_reference(path, x))


@pytest.mark.parametrize("last_operation", ["Tanh", "Asinh"])
def test_several_outputs_come_as_a_dict_in_the_files_order(tmp_path, last_operation):
    """There is no rule for Asinh, which must not cost the other output its gradients."""
    layers = [("MatMul", [draw_noise(5, 4)], {}), (last_operation, [], {}), ("ArgMax", [], {"axis": 1})]
    outputs = {"v3": TensorProto.INT64, "v1": TensorProto.FLOAT, "v2": TensorProto.FLOAT}
    net, x = load_model(save_model(build_model(layers, [1, 5], outputs), tmp_path)).net, torch.rand(3, 5)
    for rows in (x, x.clone().requires_grad_()):
        result, scores = net(rows), x @ torch.from_numpy(draw_noise(5, 4))
        assert list(result) == list(outputs) and result["v1"].requires_grad == rows.requires_grad
        torch.testing.assert_close(result["v2"], getattr(scores, last_operation.lower())())
        assert torch.equal(result["v3"], scores.argmax(1, keepdim=True))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_file_gives_an_answer_or_an_input_error(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("damaged")
    network = build_model([("Gemm", [draw_noise(1, 1)], {"alpha": 2.0}), ("Relu", [], {})], [1, 1]).SerializeToString()
    text = b"(declare-const X_0 Real)(declare-const Y_0 Real)(assert (and (>= X_0 0) (<= X_0 1e0) (<= Y_0 (* 2 -1))))"
    contents = {"net.onnx": bytearray(network), "p.vnnlib": bytearray(text)}
    damaged = contents[data.draw(st.sampled_from(list(contents)))]
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    try:
        answer = feint.verify(directory / "net.onnx", directory / "p.vnnlib", timeout=2).answer
    except feint.InputError as error:
        assert str(directory) in str(error) or "cannot be certified" in str(error)
    else:
        assert answer in ("sat", "unsat", "unknown")
