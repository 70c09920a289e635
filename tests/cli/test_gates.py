"""--fail-under and --fail-if-worse never pass a figure that cannot be trusted."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import FGSM, PGD

MODELS = """
import torch, toy

inner = toy.net()
key = torch.randn(36, 2, generator=torch.Generator().manual_seed(0))

def rough(x):
    return inner(x) + 1e-3 * (1e5 * x.flatten(1) @ key).sin()

def reversed_gradient(x):
    if (x := x.clone()).requires_grad:
        x.register_hook(torch.neg)
    return inner(x)

def scores(x):
    return torch.tensor(inner(x).tolist())

def labels(x):
    return torch.tensor([int(second > first) for first, second in inner(x).tolist()])
"""


@pytest.fixture(autouse=True)
def write_models(run):
    Path("masked.py").write_text(MODELS)


@pytest.mark.parametrize("name", ["rough", "reversed_gradient"])
def test_attack_fails_the_gate_on_misleading_gradients(name, run):
    line = f"attack masked.py:{name} data.npz --method pgd --steps 5 --eps 12/255 --limit 30 --fail-under 0.01 --json"
    status, out, err = run(line)
    figures = json.loads(out)
    assert status == 1 and "--allow-unreliable" in err
    assert figures["doubts"] and not figures["is_reliable"] and "unreliable" in figures["verdict"]
    assert run(f"{line} --allow-unreliable")[0] == 0


@pytest.mark.parametrize("attack", [FGSM(), PGD(steps=1, step_size=1e-6)], ids=["exact", "weak"])
def test_gradient_checks_hold_on_a_linear_model(attack):
    result = feint.attack(toy.net(), toy.samples(), feint.Linf(toy.EPS), attack)
    assert result.is_reliable and all(check.tried for check in result.checks) and len(result.checks) == 2
    assert set(result.broken_by) <= {attack.name}


@pytest.mark.parametrize("name", ["scores", "labels"])
def test_fallback_to_queries_fails_the_gate(name, run):
    line = f"evaluate masked.py:{name} data.npz --eps 1/255 --effort quick --limit 3"
    status, out, _ = run(line)
    assert status == 0 and "Unreliable" in out
    assert run(f"{line} --fail-under 0.01")[0] == 1


def test_fallback_that_breaks_every_sample_is_reliable(run):
    figures = json.loads(run("evaluate masked.py:scores data.npz --eps 0.5 --effort quick --limit 3 --json")[1])
    assert figures["robust_accuracy"] == 0 and figures["is_reliable"]


def test_compare_fails_when_only_clean_accuracy_falls(run):
    for name, model in (("old", toy.net()), ("new", toy.net(5))):
        assert feint.attack(model, toy.samples(), feint.Linf(0.5), FGSM(), out=name).robust_accuracy == 0
    status, out, _ = run("compare old new --fail-if-worse")
    assert status == 1 and "within chance" in out and "worse with no attack" in out
    assert run("compare new old --fail-if-worse")[0] == 0


def test_compare_fails_when_the_new_model_masks_its_gradients(run):
    for out, model in (("old", "model.py:net"), ("new", "masked.py:reversed_gradient")):
        run(f"attack {model} data.npz --method fgsm --eps 12/255 --limit 30 --out {out}")
    assert [run(f"compare old new --fail-if-worse {flag}")[0] for flag in ("", "--allow-unreliable")] == [1, 0]


@pytest.mark.parametrize("eps", [0.0078, 0.03])
def test_out_does_not_change_the_figure(eps, tmp_path):
    x, y = toy.samples()
    result = feint.attack(toy.net(), (x, y), feint.Linf(eps), FGSM(), out=tmp_path / "run")
    assert np.array_equal(result.status == "unbroken", toy.robust(x, y, eps))
    assert result.threats == [feint.Linf(eps)]
    assert torch.isclose((result.adversarial - x).abs().max(), torch.tensor(eps), atol=1e-6)
