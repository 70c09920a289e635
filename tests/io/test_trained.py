"""A folder from `feint train` as a model, and the data that training reads."""

import gzip
import json
import shutil
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import feint
from feint import io
from feint.io.source import DRAW

SCRIPT = """
import torch
import torch.nn.functional as F
from torch import nn
import trained_neighbour

SCALE = 2.0
open("here.txt").close()  # fails from any other folder

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 2)
        self.again, self.act = self.conv, F.gelu
        self.register_buffer("offset", torch.tensor([0.25]), persistent=False)

    def forward(self, x):
        x = self.act(self.norm(self.again(x - self.offset)))
        return self.head(trained_neighbour.halve(x * SCALE).view(len(x), -1))
"""


def images():
    x = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return x, (x.mean((1, 2, 3)) > 0.5).long()


def train(model, out, method="plain", **options):
    return feint.train(model, images(), method=method, epochs=1, out=out, **options)


def answers(model):
    bound = io.load_model(model).bind(images()[0])
    with bound.borrowed():
        return bound(images()[0])


@pytest.mark.parametrize("method", ["plain", "ensemble", "filterencoding"])
def test_the_folder_needs_neither_its_place_nor_the_script(method, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "net.py").write_text(SCRIPT)
    (project / "trained_neighbour.py").write_text("TWO = 2\ndef halve(x):\n    return x / TWO\n")
    (project / "here.txt").touch()
    monkeypatch.chdir(project)
    trained = train("net.py:Net", "run", method, mean=0.5, std=0.2)
    monkeypatch.chdir(tmp_path)
    shutil.move(project / "run", "moved")
    shutil.rmtree(project)
    assert answers("moved").equal(answers(trained.model))
    trained.net.load_state_dict(load_file("moved/model.safetensors"))
    train("moved", "further")
    assert not answers("further").equal(answers("moved"))


def test_a_model_that_cannot_be_stored_falls_back_on_its_script(tmp_path):
    script = "from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))\n"
    (tmp_path / "net.py").write_text(script + "net.register_forward_hook(lambda _, x, y: 2 * y)\n")
    named = train(f"{tmp_path}/net.py:net", tmp_path / "named")
    assert "needs" in named.notes[-1] and answers(tmp_path / "named").equal(answers(named.model))
    assert "is no MODEL" in train(named.net, tmp_path / "given").notes[-1]
    with pytest.raises(feint.InputError, match="--weights"):
        io.load_model(tmp_path / "given")


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(feint.InputError, match="not written by feint train"):
        io.load_model(tmp_path)
    train(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), tmp_path)
    manifest = json.loads((tmp_path / "training.json").read_text())
    (tmp_path / "training.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(feint.InputError, match="Upgrade"):
        io.load_model(tmp_path)


def test_training_takes_the_training_split_and_reads_it_in_any_order(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 4, 4), dtype=np.uint8)
    for split, count in (("train", 300), ("t10k", 5)):
        content = b"\0\0\x08\x03" + struct.pack(">3I", count, 4, 4) + pixels[:count].tobytes()
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    assert len(io.prepare(net, tmp_path)[1]) == 5
    data = io.prepare(net, tmp_path, train=True)[1]
    for rows in np.random.default_rng(0).permutation(300).reshape(-1, 3):
        assert ((data.read(rows)[:, 0] * 255).round().numpy() == pixels[rows]).all()


def test_each_draw_of_a_random_transform_is_another():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, position):
            return torch.rand(3), 0

    data = io.prepare(nn.Linear(3, 2), Noise())[1]
    first, token = data.read(data.index), DRAW.set(1)
    second = data.read(data.index)
    DRAW.reset(token)
    assert data.read(data.index).equal(first) and not torch.isin(second, first).any()
