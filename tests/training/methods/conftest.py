import pytest
import torch
from torch import nn

from feint import demo
from feint.core.seeding import seeded


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(seed=0):
        yield


@pytest.fixture(scope="session")
def digits():
    """1,280 training and 100 test digits of 14 by 14 pixels."""
    parts = [(demo.digits(split), count) for split, count in (("train", 1280), ("test", 100))]
    return [(nn.functional.avg_pool2d(x[:count], 2), y[:count]) for (x, y), count in parts]


@pytest.fixture
def cnn():
    def make(norm=nn.Identity):
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 4, 2, 1), norm(8), nn.ReLU(inplace=True), nn.Conv2d(8, 16, 3, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(144, 32), nn.ReLU(), nn.Linear(32, 10)),
        )

    return make


@pytest.fixture
def linear():
    """A linear model of two classes, and samples far from the bounds."""
    return nn.Linear(12, 2), 0.3 + 0.4 * torch.rand(16, 12), torch.arange(16) % 2


@pytest.fixture
def fit():
    def own_loop(method, net, data, epochs=3, rate=1e-2):
        x, y = data
        net = method.build(net, x[:8])
        optimizer, batches = torch.optim.Adam(net.parameters(), rate), torch.arange(len(x)).split(64) * epochs
        for step, rows in enumerate(batches, 1):
            optimizer.zero_grad()
            method(net, x[rows], y[rows], share=step / len(batches), index=rows).backward()
            optimizer.step()
            method.after_step(net)
        return method.kept(net).eval()

    return own_loop
