import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import feint
from feint.evaluation.runs.comparison import _flipped


def test_with_no_budget_the_distances_are_paired(tmp_path):
    x, y = 0.6 + 0.2 * torch.rand(12, 2, generator=torch.Generator().manual_seed(0)), torch.ones(12, dtype=torch.long)
    for name, boundary in (("old", 0.3), ("new", 0.5), ("constant", -1.0)):
        net = nn.Linear(2, 2)
        net.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 0]]), "bias": torch.tensor([boundary, 0])})
        feint.attack(net, (x, y), feint.L2(), feint.attacks.DeepFool(), out=tmp_path / name)
    comparison = feint.compare(tmp_path / "old", tmp_path / "new")
    distances = comparison.changes[1]
    assert comparison.worse and distances.lost == list(range(12)) and distances.p_value == 2 / 2**12
    assert distances.old - distances.new == pytest.approx(0.2, abs=0.02)
    unbroken = feint.compare(tmp_path / "old", tmp_path / "constant")
    assert unbroken.better and "to unknown" in str(unbroken) and json.dumps(unbroken.to_dict(), allow_nan=False)


def test_flipping_signs_agrees_with_the_exact_test_and_with_student():
    few, many = (np.random.default_rng(0).normal(0.15, 1, count) for count in (9, 400))
    exact = stats.permutation_test([few], np.sum, permutation_type="samples").pvalue
    assert _flipped(few) == pytest.approx(exact, abs=0.01)
    assert _flipped(many) == pytest.approx(stats.ttest_1samp(many, 0).pvalue, abs=0.005)
