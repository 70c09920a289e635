"""The detectors' statistics, against closed forms and brute force."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from feint.defenses.detectors.calibration import Calibration, auc, roc
from feint.defenses.detectors.lid import dimension
from feint.defenses.detectors.magnet import divergence
from feint.defenses.detectors.regression import regress
from feint.defenses.detectors.squeezing import log_odds_apart


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_and_its_area_match_brute_force_with_ties(seed):
    draws = np.random.default_rng(seed)
    clean, adversarial = draws.integers(0, 9, 30), draws.integers(2, 12, 17)
    assert auc(clean, adversarial) == pytest.approx((np.sign(adversarial[:, None] - clean).mean() + 1) / 2)
    points = {(np.mean(clean > cut), np.mean(adversarial > cut)) for cut in range(-1, 12)}
    assert np.allclose(roc(clean, adversarial), sorted(points))


@pytest.mark.parametrize(("rate", "count"), [(0.05, 19), (0.05, 199), (0.3, 9)])
def test_the_threshold_gives_the_rate_on_average(rate, count):
    draws, other = np.random.default_rng(0), np.zeros(1)
    thresholds = [Calibration.of(rate, draws.random(count), other, other, "").threshold for _ in range(500)]
    assert 1 - np.mean(thresholds) == pytest.approx(rate, rel=0.12)


@pytest.mark.parametrize("size", [2, 5])
def test_lid_finds_the_dimension_of_a_subspace(size):
    points = normal(3100, size) @ torch.linalg.qr(normal(30, size)).Q.T
    assert float(dimension(points[:100], points[100:], 50).median()) == pytest.approx(size, rel=0.15)


def test_the_distances_between_predictions_match_their_definitions():
    first, second = 3 * normal(8, 5), 3 * normal(8, 5, seed=1)
    one, other = first.double().softmax(1), second.double().softmax(1)
    assert np.allclose(divergence(first, second), jensenshannon(one, other, axis=1) ** 2, atol=1e-6)
    assert np.allclose(2 * log_odds_apart(first, second).sigmoid(), (one - other).abs().sum(1), atol=1e-6)


def test_squeezing_still_ranks_where_the_softmax_has_saturated():
    sure = torch.tensor([[200.0, 0.0]]).expand(4, 2)
    scores = log_odds_apart(sure, torch.tensor([[150.0, 0], [100, 0], [0, 100], [0, 150]]))
    assert scores.isfinite().all() and (scores.diff() > 10).all()


def test_regression_finds_the_log_odds_of_two_gaussians():
    units = torch.tensor([1000.0, 0.01])
    weights = regress(normal(4000, 2) * units, (normal(4000, 2, seed=1) + torch.tensor([1.0, 0])) * units)
    assert [float(weights[0]), *(weights[1:] * units).tolist()] == pytest.approx([-0.5, 1, 0], abs=0.1)
