"""Small random networks that between them use every rule, and samples of a region."""

import warnings
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from feint.core.seeding import seeded
from feint.proofs import Ball

SHAPE = (2, 6, 6)


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x.relu()

    @staticmethod
    def backward(ctx, outer):
        return 0 * outer


def _norm(kind, channels):
    layer = kind(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        tensor.data.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def _in_place(x, conv):
    y = conv(x)
    alias = y[:, :2]
    y.relu_()
    alias[..., 1:3] -= x[..., :2]
    y[:, 3] = 0.5
    buffer = torch.ones_like(y)
    buffer[:, 1:] += y[:, :3]
    return buffer.mul_(-2) + y


def _hooked():
    layer = nn.Conv2d(4, 4, 1)
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].relu() * 3)
    layer.register_forward_hook(lambda module, inputs, output: 1 - output)
    # A statistic that nothing reads does no harm.
    layer.register_forward_hook(lambda module, inputs, output: setattr(module, "size", output.square().mean()))
    return layer


def _conv():
    return nn.Conv2d(4, 4, 3, padding=1)


MIDDLES = {
    "relu": nn.ReLU,
    "leaky": lambda: nn.LeakyReLU(0.2, inplace=True),
    "prelu": lambda: nn.PReLU(4, init=-0.5),
    "relu6": lambda: Lambda(lambda x: F.relu6(20 * x) / 5),
    "hardtanh": lambda: nn.Hardtanh(-0.2, 0.1),
    "hardsigmoid": lambda: Lambda(lambda x: F.hardsigmoid(10 * x)),
    "threshold": lambda: nn.Threshold(0.1, 0.1),
    "clamp": lambda: Lambda(lambda x: x.clamp(-1e30, 0.2).clamp_min(-0.1) + x.clamp(max=torch.linspace(-1, 1, 6))),
    "abs": lambda: Lambda(torch.abs),
    "extremes": lambda: Lambda(lambda x: torch.cat([x[:, :2].maximum(x[:, 2:]), torch.min(x[:, :2], x[:, 2:])], 1)),
    "sigmoid": lambda: Lambda(lambda x: (8 * x).sigmoid()),
    "tanh": lambda: Lambda(lambda x: (5 * x).tanh()),
    "elu": lambda: Lambda(lambda x: F.selu(4 * x) + F.celu(x, 0.3)),
    "softplus": lambda: nn.Softplus(4),
    "batch norm": lambda: nn.Sequential(_norm(nn.BatchNorm2d, 4), nn.ReLU(), nn.Dropout()),
    "residual": lambda: Lambda(lambda x, a, b: (b(a(x).relu()) + x).relu(), _conv(), _conv()),
    "concatenation": lambda: Lambda(lambda x, a: torch.cat([x, a(x.relu()), torch.ones_like(x)], 1).relu(), _conv()),
    "strided": lambda: nn.Sequential(nn.ReLU(), nn.Conv2d(4, 4, (3, 2), 2, (1, 0)), nn.ReLU()),
    "grouped": lambda: nn.Sequential(nn.ReLU(), nn.Conv2d(4, 4, 3, 1, 2, 2, groups=2, padding_mode="reflect")),
    "transposed": lambda: nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.ReLU()),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2), nn.MaxPool1d(2), nn.AvgPool1d(2)),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2), nn.MaxPool3d(2), nn.ReLU()),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "padded max pool": lambda: Lambda(lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2)),
    "adaptive max": lambda: Lambda(lambda x: F.adaptive_max_pool2d(x, 4).amax(2)),
    "average": lambda: nn.Sequential(nn.ReLU(), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.ReLU()),
    "adaptive average": lambda: nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.AdaptiveAvgPool2d(1)),
    "sums": lambda: Lambda(lambda x: (x - x.mean((2, 3), keepdim=True)).relu().sum(1)),
    "resize": lambda: nn.Sequential(nn.Upsample(8, mode="bilinear"), nn.ReLU(), nn.Upsample(scale_factor=1.5)),
    "moves": lambda: Lambda(
        lambda x: F.pad(x.flip(2).roll(1, 3)[:, [2, 0, 0]].permute(0, 3, 1, 2), (1, 0), value=2).relu()
    ),
    "products": lambda: Lambda(lambda x, a: (a.weight.T @ a(x).relu().mT).relu() @ a.weight[0], nn.Linear(6, 5)),
    "in place": lambda: Lambda(lambda x, conv: _in_place(x[:, :2], conv), nn.Conv2d(2, 4, 1)),
    "hooks": _hooked,
    "custom gradient": lambda: Lambda(Doubled.apply),
    "inference mode": lambda: Lambda(torch.inference_mode()(lambda x, conv: conv(x).relu()), _conv()),
    "casts": lambda: Lambda(lambda x: x.double().relu().detach().float().contiguous()),
}


def network(name, seed=0):
    with seeded(seed=seed), torch.no_grad():
        body = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), MIDDLES[name](), nn.Flatten()).eval()
        width = body(torch.zeros(1, *SHAPE)).shape[1]
        return nn.Sequential(*body, Lambda(torch.clone), nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def perceptron(*widths, seed=0, activation=nn.ReLU):
    with seeded(seed=seed):
        layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
        layers[0].bias.data -= layers[0].weight.data.sum(1) / 2
        return nn.Sequential(*[part for layer in layers for part in (layer, activation())][:-1]).eval()


def inputs(count, *shape, seed=0):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def points(region, count):
    """Inputs of a region of one row: half of them inside, and half at its corners."""
    shares = inputs(count, region.low.shape[1], seed=1).to(region.low)
    shares[::2] = shares[::2].round()
    x = region.project(region.low.lerp(region.high, shares))
    return region.origin.lerp(x, 1 - 1e-6) if isinstance(region, Ball) else x


def export(net, path, *shape):
    """An ONNX file with a fixed batch of 1."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.zeros(1, *shape),), path, dynamo=False)
    return path
