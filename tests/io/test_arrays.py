import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from feint.core.model import Model
from feint.io import prepare


def linear(entries, classes=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(entries, classes))


@pytest.mark.parametrize("shape", [(5,), (2, 7), (3, 4, 5), (2, 3, 4, 5)])
def test_any_rank_is_kept(shape):
    x = torch.rand(6, *shape)
    model, data = prepare(linear(x[0].numel()), (x, [0, 1, 2] * 2))
    assert torch.equal(data.read(data.index), x)
    assert (model.classes, data.notes) == (3, ())


@pytest.mark.parametrize(
    "form",
    [
        lambda t: (t.pixels, t.y),
        lambda t: (t.pixels.numpy(), t.y.tolist()),
        lambda t: [t.x.numpy(), t.y.numpy().astype(np.uint8)],
        lambda t: (list(t.x), list(t.y)),
        lambda t: {"images": t.x, "labels": t.y},
        lambda t: (t.x, nn.functional.one_hot(t.y)),
        lambda t: (t.x, nn.functional.one_hot(t.y).bfloat16() * 0.7 + 0.1),
        lambda t: (t.x, t.y.float()),
        lambda t: (t.x, t.y[:, None]),
        lambda t: (t.x, np.array(["a", "b", "c"])[t.y]),
        lambda t: (t.x.requires_grad_(), t.y),
        lambda t: (t.x.flip(0).numpy().astype(">f4")[::-1], t.y),
    ],
)
def test_forms_of_inputs_and_labels(task, form):
    task.assert_read(form(task))


def test_channels_last(task):
    given = task.pixels.permute(0, 2, 3, 1).numpy()
    data = task.assert_read((given, task.y))
    assert data.channels_last
    assert torch.equal(data.as_given(task.x), torch.from_numpy(given) / 255)


def test_a_function_that_takes_channels_last(task):
    def keras_like(x):
        return np.asarray(x).mean((1, 2)) @ np.eye(3)

    assert task.assert_read((task.x.permute(0, 2, 3, 1), task.y), keras_like).channels_last
    assert not task.assert_read((task.x, task.y), keras_like).channels_last


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_labels_decide_for_a_model_that_takes_either_order(task, order):
    net = linear(144)
    net[1].weight.data = torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 8, 6).permute(order).flatten(1)
    task.assert_read((task.x.permute(0, 2, 3, 1), task.y), net)


def test_grey_images_with_no_channel_axis():
    class Net(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(-1, 4)

    x = torch.rand(6, 5, 5)
    model, data = prepare(Net(1, 4, 5), (x, [0] * 6))
    assert model(data.read(data.index)).shape == (6, 4)
    assert torch.equal(data.as_given(data.read(data.index)), x)


def test_an_estimator_gets_flat_rows(task):
    task.assert_read((task.x, task.y), KNeighborsClassifier(1).fit(task.x.flatten(1), task.y))


def test_one_sample(task):
    for given in [(task.x[:1], task.y[:1]), (task.x[0], 0), (task.x[0], task.y[:1]), (task.x[0], task.y[0])]:
        assert len(task.assert_read(given)) == 1
    _, data = prepare(task.net, task.x[5])
    assert torch.equal(data.read(data.index), task.x[5:6])
    _, data = prepare(nn.Linear(4, 2), (torch.ones(4), 1))
    assert data.read(data.index).tolist() == [[1] * 4]


def test_no_labels(task):
    _, data = prepare(task.net, task.x)
    assert (len(data), data.labels) == (12, None)
    assert "own predictions" in data.notes[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_floating_types_are_kept(task, dtype):
    _, data = prepare(task.net, (task.x.to(dtype), task.y))
    assert data.read(data.index).dtype == dtype
    assert torch.equal(data.read(data.index), task.x.to(dtype))


@pytest.mark.parametrize(("bounds", "expected"), [((0, 255), [0, 51, 255]), ((-1, 1), [-1, -0.6, 1])])
def test_bytes_are_scaled_into_the_bounds(bounds, expected):
    _, data = prepare(nn.Linear(3, 2), np.array([[0, 51, 255]], np.uint8), bounds=bounds)
    assert data.read(data.index)[0].tolist() == pytest.approx(expected)


def test_values_outside_the_bounds(task, refused):
    refused(r"(?s)row 0 .*mean=.*--std", task.net, ((task.x - 0.5) / 0.2, task.y))
    refused("Divide pixels by 255", task.net, (task.pixels.long(), task.y))
    x = task.x
    x[9, 0, 0, :2] = torch.tensor([1 + 1.2e-7, -1e-7])
    _, data = prepare(task.net, (x, task.y))
    assert data.read(np.array([9]))[0, 0, 0, :2].tolist() == [1, 0]
    assert x.max() > 1
    x[9, 0, 0, 0] = 1.0001
    refused("row 9", task.net, (x, task.y))


@pytest.mark.parametrize("row", [0, 11])
def test_nan_names_its_row(task, refused, row):
    x = task.x
    x[row, 1, 2, 3] = torch.nan
    refused(f"NaN .* row {row} ", task.net, (x, task.y))


def test_bad_labels(task, refused):
    refused("row 8 .* is 3.* count from 1", task.net, (task.x, task.y + 1))
    refused("row 0 .* is -1", task.net, (task.x, task.y - 1))
    refused("row 4 .* is 0.5", task.net, (task.x, task.y / 2))
    refused("row 0 .* one-hot", task.net, (task.x, torch.ones(12, 3)))
    refused("12 inputs and 11 labels", task.net, (task.x, task.y[1:]))


def test_other_bad_input(task, refused):
    refused("no samples", task.net, (task.x[:0], task.y[:0]))
    refused("limit", task.net, task.x, limit=0)
    refused("Data must be", task.net, None)
    refused(r"fails on inputs shaped \(2, 8, 6\)", task.net, (task.x[:, :2], task.y))


def test_limit_is_a_seeded_sample_in_order(task):
    one, same, other = (task.assert_read((task.x, task.y), limit=5, seed=s).index.tolist() for s in (1, 1, 2))
    assert one == same == sorted(set(one)) != other
    assert len(one) == 5
    assert len(task.assert_read((task.x, task.y), limit=99)) == 12


def test_options_apply_to_a_copy(task):
    given = Model(task.net, mean=0.5)
    model, _ = prepare(given, task.x, std=[1, 2, 4])
    assert model(torch.ones(1, 3, 2, 2))[0].tolist() == [0.5, 0.25, 0.125]
    assert given.std is None


def test_nothing_of_the_users_changes(task):
    x = task.x
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    with torch.inference_mode():
        model, data = prepare(task.net.train(), (x, task.y), limit=11)
        read = data.read(np.arange(3))
    read.zero_()
    assert torch.equal(x, task.x)
    assert model.net is task.net and task.net.training
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all() and random.getstate() == states[2]


def test_tensors_need_no_other_library():
    code = """
import sys, torch, feint.io
feint.io.prepare(torch.nn.Linear(2, 2), torch.rand(3, 2))
assert not {"PIL", "onnx", "timm", "scipy", "safetensors", "torchvision", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
