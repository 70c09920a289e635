"""The untrained models. Commands load this file, so it imports nothing but PyTorch."""

import torch
from torch import Tensor, nn


def convnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 24, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(24 * 7 * 7, 80), nn.ReLU(), nn.Linear(80, 10)),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return (x + self.body(x)).relu()


def resnet() -> nn.Module:
    return nn.Sequential(Residual(1, 16), Residual(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def photonet() -> nn.Module:
    """For colour images of 224 by 224, with the same weights at every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 16, 4, 4), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * 7 * 7, 10)),
        ).eval()


def segmenter() -> nn.Module:
    """Class 0 is the background."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 5, 1, 4, 2), nn.ReLU(), nn.Conv2d(32, 11, 1), nn.Upsample(scale_factor=4, mode="bilinear")),
    )


def policy() -> nn.Module:
    """For CartPole."""
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
