"""Ways in which real models hide their gradients. Each takes a plain network and keeps its predictions."""

import copy
import io

import numpy as np
import torch
from PIL import Image
from torch import nn


class Wrapped(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda z: z, context=None):
        super().__init__()
        self.net, self.before, self.after, self.context = net, before, after, context

    def forward(self, x):
        if self.context is None:
            return self.after(self.net(self.before(x)))
        with self.context():
            return self.after(self.net(self.before(x)))


class Rounded(nn.Module):
    def forward(self, x):
        return torch.round(255 * x) / 255


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, outer):
        return torch.zeros_like(outer)


def through_numpy(x):
    return torch.from_numpy(np.round(x.detach().cpu().numpy() * 255) / 255).to(x)


def through_png(x):
    images = []
    for image in x:
        file = io.BytesIO()
        Image.fromarray(image.mul(255).round().byte().permute(1, 2, 0).squeeze(2).numpy()).save(file, "png")
        images.append(torch.tensor(np.array(Image.open(file))).view(*image.shape[1:], -1).permute(2, 0, 1))
    return torch.stack(images) / 255


def numpy_softmax(z):
    powers = np.exp(z.detach().numpy() - z.detach().numpy().max(1, keepdims=True))
    return torch.from_numpy(powers / powers.sum(1, keepdims=True))


def scaled_weights(net):
    net = copy.deepcopy(net)
    for parameter in list(net.parameters())[-2:]:
        parameter.data *= 1000
    return net


def native(net):
    """Its operations reach the dispatcher and not Python, as those of a C++ extension do."""
    return Wrapped(net, context=torch._C.DisableTorchFunction)


class InPlace(nn.Module):
    """Reads its input again after a ReLU has overwritten it."""

    def forward(self, x):
        nn.functional.relu(x, inplace=True)
        return x


def with_relus_in_place(net):
    return nn.Sequential(*(InPlace() if isinstance(layer, nn.ReLU) else layer for layer in net))


def in_chunks(net):
    return Wrapped(nn.Identity(), lambda x: torch.cat([net(part) for part in x.split(16)]).softmax(1))


RECOVERABLE = {
    "logits times 1,000": lambda net: Wrapped(net, after=lambda z: 1000 * z),
    "last weights times 1,000": scaled_weights,
    "logits minus 100": lambda net: Wrapped(net, after=lambda z: z - 100),
    "softmax": lambda net: Wrapped(net, after=lambda z: z.softmax(1)),
    "log-softmax": lambda net: Wrapped(net, after=nn.LogSoftmax(1)),
    "saturated softmax": lambda net: Wrapped(net, after=lambda z: nn.functional.softmax(1000 * z, dim=1)),
    "mean of softmaxes": lambda net: Wrapped(net, after=lambda z: torch.stack([(4 * z).softmax(1)] * 2).mean(0).log()),
    "softmax in NumPy": lambda net: Wrapped(net, after=numpy_softmax),
    "argmax": lambda net: Wrapped(net, after=lambda z: z.argmax(1)),
    "detached output": lambda net: Wrapped(net, after=lambda z: z.detach()),
    "round(255 x) / 255": lambda net: nn.Sequential(Rounded(), net),
    "rounding in place": lambda net: Wrapped(net, lambda x: x.mul_(255).round_().div_(255)),
    "clamp": lambda net: Wrapped(net, lambda x: x.clamp(0, 1)),
    "hardtanh": lambda net: nn.Sequential(nn.Hardtanh(0, 1), net),
    "cast to uint8": lambda net: Wrapped(net, lambda x: (255 * x + 0.5).to(torch.uint8).float() / 255),
    "NumPy step": lambda net: Wrapped(net, through_numpy),
    "PNG through PIL": lambda net: Wrapped(net, through_png),
    "zero backward pass": lambda net: Wrapped(net, NoGradient.apply),
    "shattered gradient": lambda net: Wrapped(net, lambda x: x + 1e-4 * torch.sin(1e6 * x)),
    "no_grad": lambda net: Wrapped(net, context=torch.no_grad),
    "inference_mode": lambda net: Wrapped(net, context=torch.inference_mode),
    "NumPy step and softmax": lambda net: Wrapped(net, through_numpy, lambda z: (50 * z).softmax(1), torch.no_grad),
    "native code": native,
    "saturated softmax in native code": lambda net: native(Wrapped(net, after=lambda z: (100 * z).softmax(1))),
    "ReLU in place": with_relus_in_place,
    "squeezed log-softmax": lambda net: Wrapped(net, after=lambda z: z.squeeze().log_softmax(-1)),
    "softmax over chunks": in_chunks,
}

OPAQUE = {
    "rounding in native code": lambda net: native(nn.Sequential(Rounded(), net)),
    "native code under no_grad": lambda net: Wrapped(native(net), after=lambda z: z.softmax(1), context=torch.no_grad),
}
