"""Options that select weights, outputs and preprocessing reach the model, the stored run and its repeat command."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from torch.nn.functional import interpolate

import feint

TWO_HEADS = """
import torch, toy

class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = toy.net(5), toy.net(7)

    def forward(self, x):
        return self.first(x), self.second(x)
"""
JOB = "heads.py:TwoHeads padded.npz --eps 4/255"
OPTIONS = "--weights last.pt --weights-key ema --output-key 1 --crop 6"


@pytest.fixture(autouse=True)
def write_files(run):
    """With `OPTIONS`, the model is `toy.net()` on `toy.samples()`."""
    Path("heads.py").write_text(TWO_HEADS)
    states = {
        name: torch.nn.ModuleDict({"first": toy.net(5), "second": toy.net(seed)}).state_dict()
        for name, seed in (("model", 3), ("ema", 0))
    }
    torch.save(states, "last.pt")
    x, y = toy.samples()
    np.savez("padded.npz", x=torch.nn.functional.pad(x, (1, 1, 1, 1)).numpy(), y=y.numpy())


@pytest.mark.parametrize("command", ["evaluate --effort quick", "attack --method fgsm", "certify --method ibp"])
def test_options_are_applied_stored_and_repeated(command, run):
    status, out, err = run(f"{command} {JOB} {OPTIONS} --out run --json")
    assert status == 0, err
    figures = json.loads(out)
    assert figures["robust_accuracy"] == toy.robust(*toy.samples(), toy.EPS).mean()
    assert "output 1 is read as the scores of 2 classes" in figures["output"]
    assert "central crop to 6 by 6" in figures["preprocessing"] and "central crop" in str(feint.load("run"))
    assert OPTIONS in figures["command"]
    assert run("check run --model heads.py:TwoHeads")[0] == 0
    assert run("check run --trust-code --weights-key model")[0] == 1


def test_resize_matches_interpolation(run):
    x = torch.rand(40, 1, 12, 9, generator=torch.Generator().manual_seed(0))
    y = toy.net()(interpolate(x, (6, 6), mode="bilinear", antialias=True)).argmax(1)
    np.savez("large.npz", x=x.numpy(), y=y.numpy())
    status, out, _ = run("evaluate model.py:net large.npz --eps 0 --resize 6,6 --out run --json")
    assert status == 0 and json.loads(out)["clean_accuracy"] == 1
    assert feint.check("run", trust_code=True).passed


def test_train_and_fit_take_the_options(run):
    status, out, err = run(
        f"train {JOB} {OPTIONS} --epochs 1 --rate 1e-9 --test data.npz --augment none --out m --json"
    )
    assert status == 0 and json.loads(out)["clean_accuracy"] == 0.9, err
    assert run(f"fit pca {JOB} --weights last.pt --out pca")[0] == 2
    status, _, err = run(f"fit pca {JOB} {OPTIONS} --out pca")
    assert status == 0, err


def test_output_key_selects_a_text_models_output():
    def classify(texts):
        scores = torch.tensor([[0.5, float("good" in text)] for text in texts])
        return -scores, scores

    data = ["good film", "bad film"], [1, 0]
    assert feint.evaluate(classify, data, feint.Edits(0), output_key=1).clean_accuracy == 1
    with pytest.raises(feint.InputError, match="no resize for text"):
        feint.evaluate(classify, data, feint.Edits(0), output_key=1, resize=8)


def test_certify_records_its_arithmetic(run):
    for flag, expected in (("", "float32"), ("--real-arithmetic", "real")):
        figures = json.loads(run(f"certify model.py:net data.npz --eps 4/255 --method ibp --json {flag}")[1])
        assert figures["settings"]["arithmetic"] == expected
        assert ("--real-arithmetic" in figures["command"]) == bool(flag) == ("real arithmetic" in str(figures["notes"]))
        assert figures["certified_accuracy"] == toy.robust(*toy.samples(), toy.EPS).mean()


def test_proofs_and_their_check_run_in_ieee_arithmetic(tmp_path):
    net, precisions = toy.net(), set()
    feint.certify(net, toy.samples(8), feint.Linf(toy.EPS), method="ibp", out=tmp_path / "run")
    net.register_forward_hook(lambda *_: precisions.add(torch.backends.fp32_precision))
    feint.certify(net, toy.samples(8), feint.Linf(toy.EPS), method="ibp")
    assert precisions == {"ieee"}
    precisions.clear()
    feint.check(tmp_path / "run", net, toy.samples(8))
    assert precisions == {"ieee"} and torch.backends.fp32_precision != "ieee"
