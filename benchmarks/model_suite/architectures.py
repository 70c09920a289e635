"""The architectures of the suite. Each maps NCHW inputs in [0, 1] to logits."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[], nn.Module]
FEATURE_COUNT = 128


class Normalize(nn.Module):
    def __init__(self, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.25,)) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class CosineHead(nn.Linear):
    """Logits on a hypersphere (Pang et al. 2020)."""

    def forward(self, features: Tensor) -> Tensor:
        return 15 * functional.linear(functional.normalize(features), functional.normalize(self.weight))


class DistanceHead(nn.Linear):
    """Radial basis functions of the features, which are flat far from every class center."""

    def forward(self, features: Tensor) -> Tensor:
        squared_distances = (features[:, None] - 8 * self.weight).square().mean(2)
        return 10 * (-squared_distances).exp()


class TinyLogitHead(nn.Linear):
    """Trained as usual, and deployed with logits that differ by about 1e-4."""

    def forward(self, features: Tensor) -> Tensor:
        logits = super().forward(features)
        return logits if self.training else 1e-4 * logits + 0.01


class WinnersTakeAll(nn.Module):
    """Keeps the largest quarter of the channels at each position, which is discontinuous (Xiao et al. 2020)."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x >= x.topk(x.shape[1] // 4, dim=1).values[:, -1:])


def build_cnn(
    activation: Activation = nn.ReLU, head: type[nn.Linear] = nn.Linear, class_count: int = 10, channels: int = 3
) -> nn.Sequential:
    layers: list[nn.Module] = [Normalize()]
    for inputs, outputs in pairwise((channels, 16, 32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), activation()]
    layers += [nn.Flatten(), nn.Linear(64 * 16, FEATURE_COUNT), nn.BatchNorm1d(FEATURE_COUNT), activation()]
    return nn.Sequential(*layers, head(FEATURE_COUNT, class_count))


class Transformer(nn.Module):
    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Sequential(Normalize(), nn.Conv2d(3, width, 8, 8), nn.Flatten(2))
        self.position = nn.Parameter(0.02 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 3, 2 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(x).mT + self.position).mean(1))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*projection[: 2 * (stride - 1)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def build_resnet20() -> nn.Sequential:
    stem = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = [BasicBlock(*widths) for widths in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class ProbabilityEnsemble(nn.ModuleList):
    """The logarithm of the members' mean probability."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x).softmax(1) for member in self]).mean(0).clamp_min(1e-40).log()


def build_plain_network(
    convolutions: Sequence[tuple[int, ...]], widths: Sequence[int], activation: Activation = nn.ReLU, pool: bool = False
) -> nn.Sequential:
    """`convolutions` holds the arguments of each `Conv2d`, and `widths` the sizes of the dense layers."""
    layers: list[nn.Module] = []
    for arguments in convolutions:
        layers += [nn.Conv2d(*arguments), activation(), *([nn.MaxPool2d(2)] if pool else [])]
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])
