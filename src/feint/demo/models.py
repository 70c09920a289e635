"""The demo's models and digits."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint.core.seeding import seeded

ASSETS = Path(__file__).parent / "assets"
EPS = 0.2
"""The Linf budget that the robust and the certified model were trained for."""


def digits(split: Literal["train", "test"] = "test") -> tuple[Tensor, Tensor]:
    """4,000 training or 1,000 test digits, shaped (N, 1, 28, 28) in [0, 1], and their labels."""
    with np.load(ASSETS / f"digits-{split}.npz") as arrays:
        return torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"]).long()


def network(hidden: int = 96) -> nn.Module:
    """The architecture of the models, untrained."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )


def plain_model() -> nn.Module:
    """Trained on clean digits."""
    return _trained("plain")


def robust_model() -> nn.Module:
    """Trained on PGD's examples at Linf `EPS`."""
    return _trained("robust")


def certified_model() -> nn.Module:
    """Trained on interval bounds at Linf `EPS`, with half as wide a hidden layer."""
    return _trained("certified")


def _trained(name: str) -> nn.Module:
    weights = load_file(ASSETS / f"{name}.safetensors")
    with seeded():
        net = network(len(weights["5.bias"]))
    net.load_state_dict(weights, assign=True)
    return net.eval()
