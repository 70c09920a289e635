"""Attacks that run only on arrays never assume the bounds of an estimator's features."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import feint
from feint.attacks import MIFGSM, Natural

X = np.random.default_rng(0).uniform(0, 1, (20, 3)).astype(np.float32)
Y = (X[:, 0] > 0.5).astype(int)
ESTIMATOR = LogisticRegression().fit(X, Y)


@pytest.mark.parametrize("attack", [MIFGSM(), Natural()], ids=lambda attack: attack.name)
def test_bounds_are_required(attack):
    surrogates = [torch.nn.Linear(3, 2)] * isinstance(attack, MIFGSM)
    with pytest.raises(feint.InputError, match="bounds"):
        feint.attack(ESTIMATOR, (X, Y), feint.Linf(0.3), attack, surrogates=surrogates)


def test_examples_use_the_given_bounds():
    surrogates = [torch.nn.Linear(3, 2)]
    result = feint.attack(ESTIMATOR, (X, Y), feint.Linf(0.3), MIFGSM(), surrogates=surrogates, bounds=(-1, 2))
    assert np.allclose(np.abs(np.asarray(result.adversarial) - X), 0.3, atol=1e-5)
