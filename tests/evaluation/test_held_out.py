"""Fitted attacks in `feint.attack` and on the command line: they are scored only on what they were not fitted on."""

import json
import re
import shlex
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from PIL import Image

import feint
from feint import InputError, Linf, Patch, attacks, io
from feint.attacks import FITTED, AdversarialPatch, Latent, Universal
from feint.cli import main
from feint.evaluation.held_out import split

NET, THREAT = toy.net(), Linf(8 / 255)
X, Y = toy.samples(40)
PAGE = Path(__file__).parents[2] / "docs" / "attacks" / "fitted.md"


def test_it_fits_on_half_and_its_figure_is_that_of_apply():
    method = Universal(epochs=2)
    result = feint.attack(NET, (X, Y), THREAT, method)
    x, y = X[result.rows.index], Y[result.rows.index]
    right = (NET(x).argmax(1) == y) & (NET(result.fitted.apply(x)).argmax(1) == y)
    assert result.samples == 20 and not method.fitted
    assert (result.status == "unbroken").tolist() == right.tolist() and result.robust_accuracy < result.clean_accuracy
    with pytest.raises(InputError, match="fitted on all"):
        feint.attack(NET, np.delete(X.numpy(), result.rows.index, 0), THREAT, result.fitted)


@pytest.mark.parametrize("method", [Universal(epochs=2), AdversarialPatch(epochs=2)], ids=lambda method: method.name)
def test_what_a_stored_run_fitted_keeps_to_its_threat_off_the_8_bit_grid(method, tmp_path):
    threat, x = THREAT if isinstance(method, Universal) else Patch(2), (0.9 * X + 0.05)[:8]
    stored = feint.attack(NET, (X, Y), threat, method, out=tmp_path)
    assert (tmp_path / "images").exists()
    examples = stored.fitted.apply(x)
    assert torch.equal(examples, feint.attack(NET, (X, Y), threat, method).fitted.apply(x))
    for made in (examples, feint.attack(NET, x, None, tmp_path / "attack.safetensors").adversarial):
        assert THREAT.contains(made, x, (0, 1)).all() if threat is THREAT else (made != x).sum((1, 2, 3)).max() <= 4


def test_a_decoder_that_cannot_come_within_the_budget_fails_a_check():
    method = Latent(decoder=lambda code: 0.5 + 0 * code.sum(1, keepdim=True).expand(-1, 36), latent=2, steps=2)
    x = X[NET(X).argmax(1) == NET(torch.full_like(X, 0.5)).argmax(1)]
    distances = (x - 0.5).flatten(1).norm(dim=1)
    result = feint.attack(NET, x, feint.L2(distances.median() + 1e-5), method)
    (check,) = (check for check in result.checks if "within the budget" in check.name)
    assert check.doubts == (distances > distances.median()).sum() > 0


def test_copies_of_what_it_was_fitted_on_are_never_scored():
    twice = feint.attack(NET, (X.repeat(2, 1, 1, 1), Y.repeat(2)), THREAT, Universal(epochs=1)).rows.index
    assert len(twice) == 40 and len(set(twice % 40)) == 20
    as_bytes = (255 * X[:15]).round().byte()
    result = feint.attack(NET, (X, Y), THREAT, Universal(epochs=1), fit_data=as_bytes)
    assert result.rows.index.tolist() == list(range(15, 40)) and any("Left out" in note for note in result.notes)


def test_a_file_that_was_fitted_on_is_known_however_a_model_crops_it(tmp_path):
    for folder, count in (("fit", 2), ("all", 3)):
        (tmp_path / folder).mkdir()
        for row in range(count):
            Image.fromarray((255 * X[row, 0]).byte().numpy()).save(tmp_path / folder / f"{row}.png")
    fitted, (_, data) = Universal(epochs=1).fit(NET, tmp_path / "fit", THREAT), io.prepare(NET, tmp_path / "all")
    mirrored = replace(data, read=lambda positions: data.read(positions).flip(-1))
    assert split(fitted, mirrored, None, fitted.learned.scope, 0).scored.names == ["2.png"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"threat": Linf(0.1)}, "fitted for Linf 8/255"),
        ({"target": 0}, "no target"),
        ({"fit_data": X}, "nothing left"),
        ({"bounds": (-1, 1)}, "within"),
    ],
)
def test_a_fitted_attack_refuses_another_job(options, words):
    fitted = Universal(epochs=1).fit(NET, X[:8], THREAT)
    with pytest.raises(InputError, match=words):
        feint.attack(NET, (X, Y), attack=fitted, **{"threat": THREAT} | options)


@pytest.mark.parametrize(
    "options",
    [
        "--method uap --eps 8/255",
        "--method patch --threat patch:2x3,degrees=10 --target 1 --set smoothness=0.1",
        "--method advgan --eps 8/255 --defense bitdepth:7",
        "--method latent --norm l2 --set latent=4",
    ],
)
def test_the_command_stores_resumes_and_applies_its_file(options, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path, 40)

    def run(line):
        assert main(shlex.split(f"{line} --json")) == 0
        return json.loads(capfd.readouterr().out)

    line = f"attack model.py:net data.npz {options} --epochs 3 --out run"
    first, examples = run(line), feint.load("run").adversarial.clone()
    assert (
        first["samples"] == 20
        and first["robust_accuracy"] < first["clean_accuracy"]
        and feint.check("run", trust_code=True).passed
    )
    assert Path("run/patch.png").exists() == ("patch" in options)

    Path("run/shards/00000.npz").unlink()
    run(line)
    run(first["command"].removeprefix("feint "))
    kept = re.findall(r"--(?:target|defense|norm) \S+", options)
    run(f"attack model.py:net data.npz --method run/attack.safetensors {' '.join(kept)} --out applied")
    assert all(torch.equal(feint.load(name).adversarial, examples) for name in ("run", "run-again", "applied"))
    assert main(shlex.split(line.replace("--epochs 3", "--epochs 4"))) == 2


def test_the_manual_s_table_is_true():
    page = PAGE.read_text(encoding="utf-8")
    for method in FITTED.values():
        (defaults,) = re.findall(rf"^\| `{method.__name__}` \|.*\| `(.*)` \| {method.paper}", page, re.MULTILINE)
        shared = {field.name: field.default for field in fields(attacks.Fitted)}
        assert shared | eval(f"dict({defaults})") == {field.name: field.default for field in fields(method)}
