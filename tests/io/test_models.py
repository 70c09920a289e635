import json
import sys
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from feint.io import load_model, prepare

SCRIPT = """
import torch
from torch import nn
from sibling_layers import head

print("loading")

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 1, bias=False), *head())

def trained():
    net = Net()
    nn.init.dirac_(net[0].weight)
    return net

def function(x):
    return x.mean((2, 3))

def broken():
    raise KeyError("oops")

module = trained()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(SCRIPT)
    layers = "from torch import nn\ndef head(): return nn.AdaptiveAvgPool2d(1), nn.Flatten()"
    (tmp_path / "sibling_layers.py").write_text(layers)
    return tmp_path / "net.py"


@pytest.mark.parametrize("name", ["module", "trained", "function"])
def test_script(task, script, capsys, name):
    state = torch.get_rng_state()
    assert task.assert_read((task.x, task.y), f"{script}:{name}", device="cpu").notes == ()
    assert capsys.readouterr().out == ""
    assert torch.equal(torch.get_rng_state(), state)


def test_random_weights_are_pointed_out(task, script):
    assert "untrained" in prepare(f"{script}:Net", task.x)[1].notes[0]


def test_bad_specs(task, script, refused):
    refused("defines no 'other'. It has: Net, trained", f"{script}:other", task.x)
    refused("KeyError", f"{script}:broken", task.x)
    refused("net.py:name", script, task.x)
    refused("no file", "absent.py:net", task.x)
    refused("ONNX", "model.pkl", task.x)
    refused("timm:NAME", "resnet", task.x)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("file", ["w.safetensors", "w.pt", "nested.ckpt"])
def test_weights(task, script, prefix, file):
    path, state = script.with_name(file), {prefix + k: v for k, v in task.net.state_dict().items()}
    if file == "nested.ckpt":
        state = {
            "best": np.float64(0.9),
            "args": Namespace(rate=0.1),
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
            "state_dict": state,
        }
    (save_file if file == "w.safetensors" else torch.save)(state, path)
    task.assert_read((task.x, task.y), f"{script}:Net", weights=path, device="cpu")


def test_weights_go_into_a_copy(task, tmp_path):
    torch.save({"0.weight": torch.zeros(3, 3, 1, 1)}, tmp_path / "w.pt")
    assert load_model(task.net, weights=tmp_path / "w.pt").net[0].weight.sum() == 0
    assert task.net[0].weight.sum() == 3


def test_bad_weights(task, tmp_path, refused):
    class RunsCode:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    good, path = task.net.state_dict(), tmp_path / "w.pt"
    for content, pattern in [
        ({"conv.weight": torch.zeros(3)}, r"lacks 1 \(0.weight\)"),
        (good | {"1.bias": torch.zeros(3)}, r"has 1 \(1.bias\)"),
        ({"0.weight": torch.zeros(3)}, "size mismatch"),
        ({"student": good, "teacher": {"0.weight": -good["0.weight"]}}, "each of"),
        (task.net, "state_dict"),
        (RunsCode(), "could run code"),
    ]:
        torch.save(content, path)
        refused(pattern, task.net, task.x, weights=path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:100])
    refused("Cannot read weights", task.net, task.x, weights=path)


@pytest.fixture
def photo(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((331, 270))
    (tmp_path / "photos").mkdir()
    image.save(tmp_path / "photos/a.png")
    return image


def assert_like_publisher(spec, tmp_path, photo, expected, **options):
    """The file, and its pixels as an array of another size, must score as in the publisher's code."""
    slack = 0.02 * float(expected.std())
    for given in (tmp_path / "photos", np.asarray(photo)[None]):
        model, data = prepare(spec, given, device="cpu", **options)
        x = data.read(data.index).requires_grad_()
        scores = model(x)
        assert torch.allclose(scores, expected, atol=slack)
        assert torch.autograd.grad(scores[0, 0], x)[0].any()
    assert data.as_given(x).shape == (1, 270, 331, 3)
    return data


def test_timm(tmp_path, photo):
    net = timm.create_model("test_resnet.r160_in1k").eval()
    save_file(net.state_dict(), weights := tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    expected, spec = net(transform(photo)[None]).detach(), "timm:test_resnet.r160_in1k"
    data = assert_like_publisher(spec, tmp_path, photo, expected, weights=weights)
    assert data.class_names[1].startswith("goldfish")
    assert_like_publisher(spec, tmp_path, photo, expected, weights=weights, bounds=(-1, 1))


def test_torchvision(tmp_path, photo, refused):
    torch.manual_seed(0)  # the network ends in a ReLU, which some random weights leave off for class 0
    net = torchvision.models.squeezenet1_1().eval()
    torch.save(net.state_dict(), weights := tmp_path / "w.pt")
    expected = net(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(photo)[None]).detach()
    assert_like_publisher("torchvision:squeezenet1_1", tmp_path, photo, expected, weights=weights)
    refused("no image classifier", "torchvision:absent", tmp_path / "photos")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "ConvNextImageProcessor",
            {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "image_std": [0.1, 0.2, 0.3]},
        ),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}, "do_normalize": False}),
        (
            "MobileViTImageProcessor",
            {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}},
        ),
    ],
)
def test_hugging_face(tmp_path, photo, kind, settings):
    torch.manual_seed(0)
    names = dict(enumerate("abcde"))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=names)
    net, processor = (
        transformers.ResNetForImageClassification(config).eval(),
        getattr(transformers, kind)(**settings),
    )
    for part in (net, processor):
        part.save_pretrained(tmp_path / "hub")
    expected = net(**processor(photo, return_tensors="pt")).logits.detach()
    assert assert_like_publisher(f"hf:{tmp_path / 'hub'}", tmp_path, photo, expected).class_names == list("abcde")


def test_hugging_face_refusals(task, tmp_path, refused):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path)
    refused("no weights for classifier", f"hf:{tmp_path}", task.x)
    remote = {"model_type": "resnet", "auto_map": {"AutoModelForImageClassification": "code.Net"}}
    (tmp_path / "config.json").write_text(json.dumps(remote))
    refused("(?s)needs code.*ONNX", f"hf:{tmp_path}", task.x)


def test_missing_extra(task, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    refused("pip install timm$", "timm:resnet18", task.x)


def test_a_layer_called_module_is_not_taken_for_a_prefix(task, tmp_path, refused):
    net = nn.Linear(2, 2)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    net.module = nn.Linear(2, 2)
    refused("lacks 2", net, task.x, weights=tmp_path / "w.pt")
