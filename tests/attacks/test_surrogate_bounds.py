"""A transfer attack searches within the bounds of the attacked model, whatever range its surrogate takes."""

import pytest
import torch
import toy

import feint
from feint.attacks import FGSM


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 255)])
def test_examples_match_the_closed_form(low, high):
    net, (x, y) = toy.net(), toy.samples(20)
    model = feint.Model(lambda inputs: net((inputs - low) / (high - low)), bounds=(low, high))
    x, eps = low + (high - low) * x, toy.EPS * (high - low)
    result = feint.attack(model, (x, y), feint.Linf(eps), FGSM(), surrogates=[feint.Model(net)])
    direction = (net[1].weight[0] - net[1].weight[1]).sign().view(1, 1, 6, 6) * (2 * y - 1).view(-1, 1, 1, 1)
    torch.testing.assert_close(result.adversarial, x + eps * direction)
