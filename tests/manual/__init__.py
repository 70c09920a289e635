"""The small files that the manual's examples name.

A module here that has a page's name may define `prepare()`, which writes that page's own files to the current folder,
and `check(names)`, which asserts on the variables that its Python blocks leave.
"""

import shutil
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from feint import demo

ROOT = Path(__file__).parents[2]
CLASSES = ("cat", "dog", "toaster", "zebra")
_MODEL = """\
from pathlib import Path

from safetensors.torch import load_file
from torch import nn


def net():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 4))
    layers.load_state_dict(load_file(Path(__file__).with_name("net.safetensors")))
    return layers
"""


def write_common(folder):
    """A classifier of 1x16x16 images, with data in several forms. It holds at Linf 2/255, and falls at 8/255."""
    y = torch.arange(220) % len(CLASSES)
    patterns = torch.rand(len(CLASSES), 1, 16, 16)
    pixels = (255 * (0.4 + 0.08 * patterns[y] + 0.05 * torch.rand(len(y), 1, 16, 16))).byte()
    net = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch.no_grad():  # each class has a hidden unit that matches its pattern
        net[1].weight[:4] = 0.3 * (patterns - patterns.mean((1, 2, 3), keepdim=True)).flatten(1)
        net[1].weight[4:] *= 0.1
        net[3].weight[:, :4] = 10 * torch.eye(4)
    (folder / "model.py").write_text(_MODEL)
    save_file(net.state_dict(), folder / "net.safetensors")
    write_onnx(folder / "net.onnx", net[1], net[3], (1, 16, 16))
    for name, rows in {"test": slice(8), "data": slice(20), "train": slice(20, None)}.items():
        np.savez(folder / f"{name}.npz", x=pixels[rows].numpy(), y=y[rows].numpy())
    for row in range(16):
        (folder / "photos" / CLASSES[y[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row, 0].numpy()).save(folder / "photos" / CLASSES[y[row]] / f"{row}.png")


def write_onnx(path, first, last, shape):
    """Two linear layers with a ReLU between them. PyTorch's exporter would take seconds."""
    weights = {"a": first.weight, "b": first.bias, "c": last.weight, "d": last.bias}
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("Gemm", ["flat", "a", "b"], ["sums"], transB=1),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "c", "d"], ["y"], transB=1),
        ],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", *shape])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", last.out_features])],
        [numpy_helper.from_array(value.detach().numpy(), name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def write_checkout(digits):
    """The demo's files and the examples where a checkout has them, with only this many test digits."""
    shutil.copytree(demo.ASSETS.parent, "src/feint/demo")
    shutil.copytree(ROOT / "examples", "examples")
    x, y = (part[:digits] for part in demo.digits())
    np.savez("src/feint/demo/assets/digits-test.npz", x=(x * 255).round().byte().numpy(), y=y.numpy())
