import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feint.io import fingerprint_model, load_model, onnx_reference, prepare
from feint.io.onnx.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore")


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Hardswish(), nn.BatchNorm2d(4))
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.ReLU6(), nn.GroupNorm(2, 4))
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4, 5))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.body(x) * F.hardsigmoid(F.adaptive_avg_pool2d(x, 1))
        return self.head(x).view(x.size(0), -1)


def vit():
    return VisionTransformer(8, 4, num_classes=5, embed_dim=8, depth=1, num_heads=2)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 8, batch_first=True)
    return nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(192, 5))


def write(path, nodes, shape, outputs=None, opset=18, **constants):
    graph = helper.make_graph(
        [helper.make_node(op, inputs.split(","), [out], **rest) for op, inputs, out, rest in nodes],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        outputs or [helper.make_tensor_value_info(nodes[-1][2], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=100)
    return path


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_converted(path, x):
    model, data = prepare(path, (x, [0] * len(x)), device="cpu")
    assert not any("onnxruntime" in note for note in data.notes), data.notes
    x = data.read(data.index)
    assert torch.allclose(model(x), onnx_reference(path).bind(x)(x), atol=1e-4)
    return model


@pytest.mark.parametrize(
    ("make", "dynamo", "batch"),
    [
        (Mobile, False, 1),
        (Mobile, False, None),
        (Mobile, True, 1),
        (Mobile, False, 4),
        (vit, False, 1),
        (vit, False, None),
        (vit, True, 1),
        (encoder, False, 1),
    ],
)
def test_torch_exports_keep_scores_and_gradients(tmp_path, make, dynamo, batch):
    torch.manual_seed(0)
    net, x, path = make().eval(), torch.rand(7, 3, 8, 8), tmp_path / "net.onnx"
    axes = None if batch else {"x": {0: "batch"}}
    torch.onnx.export(net, (x[: batch or 2],), path, input_names=["x"], dynamic_axes=axes, dynamo=dynamo)
    model = assert_converted(path, x)
    assert (model.net.batching == "mapped") == (make is encoder)
    x.requires_grad_()
    ours, theirs = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in (model, net))
    assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.fixture
def keras_like(tmp_path):
    nodes = [
        ("Transpose", "x", "a", {"perm": [0, 3, 1, 2]}),
        ("Conv", "a,w", "b", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("MaxPool", "b", "c", {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}),
        ("AveragePool", "c", "d", {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("Transpose", "d", "e", {"perm": [0, 2, 3, 1]}),
        ("Reshape", "e,rows", "f", {}),
        ("Transpose", "v", "folded", {}),
        ("MatMul", "f,folded", "g", {}),
        ("Softmax", "g", "y", {}),
    ]
    constants = {"w": noise(2, 3, 3, 3), "v": noise(3, 24), "rows": [1, 24]}
    return write(tmp_path / "net.onnx", nodes, [1, 8, 6, 3], opset=11, **constants)


def test_channels_last_fixed_batch_and_external_weights(task, keras_like, refused):
    first = assert_converted(keras_like, task.x)(task.x)
    assert torch.equal(assert_converted(keras_like, task.pixels.permute(0, 2, 3, 1))(task.x), first)
    refused("takes samples shaped", keras_like, task.x.transpose(2, 3))
    keras_like.with_suffix(".onnx.data").unlink()
    refused("external weights", keras_like, task.x)


def test_every_call_sees_the_same_weights_and_the_whole_batch(task, keras_like):
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (F.conv2d, F.linear):
                seen.append((len(args[0]), args[1]))
            return function(*args, **kwargs or {})

    model, seen = assert_converted(keras_like, task.x), []
    with Watch():
        model(task.x), model(task.x)
    assert [rows for rows, _ in seen] == [12] * 4
    assert seen[0][1] is seen[2][1] and seen[1][1] is seen[3][1]


def test_scikit_learn_style(tmp_path):
    nodes = [
        ("Scaler", "x", "a", {"domain": "ai.onnx.ml", "offset": [0.5] * 4, "scale": [2.0] * 4}),
        ("Gemm", "a,w,b", "c", {"alpha": 0.5, "beta": 2.0}),
        ("Softmax", "c", "p", {}),
        ("ArgMax", "p", "label", {"axis": 1, "keepdims": 0}),
        ("ZipMap", "p", "maps", {"domain": "ai.onnx.ml", "classlabels_int64s": [0, 1, 2]}),
    ]
    entry = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, [None]),
        helper.make_value_info("maps", helper.make_sequence_type_proto(entry)),
    ]
    path = write(tmp_path / "net.onnx", nodes, [None, 4], outputs, w=noise(4, 3), b=noise(1, 3))
    x = torch.rand(5, 4)
    expected = ((x - 0.5) @ torch.tensor(noise(4, 3)) + 2 * torch.tensor(noise(1, 3))).softmax(1)
    assert torch.allclose(assert_converted(path, x)(x), expected)


UNARY = "Abs Ceil Celu Cos Elu Erf Exp Floor GlobalMaxPool HardSigmoid Identity LeakyRelu Log LogSoftmax Mish"
UNARY += " Neg Reciprocal Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh"


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        *((op, [], {}) for op in UNARY.split()),
        *((op, [noise(3, 1, 1)], {}) for op in ("Sub", "Div", "Max", "Min", "PRelu", "Sum")),
        *((op, [[-1, 1]], {"keepdims": 0}) for op in RULES if op.startswith("Reduce")),
        *(("Pad", [[0, 0, 1, 2, 0, 0, 0, 1]], {"mode": mode}) for mode in ("constant", "reflect", "edge")),
        *(("Resize", [None, None, [1, 3, 16, 9]], {"mode": mode}) for mode in ("linear", "cubic")),
        ("Resize", [None, np.float32([1, 1, 2, 2])], {}),
        ("Clip", [None, np.float32(0.5)], {}),
        ("Slice", [[-2, 1], [-99, 2**62], [3, 1], [-2, 1]], {}),
        ("Gather", [[[-1, 0]]], {"axis": 2}),
        ("Tile", [[1, 2, 1, 1]], {}),
        ("Unsqueeze", [[-1, 1]], {}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ],
)
def test_rules(task, tmp_path, op, inputs, attributes):
    names = ["" if value is None else f"c{place}" for place, value in enumerate(inputs)]
    constants = {name: value for name, value in zip(names, inputs, strict=True) if name}
    nodes = [(op, ",".join(["x", *names]), "a", attributes), ("Flatten", "a", "y", {})]
    assert_converted(write(tmp_path / "net.onnx", nodes, [1, 3, 8, 6], **constants), task.x * 0.9 + 0.1)


@pytest.mark.parametrize(("op", "cause"), [("Asinh", "Asinh"), ("Tanh", "differ")])
def test_falls_back_to_onnxruntime(tmp_path, monkeypatch, op, cause):
    monkeypatch.setitem(RULES, "Tanh", lambda x: 1.01 * x.tanh())
    x = torch.rand(5, 4)
    model, data = prepare(write(tmp_path / "net.onnx", [(op, "x", "y", {})], [2, 4]), x)
    assert cause in data.notes[0] and "no gradients" in data.notes[0]
    assert torch.allclose(model(x), getattr(x, op.lower())(), atol=1e-6)


def test_fingerprints_follow_the_weights(tmp_path):
    for load in (load_model, onnx_reference):
        paths = [
            write(
                tmp_path / f"{load.__name__}{n}.onnx",
                [("MatMul", "x,w", "y", {})],
                [1, 9],
                w=scale * noise(9, 9),
            )
            for n, scale in enumerate([1, 1, 2])
        ]
        one, same, other = (fingerprint_model(load(path)) for path in paths)
        assert one == same != other


def test_a_file_that_is_not_onnx(task, tmp_path, refused):
    (tmp_path / "net.onnx").write_text("version https://git-lfs")
    refused("Cannot load .*net.onnx", tmp_path / "net.onnx", task.x)
