"""Examples that are too many for memory."""

import pickle
import tempfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import feint
from feint.evaluation.runs import spool


@pytest.fixture
def run():
    torch.manual_seed(0)
    net, x = nn.Linear(4, 3), torch.rand(2100, 4)
    return lambda dtype=torch.float32: feint.attack(net.to(dtype), x.to(dtype), feint.Linf(0.1), feint.attacks.FGSM())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_come_back_from_disk_as_from_memory(run, monkeypatch, dtype):
    expected = run(dtype).adversarial
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 100)
    result = run(dtype)
    assert isinstance(result.examples, spool.Spool)
    assert torch.equal(pickle.loads(pickle.dumps(result)).adversarial, expected)
    examples = result.adversarial
    assert result.adversarial.data_ptr() == examples.data_ptr()  # a map for each use would run out of descriptors
    del result
    assert torch.equal(examples, expected)


@pytest.mark.parametrize("fault", ["too small", "full", "absent"])
def test_a_disk_with_no_room_costs_the_examples_and_not_the_figures(run, monkeypatch, tmp_path, fault):
    expected = run().robust_accuracy
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 100)
    if fault == "too small":
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    elif fault == "full":
        (tmp_path / "file").touch()
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: (tmp_path / "file").open("rb"))  # it refuses writes
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="were not kept"):
        result = run()
    assert result.robust_accuracy == expected
    with pytest.raises(feint.InputError, match=r"were not kept.*Give out="):
        _ = result.adversarial
