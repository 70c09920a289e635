"""Classifiers of 1x8x8 images in three classes. Stored fingerprints cover this code: do not edit it."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn


class Residual(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.hidden = nn.Linear(64, 6)
        self.output = nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.hidden(x.flatten(1)).relu()
        return self.scale * self.output(hidden) + hidden[:, :3]


def sequential():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.ReLU(), nn.Linear(6, 3))
    net.load_state_dict(load_file(Path(__file__).with_name("classifier.safetensors")))
    return net


def residual():
    net, layers = Residual(0.5), sequential()
    net.hidden, net.output = layers[1], layers[3]
    return net
