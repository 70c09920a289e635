import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import FGSM

THREAT = feint.Linf(toy.EPS)


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """A model that raises on samples with a bright first row, for as long as the variable OUTAGE is set."""
    monkeypatch.setenv("OUTAGE", "1")
    (tmp_path / "endpoint.py").write_text(
        "import os, toy\n"
        "inner = toy.net()\n"
        "def net(x):\n"
        "    if 'OUTAGE' in os.environ and (x[:, 0, 0] > 0.95).all(1).any():\n"
        "        raise ConnectionError('429 quota exceeded')\n"
        "    return inner(x)\n"
    )
    return f"{tmp_path / 'endpoint.py'}:net"


def test_exception_is_shown_and_the_same_call_retries_its_samples(endpoint, tmp_path, monkeypatch):
    x, y = toy.samples()
    x[70:80, 0, 0] = 1
    job, out = (endpoint, (x, y), THREAT, FGSM()), tmp_path / "run"
    for _ in range(2):
        failed = feint.attack(*job, shards=2, out=out)
        assert np.flatnonzero(failed.status == "error").tolist() == list(range(70, 80))
    assert "ConnectionError: 429 quota exceeded" in str(feint.load(out))
    assert "429 quota exceeded" in (out / "report.html").read_text()

    monkeypatch.delenv("OUTAGE")
    result, expected = feint.attack(*job, shards=2, out=out), feint.attack(*job, shards=2)
    assert result.exception is None and np.array_equal(result.status == "unbroken", toy.robust(x, y, toy.EPS))
    assert torch.equal(result.adversarial, expected.adversarial)
    assert result.cost.backward - failed.cost.backward < expected.cost.backward
    assert "error" not in (out / "samples.csv").read_text() + (out / "images/labels.csv").read_text()
    assert feint.check(out, endpoint, (x, y)).passed


def test_text_samples_are_retried(tmp_path, monkeypatch):
    def classify(texts):
        import os

        if "OUTAGE" in os.environ and any("sequel" in text for text in texts):
            raise TimeoutError("no response")
        return torch.tensor([[0.5, float("good" in text)] for text in texts])

    job = classify, (["good film", "good sequel", "bad film"], [1, 1, 0]), feint.Edits(1)
    monkeypatch.setenv("OUTAGE", "1")
    assert feint.evaluate(*job, effort="quick", out=tmp_path).exception == "TimeoutError: no response"
    monkeypatch.delenv("OUTAGE")
    assert feint.evaluate(*job, effort="quick", out=tmp_path).status.tolist() == ["broken", "broken", "unbroken"]
