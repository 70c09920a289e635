"""`feint demo`, and what it ships."""

import re

import torch
from PIL import Image

from feint import demo
from feint.cli import main


def test_the_demo_tells_the_models_apart(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    plain, robust, certified = map(float, re.findall(r"Robust accuracy, Linf 0.2 +([\d.]+)%", out))
    proved = [float(cell) for cell in re.findall(r"([\d.]+)%", out.partition("Proved at Linf 0.2")[2])]
    assert plain < 2 and robust > 85 and proved[1] < 20 and 85 < proved[2] <= certified
    assert Image.open(tmp_path / "examples.png").width > 500
    assert "Adversarially trained" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_assets_are_small_and_the_splits_are_apart():
    assert sum(file.stat().st_size for file in demo.ASSETS.iterdir()) < 3_000_000
    (train_x, train_y), (test_x, test_y) = demo.digits("train"), demo.digits("test")
    assert train_y.bincount().tolist() == [400] * 10 and test_y.bincount().tolist() == [100] * 10
    assert len(torch.cat([train_x, test_x]).flatten(1).unique(dim=0)) == 5000
