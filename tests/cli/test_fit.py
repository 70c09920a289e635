"""`feint fit`, and the examples of its page in the docs."""

import json
import re
from pathlib import Path

import pytest

from feint import defenses, demo
from feint.cli import main

JOB = [f"{Path(demo.__file__).with_name('models.py')}:plain_model", str(demo.ASSETS / "digits-test.npz")]


def test_a_detector_is_fitted_shown_and_attacked(tmp_path, capsys):
    file = tmp_path / "new" / "lid.safetensors"
    options = ["--eps", "0.3", "--limit", "200", "--out", str(file), "--json"]
    assert main(["fit", "lid:false_positive_rate=0.1,watch=3+6", *JOB, *options]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["wanted_rate"], said["layers"]) == (0.1, ["3", "6"])
    assert said["auc"] == defenses.load(file).calibration.auc
    page = (tmp_path / "new" / "lid-roc.html").read_text()
    assert f"{said['auc']:.3f}" in page and re.search(r'points="0\.0,100\.0 .* 100\.0,0\.0 "', page)
    assert main(["evaluate", *JOB, "--eps", "0.3", "--limit", "4", "--defense", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["robust_accuracy"] == 0


def test_a_generator_needs_no_budget_and_has_no_page(tmp_path, capsys):
    assert main(["fit", "defensegan:width=8", *JOB, "--limit", "50", "--epochs", "1", "--out", f"{tmp_path}/g"]) == 0
    assert "DefenseGAN(" in capsys.readouterr().out and [path.name for path in tmp_path.iterdir()] == ["g"]


@pytest.mark.parametrize(
    ("defense", "out", "eps", "message"),
    [
        ("jpeg", "new", "0.3", "needs no fitting"),
        ("pca", "mine-roc.html", "0.3", "exists"),
        ("pca", "mine.safetensors", "0.3", "exists"),
        ("pca", "mine-roc.html/new", "0.3", "not a folder"),
        ("pca", "folder/new", "8", "8/255"),
        ("pca", "new", "0.1,0.2", "one budget"),
    ],
)
def test_bad_input_writes_nothing(defense, out, eps, message, tmp_path, capsys):
    (mine := tmp_path / "mine-roc.html").write_text("mine")
    assert main(["fit", defense, *JOB, "--eps", eps, "--out", str(tmp_path / out)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
