import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms

import feint
from feint.cli import main
from feint.io import load_model, prepare, qualify_model_name, save_leaderboard_examples

MODEL_ZOO = """
from enum import Enum
from torch import nn

Dataset = Enum("Dataset", {"cifar_10": "cifar10", "cifar_100": "cifar100", "imagenet": "imagenet"})
Threat = Enum("Threat", {"Linf": "Linf", "L2": "L2"})
config = {"model": lambda: nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())}
model_dicts = {
    Dataset.cifar_10: {Threat.Linf: {"Unique": config, "Shared": config}, Threat.L2: {"Shared": config}},
    Dataset.cifar_100: {Threat.Linf: {"Shared": config}},
    Dataset.imagenet: {
        Threat.Linf: {name: config | {"preprocessing": name} for name in ("BicubicRes256Crop224", "Crop288", "Res224")}
    },
}
"""
UTILS = """
from pathlib import Path
import torch
from robustbench.model_zoo import Dataset, Threat, model_dicts

def load_model(model_name, model_dir="./models", dataset="cifar10", threat_model="Linf"):
    model = model_dicts[Dataset(dataset)][Threat(threat_model)][model_name]["model"]()
    model.load_state_dict(torch.load(Path(model_dir, dataset, threat_model, model_name + ".pt"), map_location="cpu"))
    return model.eval()
"""
IMAGE_NAMES = ["n02/b.png", "n00/c.png", "n02/a.png"]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """A package with the interface of robustbench, which imports a library that is not installed, as that does."""
    (lists := tmp_path / "site/robustbench/helper_files").mkdir(parents=True)
    (lists / "imagenet_test_image_ids.txt").write_text("\n".join(IMAGE_NAMES))
    (lists / "imagenet_class_to_id_map.json").write_text(json.dumps({"n00": 0, "n01": 1, "n02": 2}))
    for name, source in [
        ("__init__", "from autoattack.state import State"),
        ("model_zoo", MODEL_ZOO),
        ("utils", UTILS),
    ]:
        lists.with_name(f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    yield
    for name in ("robustbench", "robustbench.model_zoo", "robustbench.utils"):
        sys.modules.pop(name, None)


def save_legacy(net, file):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    torch.save(net.state_dict(), file, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("name", "file", "weights"),
    [
        ("Unique", "models/cifar10/Linf/Unique.pt", None),
        ("L2/Shared", "hub/robustbench/cifar10/L2/Shared.pt", None),
        ("cifar100/Shared", "zoo/cifar100/Linf/Shared.pt", "zoo"),
        ("cifar10/Linf/Shared", "own.pt", "own.pt"),
    ],
)
def test_model_by_name(task, name, file, weights):
    save_legacy(task.net, file)
    model, _ = prepare(f"robustbench:{name}", (task.x, task.y), weights=weights, device="cpu")
    assert torch.equal(model(task.x), task.net(task.x))
    assert "autoattack.state" not in sys.modules


def test_bad_names(task, refused):
    refused("cifar10/Linf/Shared or robustbench:cifar10/L2/Shared or", "robustbench:Shared", task.x)
    refused("such as Unique", "robustbench:Uniqe", task.x)
    refused("Give robustbench:cifar10/Linf/Unique", "robustbench:cifar100/Unique", task.x)
    refused("no file .*Unique.pt", "robustbench:Unique", task.x)
    refused("robustbench:imagenet:DIRECTORY", task.net, "robustbench:imagenet")


def test_missing_package(task, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", None)
    refused("pip install --no-deps robustbench", "robustbench:Unique", task.x)
    refused("pip install --no-deps robustbench", task.net, "robustbench:imagenet:val")


@pytest.mark.parametrize(
    ("data", "norm", "expected"),
    [
        ("torchvision:CIFAR10", "L2", "cifar10/L2/Shared"),
        ("robustbench:cifar100", "L2", "cifar100/Linf/Shared"),
        ("robustbench:cifar10", "L1", "Shared"),
        ("images.npz", "L2", "Shared"),
    ],
)
def test_data_and_threat_qualify_a_name(data, norm, expected):
    assert qualify_model_name("robustbench:Shared", data, norm) == f"robustbench:{expected}"


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("BicubicRes256Crop224", [transforms.Resize(256, Image.Resampling.BICUBIC), transforms.CenterCrop(224)]),
        ("Crop288", [transforms.CenterCrop(288)]),
        ("Res224", [transforms.Resize([224, 224])]),
    ],
)
def test_imagenet_samples(task, name, steps):
    save_legacy(task.net, "w.pt")
    expected = []
    for file, size in zip(IMAGE_NAMES, [(224, 224), (301, 285), (251, 343)], strict=True):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        Path("imagenet/val", file).parent.mkdir(parents=True, exist_ok=True)
        image.save(Path("imagenet/val", file))
        expected.append(transforms.Compose([*steps, transforms.ToTensor()])(image))
    _, data = prepare(load_model(f"robustbench:{name}", weights="w.pt"), "robustbench:imagenet:imagenet")
    assert data.labels.tolist() == [2, 0, 2]
    assert torch.equal(data.read(data.index), torch.stack(expected))


@pytest.fixture
def cifar10(task, monkeypatch):
    class CIFAR10(list):
        def __init__(self, root, train=True, download=False):
            assert root in ("data", str(Path.cwd() / "hub/datasets")) and not train
            super().__init__(zip(map(transforms.ToPILImage(), task.pixels), task.y.tolist(), strict=True))

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", CIFAR10)


@pytest.mark.parametrize(("options", "sample_count"), [("", None), ("--leaderboard --limit 7", 7), ("--limit 7", 0)])
def test_run_writes_the_leaderboard_tensor(task, cifar10, options, sample_count):
    save_legacy(task.net, "models/cifar10/Linf/Shared.pt")
    assert main(f"evaluate robustbench:Shared torchvision:CIFAR10 --eps 0.4 --out run {options}".split()) == 0
    assert feint.load("run").settings.model == "robustbench:cifar10/Linf/Shared" and feint.check("run").passed
    assert Path("run/robustbench.pt").exists() == (sample_count != 0)
    if sample_count != 0:
        examples = torch.load("run/robustbench.pt")
        assert (examples - task.x[:sample_count]).abs().max() <= 0.4
        assert (task.net(examples).argmax(1) != task.y[:sample_count]).all()


def test_examples_follow_the_test_set(task, cifar10):
    def attack(data, **options):
        return feint.attack(task.net, data, feint.Linf(0.4), feint.attacks.FGSM(), **options)

    for result in (attack("robustbench:cifar10:data", limit=7), attack((task.pixels[:7].movedim(1, -1), task.y[:7]))):
        save_leaderboard_examples(result, "examples.pt")
        examples = torch.load("examples.pt")
        assert (examples.dtype, examples.shape) == (torch.float32, (7, 3, 8, 6))
        assert (examples - task.x[:7]).abs().max() <= 0.4
        assert (task.net(examples).argmax(1) != task.y[:7]).all()
    with pytest.raises(feint.InputError, match="subset"):
        save_leaderboard_examples(attack((task.x, task.y), limit=7), "examples.pt")
