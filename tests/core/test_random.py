"""Draws belong to a row, and have the distribution that they claim."""

import numpy as np
import pytest
import torch

from feint.core.random import Random, derive

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["fractions", "signs", "uniform", "normal"])
def test_a_row_draws_the_same_in_any_batch(kind):
    keys = derive(np.arange(9), 3, "stage")
    whole, part = Random(keys, CPU), Random(keys[[7, 2]], CPU)
    whole.fractions()  # an extra draw in one step does not carry into the next
    whole.advance(), part.advance()
    assert torch.equal(getattr(whole, kind)(4, 5)[[7, 2]], getattr(part, kind)(4, 5))


@pytest.mark.parametrize(
    ("kind", "mean", "variance"),
    [("fractions", 0.5, 1 / 12), ("signs", 0, 1), ("uniform", 0, 1 / 3), ("normal", 0, 1)],
)
def test_moments_and_independence(kind, mean, variance):
    random = Random(derive(np.arange(100), 0), CPU)
    draws = torch.cat([getattr(random, kind)(2000), getattr(random, kind)(2000)])
    assert draws.mean() == pytest.approx(mean, abs=0.01)
    assert draws.var() == pytest.approx(variance, rel=0.02)
    assert (draws.corrcoef() - torch.eye(200)).abs().max() < 0.12


def test_every_part_changes_the_keys():
    index = np.arange(50)
    keys = [derive(index, *parts) for parts in [(0,), (1,), (0, "a"), (0, "b"), (0, 1), (1, 0)]]
    assert len(np.unique(keys)) == 300
