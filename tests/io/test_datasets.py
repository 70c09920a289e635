import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from feint.io import prepare


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[place] for place in torch.randperm(len(self.items)))


def pairs(task):
    return list(zip(task.x, task.y.tolist(), strict=True))


def pictures(task):
    return [(Image.fromarray(x.permute(1, 2, 0).numpy()), int(y)) for x, y in zip(task.pixels, task.y, strict=True)]


@pytest.mark.parametrize(
    "form",
    [
        lambda t: TensorDataset(t.pixels, t.y),
        lambda t: Subset(TensorDataset(t.x, t.y), range(12)),
        pairs,
        lambda t: pairs(t)[:2],
        pictures,
        lambda t: [{"image": x.numpy(), "label": "abc"[y]} for x, y in pairs(t)],
        lambda t: iter(pairs(t)),
        lambda t: zip(t.x.split(5), t.y.split(5), strict=True),
        lambda t: DataLoader(pairs(t), 5),
        lambda t: DataLoader(pairs(t), 5, shuffle=True, drop_last=True),
        lambda t: DataLoader(pairs(t), None),
        lambda t: DataLoader(pairs(t), batch_sampler=[[0, 1], [2]]),
    ],
)
def test_forms(task, form):
    task.assert_read(form(task))


def test_a_loaders_subset_and_collate_fn(task):
    def collate(rows):
        return {"pixel_values": task.x[rows], "labels": task.y[rows]}

    generator = torch.Generator()
    state = generator.get_state()
    sampler = SubsetRandomSampler([9, 1, 6], generator)
    _, data = prepare(task.net, DataLoader(range(12), 2, sampler=sampler, collate_fn=collate))
    assert torch.equal(data.read(data.index), task.x[[1, 6, 9]])
    assert data.labels.tolist() == [0, 1, 2]
    assert torch.equal(generator.get_state(), state)


def test_a_shuffled_stream_has_a_stable_order(task):
    loader = DataLoader(Stream([(x.bfloat16(), y) for x, y in pairs(task)]), 5)
    state = torch.get_rng_state()
    model, data = prepare(task.net, loader)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    x = data.read(data.index)
    assert torch.equal(prepare(task.net, loader)[1].read(data.index), x)
    assert (len(x), x.dtype) == (12, torch.bfloat16)
    assert model(x).argmax(1).tolist() == data.labels.tolist()


def test_random_transforms_repeat(task):
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            return torch.rand(3, 2, 2) * np.random.rand(), 0

    _, data = prepare(task.net, Noisy(task.y))
    x = data.read(data.index)
    assert torch.equal(data.read(np.array([7, 3])), x[[7, 3]])
    assert not torch.equal(x[7], x[3])


def test_bad_items(task, refused):
    items = [*pairs(task), (task.x[0, :, :4], 0)]
    refused(r"row 12 .*\(3, 4, 6\)", task.net, items)
    refused(r"row 12 .*\(3, 4, 6\)", task.net, iter(items))
    refused("row 2 .*IndexError", task.net, Subset(items, [0, 1, 99]))
    refused("no samples", task.net, iter([]))


def test_torchvision_by_name(task, refused, monkeypatch):
    class Pictures(list):
        def __init__(self, root, train=True, download=False):
            super().__init__(pictures(task)[: 5 if train else 12])

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", Pictures)
    assert len(task.assert_read("torchvision:cifar10")) == 12
    assert len(task.assert_read("torchvision:CIFAR10:train")) == 5
    refused("no data set 'absent'", task.net, "torchvision:absent")


def test_hugging_face_by_name(task, refused, monkeypatch):
    class Rows(list):
        def __init__(self, name, split):
            super().__init__({"img": x, "label": y} for x, y in pictures(task) if split == "test")
            self.column_names = ["img", "label"]
            self.features = {"label": SimpleNamespace(names=["red", "green", "blue"])}

    hub = SimpleNamespace(get_dataset_split_names=lambda name: ["train", "test"], load_dataset=Rows)
    monkeypatch.setitem(sys.modules, "datasets", hub)
    assert task.assert_read("hf:someone/colours").class_names == ["red", "green", "blue"]
    monkeypatch.setitem(sys.modules, "datasets", None)
    refused("pip install datasets", task.net, "hf:someone/colours")
