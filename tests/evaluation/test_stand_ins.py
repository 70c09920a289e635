"""Single attacks and the suite, where the logits found inside a model are not its whole answer."""

import numpy as np
import pytest
import torch

import feint
from feint.attacks import FMN, PGD, Square

EPS = 0.07


def shifted(finish):
    """A model that adds a prior outside PyTorch, its samples, and their distances from its boundary."""
    draws = np.random.default_rng(0)
    weight, x = draws.normal(size=12), draws.uniform(0.3, 0.7, (200, 12)).astype(np.float32)
    logits = (x - 0.5) @ weight
    order = np.argsort(-logits)[: (logits > 0).sum()]  # the first, which are studied, cannot show the prior

    def model(x):
        return finish(((x - 0.5) @ torch.tensor(weight).float()).detach().numpy() + 0.1)

    return model, (x[order], np.ones(len(order), int)), (logits[order] + 0.1) / np.abs(weight).sum()


def test_an_attack_that_the_model_itself_can_serve_searches_again():
    model, data, nearest = shifted(lambda logit: (1 + np.tanh(logit / 2)) / 2)
    result = feint.attack(model, data, feint.Linf(EPS), Square(300))
    assert (result.status[nearest < 0.9 * EPS] == "broken").all()


@pytest.mark.parametrize("attack", [PGD(), FMN(), None])
def test_gradients_of_a_misleading_stand_in_give_no_figure(attack):
    model, data, _ = shifted(lambda logit: (logit > 0).astype(int))
    with pytest.raises(feint.InputError, match="gives only labels"):
        if attack is None:
            feint.evaluate(model, data, feint.Linf(EPS), suite="autoattack")
        else:
            feint.attack(model, data, feint.Linf(EPS), attack)
