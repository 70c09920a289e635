"""A linear classifier of small images, whose robust accuracy has a closed form."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

EPS = 4 / 255


def net(seed: int = 0, classes: int = 2, channels: int = 1) -> nn.Module:
    weight = torch.randn(classes, channels * 36, generator=torch.Generator().manual_seed(seed))
    layer = nn.Linear(channels * 36, classes)
    layer.load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
    return nn.Sequential(nn.Flatten(), layer)


def samples(count: int = 100, model: nn.Module | None = None, channels: int = 1) -> tuple[Tensor, Tensor]:
    """8-bit images far from the bounds. The model gets every tenth one wrong."""
    x = torch.randint(64, 192, (count, channels, 6, 6), generator=torch.Generator().manual_seed(1)) / 255
    scores = (model or net())(x)
    y = scores.argmax(1)
    y[::10] = (y[::10] + 1) % scores.shape[1]
    return x, y


def robust(x: Tensor, y: Tensor, eps: float, model: nn.Module | None = None) -> np.ndarray:
    """Which samples a model of two classes keeps right within `eps` in Linf."""
    model = model or net()
    scores, weight = model(x), model[1].weight
    lead = (scores[:, 1] - scores[:, 0]) * (2 * y - 1)
    return (lead > eps * (weight[1] - weight[0]).abs().sum()).numpy()


def write(folder: Path, count: int = 100) -> None:
    """`model.py:net` and `data.npz`, for the command line."""
    (folder / "model.py").write_text("import toy\n\nnet = toy.net()\nother = toy.net(5)\n")
    x, y = samples(count)
    np.savez(folder / "data.npz", x=x.numpy(), y=y.numpy())


def write_folders(folder: Path, classes: tuple[str, str], names: list[str]) -> None:
    """Class folders with these file names first."""
    x, _ = samples(24)
    names = [*names, *(f"{row}.png" for row in range(len(names), len(x)))]
    for image, label, name in zip(x, net()(x).argmax(1), names, strict=True):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(folder / classes[label] / name)


class Noisy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = net()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x + 0.03 * torch.randn_like(x))


class Faulty(nn.Module):
    """NaN for the samples whose first pixel is bright."""

    def __init__(self) -> None:
        super().__init__()
        self.net = net()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).masked_fill(x[:, 0, 0, :1] > 0.9, torch.nan)
