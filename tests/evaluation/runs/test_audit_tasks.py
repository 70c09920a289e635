"""`check` on the other kinds: every figure that a run reports must come back from its examples."""

from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import feint
from feint.attacks import FGSM, FeatureSearch
from feint.evaluation.runs.folder import Folder

X = torch.rand(12, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()


def failed(run, model, data):
    return [finding.name for finding in feint.check(run, model, data).findings if not finding.holds]


def forge(run, change):
    folder = Folder.open(run)
    part = folder.read(0)
    folder.write(0, replace(part, rows=replace(part.rows, **change(part.rows))))


@pytest.mark.parametrize(
    ("threat", "change", "finding"),
    [
        (feint.L2(), lambda rows: {"distance": 2 * rows.distance}, "Distances"),
        (
            [feint.L2(0.2), feint.L2(0.3)],
            lambda rows: {"robust": rows.robust.clip([1, 0]) * rows.clean[:, None]},
            "Answers within L2 0.2",
        ),
    ],
)
def test_a_forged_distance_or_curve_fails(threat, change, finding, tmp_path):
    data = X.numpy(), Y.numpy()
    model = LogisticRegression(alpha=0.01).fit(*data)
    feint.evaluate(model, data, threat, out=tmp_path)
    assert failed(tmp_path, model, data) == []
    forge(tmp_path, change)
    assert failed(tmp_path, model, data) == ["Exports", finding]


def test_a_forged_measure_fails(tmp_path):
    torch.manual_seed(0)
    model, images = nn.Conv2d(3, 2, 1), torch.rand(2, 3, 8, 8)
    model.bias.data = -0.5 * model.weight.data.sum((1, 2, 3))
    data = images, model(images).argmax(1)
    feint.attack(model, data, feint.Linf(0.1), FGSM(), out=tmp_path)
    assert failed(tmp_path, model, data) == []

    def unharmed(rows):
        for record in rows.record:
            record["attacked"] = [record["clean"]]
        return {}

    forge(tmp_path, unharmed)
    assert failed(tmp_path, model, data) == ["Exports", "mIoU", "Pixel accuracy"]


def test_arrays_under_an_attack_on_tables_are_checked_as_a_table(tmp_path):
    def model(x):
        return x[:, [1, 0]]

    result = feint.attack(model, (X, Y), feint.Linf(0.1), FeatureSearch(50), out=tmp_path)
    assert result.counts["broken"] and failed(tmp_path, model, (X, Y)) == []
