import gzip
import io
import struct
import sys
import zipfile
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from feint.evaluation.spread.packing import pack_with_code, unpack
from feint.io import load_model, prepare

X = torch.rand(8, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
SCRIPT = """
import sys
from pathlib import Path
from torch import nn

sys.path.append(str(Path(__file__).parent / "extra"))
import layers
from blocks.scale import scale

class Net(nn.Module):
    def forward(self, x):
        return scale(x) * layers.FACTOR

def forward_lazily(x: OnlyForTypeCheckers):
    import late
    return late.get_factor() * x
"""


def write_project(directory, factor):
    sources = {
        "model.py": SCRIPT,
        "layers.py": f"FACTOR = {factor}",
        "blocks/scale.py": "from .constants import FACTOR\ndef scale(x): return FACTOR * x",
        "blocks/constants.py": f"FACTOR = {factor}",
        "extra/late.py": "def get_factor():\n    from layers import FACTOR\n    return FACTOR",
    }
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    return directory / "model.py"


@pytest.mark.parametrize("host_has_module", [False, True])
def test_each_script_gets_its_own_siblings(tmp_path, monkeypatch, host_has_module):
    if host_has_module:
        monkeypatch.setitem(sys.modules, "layers", ModuleType("layers"))
    modules, path, finders = dict(sys.modules), list(sys.path), list(sys.meta_path)
    scripts = {factor: write_project(tmp_path / str(factor), factor) for factor in (2, 3)}
    nets = {factor: load_model(f"{script}:Net").net for factor, script in scripts.items()}
    functions = {factor: load_model(f"{script}:forward_lazily").net for factor, script in scripts.items()}
    for factor in (2, 3, 2):
        assert torch.equal(functions[factor](X), factor * X)
        assert torch.equal(nets[factor](X), factor * X * factor)
    assert (dict(sys.modules), sys.path, sys.meta_path) == (modules, path, finders)
    assert torch.equal(unpack(pack_with_code(nets[3]))(X), 3 * X * 3)


def test_failed_script_leaves_no_modules(tmp_path, refused):
    script, path = write_project(tmp_path, 2), list(sys.path)
    script.write_text("import layers\nraise KeyError")
    refused("KeyError", f"{script}:Net", X)
    assert "layers" not in sys.modules
    assert sys.path == path


def test_two_inputs(refused):
    for data in (((X, X), Y), (X, X, Y), list(zip(zip(X, X[:, :1], strict=True), Y, strict=True))):
        refused(r"(?s)2 inputs \(input1, input2\).*concatenate", nn.Bilinear(3, 3, 3), data)
    refused("several inputs.*concatenate", lambda pair: pair[0] + pair[1], ((X, X[:, :1]), Y))


@pytest.mark.parametrize("bounds", [None, (0, 99)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_tokens(refused, bounds, dtype):
    net = nn.Sequential(nn.Embedding(100, 2), nn.Flatten())
    refused("(?s)integer tokens.*embeddings", net, ((X * 99).to(dtype), Y), bounds=bounds)


def test_raw_detector_head(refused):
    refused("For a detector, decode", lambda x: x[:, None].expand(-1, 6, -1), X)


class Recurrent(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.voltage, self.memory = update, 0, {}
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.update(self, x)


def accumulate_attribute(net, x):
    net.voltage = 0.5 * net.voltage + x
    return net.voltage


def subtract_previous(net, x):
    previous, net.memory["x"] = net.memory.get("x", 0), x
    return x - previous


@pytest.mark.parametrize("update", [accumulate_attribute, subtract_previous, lambda net, x: net.total.add_(x[0]) + x])
def test_state_between_calls_is_refused_and_undone(refused, update):
    net = Recurrent(update)
    for model in (net, lambda x: net(x)):
        refused("keeps state", model, (X, Y))
        assert (net.voltage, net.memory, net.total.tolist()) == (0, {}, [0, 0, 0])


def test_caches_and_private_generators_are_no_state():
    generator = torch.Generator()

    def add_noise(net, x):
        net.noise = 1e-3 * torch.rand(x.shape, generator=generator)
        return x + net.noise

    for update in (lambda net, x: net.memory.setdefault("scale", torch.ones(3)) * x, add_noise):
        assert torch.equal(prepare(Recurrent(update), (X, Y))[0](X).argmax(1), Y)


def make_npy(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue() + bytes(24)


def make_npz(content, compression):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        archive.writestr("x.npy", content)
    return stream.getvalue()


IDX = struct.pack(">4B2I", 0, 0, 8, 2, 2**31, 3) + bytes(24)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.npy", make_npy((10**12, 3))),
        ("empty_rows.npy", make_npy((10**12, 0))),
        ("negative.npy", make_npy((-1, 3))),
        ("unclosed.npy", make_npy((8, 3)).replace(b"}", b" ")),
        ("stored.npz", make_npz(make_npy((10**12, 3)), zipfile.ZIP_STORED)),
        ("deflated.npz", make_npz(make_npy((10**12, 3)), zipfile.ZIP_DEFLATED)),
        ("images-idx2-ubyte", IDX),
        ("images-idx2-ubyte.gz", gzip.compress(IDX)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_header_that_declares_more_than_the_file_holds(tmp_path, refused, name, content):
    (tmp_path / name).write_bytes(content)
    refused(f"Cannot read .*{name}", nn.Identity(), tmp_path / name)
