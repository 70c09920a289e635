"""Devices without float64, simulated on the CPU."""

import traceback
from pathlib import Path

import pytest
import torch
import toy
from torch.overrides import TorchFunctionMode

import feint
from feint.core import precision

BOUNDS = (0.0, 1.0)


@pytest.fixture
def without_float64(monkeypatch):
    monkeypatch.setattr(precision, "supports_float64", lambda device: False)


def test_only_mps_lacks_float64():
    assert [precision.supports_float64(torch.device(name)) for name in ("cpu", "cuda", "mps")] == [True, True, False]


@pytest.mark.parametrize("threat", [feint.Linf(8 / 255, levels=256), feint.L2(0.3), feint.L1(0.7)], ids=str)
def test_settled_examples_stay_within_the_budget(threat, without_float64):
    generator = torch.Generator().manual_seed(0)
    origin, candidates = torch.randint(256, (2, 50, 12), generator=generator) / 255
    x = threat.settle(candidates, origin, BOUNDS)
    distance = threat.distance(x, origin, BOUNDS)
    assert x.dtype == distance.dtype == torch.float32
    assert threat.contains(x, origin, BOUNDS).all()
    assert threat.eps - 1e-5 < distance.min().item() <= distance.max().item() <= threat.eps


def test_membership_is_exact(without_float64):
    x = torch.full((1, 1), 0.1)  # above 0.1 by less than the resolution of float32
    assert not feint.Linf(0.1).contains(x, torch.zeros(1, 1), BOUNDS)


class Float64Recorder(TorchFunctionMode):
    """Records the files that convert a tensor to float64, other than through `core/precision.py`."""

    def __init__(self):
        super().__init__()
        self.file_names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.double:
            self.file_names.add(Path(traceback.extract_stack(limit=2)[0].filename).name)
        return func(*args, **(kwargs or {}))


def test_evaluate_matches_the_closed_form(without_float64):
    x, y = toy.samples(20)
    with Float64Recorder() as recorder:
        result = feint.evaluate(toy.net(), (x, y), feint.Linf(toy.EPS), effort="quick")
    assert (result.rows.robust[:, -1] == 1).tolist() == toy.robust(x, y, toy.EPS).tolist()
    assert result.accuracy_at(toy.EPS) == result.robust_accuracy
    assert recorder.file_names <= {"precision.py"}
