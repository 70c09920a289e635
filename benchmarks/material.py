"""The public models and data that the benchmarks read from a folder. docs/benchmarks.md lists their sources."""

import csv
import runpy
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import feint
from feint import io
from feint.core.norms import THREATS
from feint.core.threat import Threat


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    threat: Threat


class Normalised(nn.Module):
    """A hub model with its normalisation in front, as the peers need it."""

    def __init__(self, loaded: feint.Model) -> None:
        super().__init__()
        self.net = loaded.net.eval()
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (loaded.mean, loaded.std))

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x - self.mean) / self.std)


def model(folder: Path, name: str) -> nn.Module:
    return runpy.run_path(str(folder / "models.py"))[name]()


def samples(net: object, source: Path, first: int, count: int) -> tuple[Tensor, Tensor]:
    _, data = io.prepare(net, source, device="cpu")
    rows = np.arange(first, first + count)
    return data.read(data.index[rows]), torch.tensor(data.labels[rows])


def case(folder: Path, name: str, threat: Threat, count: int, first: int = 0) -> Case:
    net = model(folder, name)
    source = "mnist/t10k-images-idx3-ubyte.gz" if name.startswith("mnist") else "cifar10/test_first1000.npz"
    return Case(name, net, *samples(net, folder / source, first, count), threat)


def imagenet(folder: Path, threat: Threat, count: int, name: str = "resnet18", weights: Path | None = None) -> Case:
    """A ResNet on the first images of the NIPS 2017 set, which it resizes and crops as its config says."""
    loaded = io.load_model(f"timm:{name}.a1_in1k", weights=weights, device="cpu")
    return Case(name, Normalised(loaded), *samples(loaded, folder / "nips2017", 0, count), threat)


def reference(folder: Path) -> list[Case]:
    """The rows of reference.csv, in the norms that feint has."""
    with (folder / "reference.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["norm"].lower() in THREATS]
    return [
        case(
            folder,
            row["model"],
            getattr(feint, row["norm"])(float(Fraction(row["eps"]))),
            int(row["count"]),
            int(row["first"]),
        )
        for row in rows
    ]


def correct(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([net(batch).argmax(1) for batch in x.split(64)]) == y
