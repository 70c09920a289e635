"""The optimized forwards against the module itself, in values and input gradients, over random layer shapes."""

from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from feint.twin.convolution import Convolution
from feint.twin.layered import Layered, Layers
from feint.twin.soft import Softness
from feint.twin.tape import Recording
from feint.twin.tuned import Tuned, soft_steps
from feint.twin.winograd import Winograd

seeded_examples = partial(settings, derandomize=True, deadline=None, database=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


class Normalize(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("mean", torch.rand(shape))
        self.register_buffer("std", torch.rand(shape) + 0.5)

    def forward(self, x):
        return (x - self.mean) / self.std


class View(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def randomize_norm(norm):
    for tensor in (norm.running_mean, *norm.parameters()):
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


@st.composite
def convolutions(draw, channels, size):
    """A `Conv2d` that fits inputs of this many channels and this height and width."""
    groups = draw(st.sampled_from([1, 1, *(count for count in range(2, channels + 1) if channels % count == 0)]))
    padding, dilation = draw(pairs(0, 3)), draw(st.just((1, 1)) | pairs(1, 3))
    limits = [(side + 2 * pad - 1) // step + 1 for side, pad, step in zip(size, padding, dilation, strict=True)]
    kernel = tuple(draw(st.integers(1, min(limit, 5))) for limit in limits)
    outputs = groups * draw(st.integers(1, 5))
    return nn.Conv2d(channels, outputs, kernel, draw(pairs(1, 3)), padding, dilation, groups, draw(st.booleans()))


@st.composite
def poolings(draw, size):
    kernel = min(draw(st.sampled_from([2, 2, 3])), *size)
    options = {"stride": draw(st.sampled_from([None, 1, 2])), "padding": draw(st.integers(0, kernel // 2))}
    return draw(st.sampled_from([nn.MaxPool2d, nn.AvgPool2d]))(kernel, ceil_mode=draw(st.booleans()), **options)


@st.composite
def networks(draw):
    """A convolutional classifier in evaluation mode, and a batch for it."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    channels = draw(st.sampled_from([1, 2, 3, 4, 6, 16]))
    x, net = torch.rand(draw(st.integers(1, 3)), channels, *draw(pairs(1, 12))), nn.Sequential()
    if draw(st.booleans()):
        net.append(Normalize(draw(st.sampled_from([(), (1,), (channels, 1, 1), (1, channels, 1, 1), x.shape[1:]]))))
    for _ in range(draw(st.integers(1, 2))):
        shape = net.eval()(x).shape
        net.append(convolution := draw(convolutions(shape[1], shape[2:])))
        if draw(st.booleans()):
            net.append(randomize_norm(nn.BatchNorm2d(convolution.out_channels, affine=draw(st.booleans()))))
        net.append(draw(st.sampled_from([nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU(), nn.Identity()])))
        if draw(st.booleans()):
            net.append(draw(poolings(net.eval()(x).shape[2:])))
    net.extend([draw(st.sampled_from([nn.Flatten(), View()])), *[nn.Dropout()] * draw(st.booleans())])
    net.append(nn.Linear(net.eval()(x).shape[1], 5))
    if draw(st.booleans()):
        net.extend([randomize_norm(nn.BatchNorm1d(5)), nn.Tanh(), nn.Linear(5, 3)])
    return net.eval(), x


def compute_outputs(forward, x):
    """The values without and with autograd, and the input gradient of a fixed projection."""
    with torch.no_grad():
        inference_values = forward(x.clone())
    values = forward(x := x.clone().requires_grad_())
    projection = torch.arange(values.numel()).view(values.shape).cos()
    return inference_values, values, torch.autograd.grad(values, x, projection)[0]


def assert_same_outputs(forward, module, x):
    torch.testing.assert_close(compute_outputs(forward, x), compute_outputs(module, x), rtol=1e-4, atol=1e-4)


@seeded_examples(max_examples=120)
@given(networks())
def test_tuned_matches_the_module(case):
    net, x = case
    recording = Recording(net, torch.cat([x, x])[:2])
    tuned = Tuned(net, recording, torch.float32, soft_steps(recording, Softness()))
    assert_same_outputs(tuned, net, x)
    assert not tuned._strayed


@seeded_examples(max_examples=40)
@given(networks().filter(lambda case: not any(isinstance(layer, View) for layer in case[0])))
def test_layered_matches_the_module(case):
    (net, x), layers = case, Layers()
    with layers.watching():
        net(x)
    assert_same_outputs(partial(Layered(layers, torch.float32), net), net, x)


def prepare_convolution(module, size):
    bias = None if module.bias is None else module.bias.detach()
    options = (module.stride, module.padding, module.dilation, module.groups)
    return Convolution(module.weight.detach(), bias, *options, size)


@seeded_examples(max_examples=120)
@given(st.data(), st.sampled_from([1, 2, 3, 4, 8, 16]), pairs(1, 14), st.booleans())
def test_convolution_matches_the_module(data, channels, size, is_channels_last):
    torch.manual_seed(0)
    module, x = data.draw(convolutions(channels, size)), torch.rand(2, channels, *size)
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    assert_same_outputs(prepare_convolution(module, size), module, x)


@seeded_examples(max_examples=40)
@given(pairs(1, 9), pairs(3, 13), st.integers(4, 18), st.booleans())
def test_winograd_matches_the_module(channels, size, row_count, has_bias):
    torch.manual_seed(0)
    module, x = nn.Conv2d(*channels, 3, padding=1, bias=has_bias), torch.rand(row_count, channels[0], *size)
    assert_same_outputs(Winograd(prepare_convolution(module, size)), module, x)
