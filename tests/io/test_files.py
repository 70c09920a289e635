import gzip
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from feint.io import fingerprint_data, prepare, source


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("keys", [("x", "y"), ("images", "labels"), ("X_test", "y_test"), ("arr_0", "arr_1")])
def test_npz(task, tmp_path, save, keys):
    save(tmp_path / "d.npz", **dict(zip(keys, (task.pixels.numpy(), task.y.numpy()), strict=True)))
    data = task.assert_read(tmp_path / "d.npz", limit=7)
    assert torch.equal(data.read(np.array([9, 2, 9, 3])), task.x[[9, 2, 9, 3]])


def test_npz_prefers_the_test_split(task, tmp_path):
    x, y = np.asfortranarray(task.x.numpy()), task.y.numpy()
    np.savez(tmp_path / "d.npz", x_train=x * 0, y_train=y * 0, x_test=x, y_test=y)
    assert "x_test and y_test" in task.assert_read(tmp_path / "d.npz").notes[0]


def test_npy_with_labels_beside_it(task, tmp_path):
    np.save(tmp_path / "x_test.npy", task.x.numpy())
    assert prepare(task.net, tmp_path / "x_test.npy")[1].labels is None
    np.save(tmp_path / "y_test.npy", task.y.numpy())
    task.assert_read(str(tmp_path / "x_test.npy"))


def test_bad_numpy_files(task, tmp_path, refused):
    path = tmp_path / "d.npz"
    np.savez(path, x=np.array([{}, {}]), y=[0, 1])
    refused("pickled", task.net, path)
    np.savez(path, x=task.x.numpy(), truth=task.y.numpy())
    refused("Name them x and y", task.net, path)
    path.write_bytes(path.read_bytes()[:500])
    refused("Cannot read .*d.npz", task.net, path)
    np.save(tmp_path / "x.npy", task.x.numpy())
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-10])
    refused("x.npy .*row 11", task.net, tmp_path / "x.npy")
    refused("no file or folder", task.net, tmp_path / "absent.npz")


def test_archives_past_the_limit(task, tmp_path, refused, monkeypatch):
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)))
    refused("limit of 8 GiB", task.net, tmp_path)
    np.savez_compressed(tmp_path / "d.npz", x=task.x.numpy())
    monkeypatch.setattr(source, "MAX_UNPACKED", 1000)
    refused("d.npz unpacks to more than", task.net, tmp_path / "d.npz")


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx(task, tmp_path, refused, ending):
    pixels = task.pixels[:, 0].numpy()
    write_idx(tmp_path / f"t10k-images-idx3-ubyte{ending}", pixels)
    write_idx(tmp_path / f"t10k-labels-idx1-ubyte{ending}", task.y.numpy().astype(np.uint8))
    write_idx(tmp_path / f"train-images-idx3-ubyte{ending}", pixels * 0)
    net = nn.Sequential(nn.Conv2d(1, 3, (8, 6)), nn.Flatten())
    for path in (tmp_path, tmp_path / f"t10k-images-idx3-ubyte{ending}"):
        _, data = prepare(net, path)
        assert torch.equal(data.read(data.index), task.x[:, :1])
        assert data.labels.tolist() == task.y.tolist()
    refused("holds labels", net, tmp_path / f"t10k-labels-idx1-ubyte{ending}")
    path.write_bytes(path.read_bytes()[:-20])
    refused("Cannot read .*t10k-images", net, path)


def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for count in (600, 6000):
        np.savez_compressed(tmp_path / "d.npz", x=np.zeros((count, 4096), np.uint8), y=np.zeros(count, int))
        tracemalloc.start()
        fingerprint_data(prepare(nn.Linear(4096, 2), tmp_path / "d.npz")[1])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
