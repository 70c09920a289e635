"""A batch-norm ResNet and a small transformer, trained adversarially on Fashion-MNIST.

python benchmarks/fashion.py FASHION_MNIST_FOLDER OUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from material import Case, samples
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import feint

EPS = 0.1


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(Block(16, 32), Block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.positions = nn.Parameter(0.1 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.positions).mean(1))


MODELS = {"fashion_resnet": (resnet, 1), "fashion_transformer": (Transformer, 2)}


def cases(data: Path, weights: Path, count: int = 200) -> list[Case]:
    found = []
    for name, (build, _) in MODELS.items():
        net = build().eval()
        net.load_state_dict(load_file(weights / f"{name}.safetensors"))
        found.append(Case(name, net, *samples(net, data / "t10k-images-idx3-ubyte.gz", 0, count), feint.Linf(EPS)))
    return found


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    for name, (build, epochs) in MODELS.items():
        torch.manual_seed(0)
        net = build()
        feint.train(net, data, feint.Linf(EPS), feint.training.PGD(steps=4), epochs=epochs, progress=True)
        save_file(net.state_dict(), out / f"{name}.safetensors")
