import copy
import io
import os
import pickle
import struct
import tracemalloc
import zipfile
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn

from feint.core.errors import InputError
from feint.io import load_model
from feint.io.models.checkpoint import load_checkpoint

FORMATS = pytest.mark.parametrize("use_zip", [False, True], ids=["legacy", "zip"])
LEGACY_HEADER = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))


def make_net(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def make_state(seed, prefix=""):
    return {prefix + key: value for key, value in make_net(seed).state_dict().items()}


def serialize(content, use_zip=True, **options):
    torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=use_zip, **options)
    return buffer.getvalue()


@pytest.fixture
def load_state(tmp_path):
    def load(content, **options):
        (tmp_path / "w.pt").write_bytes(content if isinstance(content, bytes) else serialize(content))
        return dict(load_model(make_net(99), weights=tmp_path / "w.pt", **options).net.state_dict())

    return load


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@FORMATS
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_training_state_beside_the_weights_is_skipped(load_state, use_zip, protocol):
    net = make_net(0)
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    sum(parameter.sum() for parameter in net.parameters()).backward()
    optimizer.step()
    content = {
        "state_dict": nn.DataParallel(net).state_dict(keep_vars=True),
        "optimizer": optimizer.state_dict(),
        "args": Namespace(root=Path("data"), device=torch.device("cpu"), activation=nn.ReLU(), tags={"a"}),
        "history": [np.float32(0.5), np.arange(3), Counter([1]), defaultdict(list, a=[1]), {(1, 2): b"x"}],
    }
    content["cycle"] = content
    assert_equal(load_state(serialize(content, use_zip, pickle_protocol=protocol)), make_state(0))


def test_python_2_pickle_with_a_cuda_storage_view(tmp_path):
    def string(text):
        return b"U" + bytes([len(text)]) + text

    view = b"(" + string(b"8") + b"K\x01K\x05t"
    storage = b"(" + string(b"storage") + b"ctorch.cuda\nFloatStorage\n" + string(b"7") + string(b"cuda:3")
    tensor = (
        b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"\x8a\x01\x06" + view + b"tQK\x01(K\x02K\x02t(K\x01K\x02ttR"
    )
    pairs = b"](](" + string(b"module.weight") + tensor + b"e](" + string(b"note") + string(b"\xff") + b"ee"
    content = b"\x80\x02ccollections\nOrderedDict\n" + pairs + b"\x85R."
    keys = b"\x80\x02]" + string(b"7") + b"a."
    (tmp_path / "w.pth").write_bytes(LEGACY_HEADER + content + keys + struct.pack("<q6f", 6, *range(6)))
    net = load_model(nn.Linear(2, 2, bias=False), weights=tmp_path / "w.pth").net
    assert net.weight.tolist() == [[2, 4], [3, 5]]


@FORMATS
def test_dtypes_views_and_layouts(tmp_path, use_zip):
    base = torch.arange(24.0).view(2, 3, 4)
    dtypes = [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64]
    expected = [base.to(dtype) for dtype in dtypes]
    expected += [base[1, :, 1::2].T, base[0, 0, 1], base[:0], base[0, 0].expand(3, 4), base.to_sparse()]
    expected += [base.to(torch.uint16)] if use_zip else []
    (tmp_path / "w.pt").write_bytes(serialize(expected, use_zip))
    assert_equal(load_checkpoint(tmp_path / "w.pt"), expected)


def test_file_without_checksums(load_state):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert_equal(load_state(make_state(0)), make_state(0))


@FORMATS
def test_no_code_runs(load_state, tmp_path, use_zip):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    marker = tmp_path / "marker"
    for call in (Call(os.mkdir, (str(marker),)), Call(exec, (f"open({str(marker)!r}, 'w')",))):
        with pytest.raises(InputError, match="could run code"):
            load_state(serialize({"model": make_state(0), "extra": call}, use_zip))
    content = {"model": make_state(0), "extra": Call(Path.touch, (marker,))}
    assert_equal(load_state(serialize(content, use_zip)), make_state(0))
    assert not marker.exists()


def make_oversized_zip():
    source, buffer = zipfile.ZipFile(io.BytesIO(serialize(make_state(0)))), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b"K\x0ct", b"\x8a\x06\0\0\0\0\0\x01t"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"", "Cannot read"),
        (b"<!DOCTYPE html><title>Quota exceeded", "DOCTYPE"),
        (serialize(make_state(0), False)[:-3], "more than the file holds"),
        (make_oversized_zip(), "more than the file holds"),
        (serialize(make_state(0) | {"0.bias": torch.zeros(1).expand(2**40)}), "size mismatch"),
        (LEGACY_HEADER + b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "Cannot read"),
        (LEGACY_HEADER + b"Nr\xff\xff\xff\x7f.].", "no state dict"),
        (LEGACY_HEADER + b"})" + b"q\x00h\x00\x86" * 200 + b"Ns.].", "no state dict"),
        (LEGACY_HEADER + b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R.].", "no state dict"),
    ],
    ids=["empty", "html", "truncated", "storage", "expanded", "bytes", "memo", "nested_key", "bytearray"],
)
def test_malformed_files_are_refused_in_little_memory(load_state, content, pattern):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=pattern):
            load_state(content)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@FORMATS
def test_corruption_raises_only_input_errors(load_state, use_zip):
    original = serialize({"model": make_state(0)}, use_zip)

    @settings(derandomize=True, max_examples=100, deadline=None, database=None)
    @given(st.integers(0, len(original) - 1), st.binary(min_size=1, max_size=3))
    def check_corruption(offset, replacement):
        try:
            actual = load_state(original[:offset] + replacement + original[offset + len(replacement) :])
        except InputError:
            return
        if use_zip:  # only this format has checksums
            assert_equal(actual, make_state(0))

    check_corruption()


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ({"model": make_state(0), "ema": make_state(1)}, ["model", "ema"]),
        ({"state_dict": make_state(0, "net.") | make_state(1, "ema.module.")}, ["state_dict.net", "ema"]),
        ({"members": [make_state(0), make_state(1)]}, ["members.0", "members.1"]),
        (make_state(0) | make_state(1, "teacher."), ["", "teacher"]),
    ],
)
def test_several_state_dicts_need_weights_key(load_state, content, keys):
    with pytest.raises(InputError, match=f"{keys[1]}'.*weights_key"):
        load_state(content)
    for seed, key in enumerate(keys):
        assert_equal(load_state(content, weights_key=key), make_state(seed))
    with pytest.raises(InputError, match="weights_key='absent'"):
        load_state(content, weights_key="absent")


def test_equal_state_dicts_are_unambiguous(load_state):
    assert_equal(load_state({"best": make_state(0), "last": make_state(0)}), make_state(0))


@pytest.mark.parametrize("prefix", ["", "model.backbone."])
def test_lightning_loss_buffers_are_skipped(load_state, prefix):
    state = make_state(0, prefix) | {"criterion.weight": torch.ones(2), "loss_fn.pos_weight": torch.ones(1)}
    assert_equal(load_state({"state_dict": state, "hyper_parameters": {"root": Path("data")}}), make_state(0))


def test_layers_beside_the_prefix_are_not_dropped_silently(load_state):
    state = make_state(0, "model.") | {"normalizer.mean": torch.ones(3)}
    with pytest.raises(InputError, match=r"(?s)normalizer\.mean.*weights_key='model'"):
        load_state(state)
    assert_equal(load_state(state, weights_key="model"), make_state(0))


def test_weights_key_needs_weights():
    with pytest.raises(InputError, match="weights_key='ema'"):
        load_model(make_net(0), weights_key="ema")


def test_tied_weights_in_safetensors(tmp_path):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    blank = copy.deepcopy(net)
    nn.init.zeros_(blank[0].weight)
    save_model(net, tmp_path / "w.safetensors")
    assert_equal(load_model(blank, weights=tmp_path / "w.safetensors").net.state_dict(), net.state_dict())
